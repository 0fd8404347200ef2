"""The private parts of transformers that we use."""

import functools
from typing import TYPE_CHECKING, Any

from transformers import modeling_utils
from transformers.utils import cached_file

if TYPE_CHECKING:
    from transformers import TrainingArguments


def skip_flash_attn_import(name: str) -> None:
    """transformers takes any attention name that contains "flash" for the flash-attn package, and imports that."""
    original = modeling_utils.lazy_import_flash_attention

    @functools.wraps(original)
    def lazy_import(implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        return None if implementation == name else original(implementation, *args, **kwargs)

    modeling_utils.lazy_import_flash_attention = lazy_import


def find_file(name: str, file: str, **hub_options: Any) -> str | None:
    """`cached_file`, with None for a file that doesn't exist. A failed download still raises."""
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub_options)


def redo_device_setup(args: "TrainingArguments") -> None:
    """`TrainingArguments` looks for other processes once, when it is built. Make it look again."""
    args.__dict__.pop("_setup_devices", None)
    _ = args.device


def use_one_gpu_per_process(args: "TrainingArguments") -> None:
    """A lone process that sees several GPUs would multiply the batch size and use `nn.DataParallel`."""
    args._n_gpu = min(args.n_gpu, 1)
