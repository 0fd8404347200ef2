"""An adapter that PEFT or a run has saved, read one stage's part at a time."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import Family, without_adapters
from hf_flashpipe.models.placeholders import Skipped
from hf_flashpipe.weights.hub import find_file

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel

_PREFIX = "base_model.model."


class StoredAdapter:
    """`name` is a folder, or a name on the hub."""

    def __init__(self, name: str) -> None:
        self.name = name

    def config(self) -> "LoraConfig":
        """A new one each time, as PEFT writes into it."""
        from peft import LoraConfig, PeftConfig

        folder = Path(self._require(ADAPTER_CONFIG_NAME)).parent
        try:
            config = PeftConfig.from_pretrained(str(folder))
        except (ValueError, TypeError, KeyError) as error:
            raise FlashPipeError(f"The {ADAPTER_CONFIG_NAME} of {self.name} is not valid: {error}") from error
        if type(config) is not LoraConfig:
            raise FlashPipeError(f"{self.name} has a {type(config).__name__}. Give a LoRA adapter.")
        config.inference_mode = False
        return config

    def has(self, file: str) -> bool:
        return self._find(file) is not None

    def vocabulary(self, family: Family) -> int | None:
        """The rows of its own embedding or head, which it has if they were resized."""
        return next((self._shapes[name][0] for name in self._whole_tables(family)), None)

    def require_fit(self, model: "PeftModel") -> None:
        """`model` is whole, has these adapters, and needs no weights."""
        from peft import get_peft_model_state_dict

        wanted = {
            name: tuple(t.shape) for name, t in get_peft_model_state_dict(model, save_embedding_layers=False).items()
        }
        family, base = Family.of(without_adapters(model)), without_adapters(model).name_or_path
        tables = tuple(f"{_PREFIX}{module}." for module in (family.embedding, family.head))
        for name in sorted(wanted.keys() | {name for name in self._shapes if not name.startswith(tables)}):
            if (stored := self._shapes.get(name)) != wanted.get(name):
                raise FlashPipeError(
                    f"{self.name} doesn't fit {base}: {name} is {stored or 'absent'} in the adapter, and "
                    f"{wanted.get(name, 'absent')} in the model. Give the model that it was trained on."
                )

    def load_into(self, model: "PeftModel") -> None:
        from peft import set_peft_model_state_dict

        base = without_adapters(model)
        absent = tuple(f"{_PREFIX}{name}." for name, module in base.named_modules() if isinstance(module, Skipped))
        with self._open() as tensors:
            own = {name: tensors.get_tensor(name) for name in self._shapes if not name.startswith(absent)}
        set_peft_model_state_dict(model, own)

    def _whole_tables(self, family: Family) -> list[str]:
        modules = tuple(f"{_PREFIX}{module}." for module in (family.embedding, family.head))
        return [n for n in self._shapes if n.startswith(modules) and n.endswith(".weight") and ".lora_" not in n]

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        with self._open() as tensors:
            return {name: tuple(tensors.get_slice(name).get_shape()) for name in list(tensors.keys())}

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with safe_open(path := self._require(ADAPTER_SAFE_WEIGHTS_NAME), framework="pt") as tensors:
                yield tensors
        except SafetensorError as error:
            raise FlashPipeError(f"{path} is damaged ({error}). Download or copy it again.") from error

    def _find(self, file: str) -> str | None:
        try:
            return find_file(self.name, file)
        except OSError as error:
            cause = " ".join(str(error).split())
            raise FlashPipeError(f"Can't read the adapter {self.name}. Check its name. The cause: {cause}") from error

    def _require(self, file: str) -> str:
        if (path := self._find(file)) is None:
            raise FlashPipeError(f"{self.name} has no {file}. Give a folder in which an adapter was saved.")
        return path
