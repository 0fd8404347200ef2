"""The private parts of transformers that we use."""

import functools
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedModel
from transformers.utils import cached_file

from hf_flashpipe.errors import FlashPipeError

if TYPE_CHECKING:
    from transformers import TrainingArguments


def accept_attention_name(name: str) -> None:
    """transformers takes any name that contains "flash" for the flash-attn package.

    It would import that, or swap in another kernel for models that list their own. Ours bypasses both.
    """
    original = PreTrainedModel._check_and_adjust_attn_implementation

    @functools.wraps(original)
    def check(model: PreTrainedModel, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        if attn_implementation != name:
            return original(model, attn_implementation, *args, **kwargs)
        if not model._supports_flash_attn or not model._can_set_attn_implementation():
            raise FlashPipeError(
                f"{type(model).__name__} has attention of its own kind, such as a bias on the scores, which {name} "
                'attention can\'t replace. Use attn_implementation="eager".'
            )
        return name

    PreTrainedModel._check_and_adjust_attn_implementation = check  # type: ignore[method-assign, assignment]


def find_file(name: str, file: str, **hub_options: Any) -> str | None:
    """`cached_file`, with None for a file that doesn't exist. A failed download still raises."""
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub_options)


def use_one_gpu_per_process(args: "TrainingArguments") -> None:
    """A lone process that sees several GPUs would multiply the batch size and use `nn.DataParallel`."""
    args._n_gpu = min(args.n_gpu, 1)
