"""An adapter that PEFT or a run has saved, read one stage's part at a time."""

import functools
import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.experts.four_bits import EXPERTS
from hf_flashpipe.models.families import Family, without_adapters
from hf_flashpipe.models.placeholders import Skipped
from hf_flashpipe.models.weights.hub import find_file
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.models.weights.quantization import BASE_QUANTIZATION
from hf_flashpipe.paths import with_home
from hf_flashpipe.runtime.cut_model import own_part_only

if TYPE_CHECKING:
    from peft import PeftModel

_PREFIX = "base_model.model."
# A vision model's text model: loaded alone, in the whole model, and in that under transformers 4.
_DECODERS = ("model", "model.language_model", "language_model.model")


class StoredAdapter:
    """`name` is a folder, or a name on the hub. `renames` has the model's prefix for each of the adapter's."""

    def __init__(self, name: str, renames: Mapping[str, str] | None = None) -> None:
        self.name = with_home(name)
        self._renames = renames or {}

    def base_name(self, given: str | None) -> str:
        """`given` is a command's --model."""
        if not (name := given or self.config().base_model_name_or_path):
            raise FlashPipeError(f"{self.name} doesn't name its base model. Give it with --model.")
        return name

    def fitted_to(self, base: Pretrained) -> Self:
        """Under the names of `base`, which is resized to this adapter's tables."""
        fitted = self.for_family(base.family)
        base.resize(fitted._vocabulary(base.family))
        return fitted

    def for_family(self, family: Family) -> Self:
        """Under this model's names, if it was made on another class that loads the same checkpoint."""
        layers = family.layers[0].rpartition(".")[0].removeprefix(family.decoder)
        if self.is_lora:
            for decoder in _DECODERS:
                if decoder != family.decoder and any(
                    name.startswith(f"{_PREFIX}{decoder}{layers}.") for name in self.tensors
                ):
                    renames = {name.rpartition(".")[2]: name for name in family.non_text_modules}
                    return type(self)(
                        self.name, renames | {decoder: family.decoder, "language_model.lm_head": family.head}
                    )
        return self

    def config(self) -> Any:
        """A new one each time, as PEFT writes into it."""
        from peft import PeftConfig

        folder = Path(self._require(ADAPTER_CONFIG_NAME)).parent
        try:
            config = PeftConfig.from_pretrained(str(folder))
        except (ValueError, TypeError, KeyError) as error:
            raise FlashPipeError(f"The {ADAPTER_CONFIG_NAME} of {self.name} is not valid: {error}") from error
        config.inference_mode = False
        if self._renames:
            self._retarget(config)
        return config

    @property
    def is_lora(self) -> bool:
        """On the model's own layers."""
        return (config := self.config()).peft_type == "LORA" and not config.layer_replication

    def base_quantization(self) -> dict[str, Any] | None:
        """`BitsAndBytesConfig`'s fields, if it was trained on 4-bit weights, and whether the experts were those too."""
        if (path := self.find(BASE_QUANTIZATION)) is None:
            return None
        try:
            return {EXPERTS: False} | dict(json.loads(Path(path).read_bytes()))
        except (ValueError, TypeError) as error:
            raise FlashPipeError(f"{path} is damaged ({error}). Download or copy it again.") from error

    def find(self, file: str) -> str | None:
        try:
            return find_file(self.name, file)
        except OSError as error:
            cause = " ".join(str(error).split())
            raise FlashPipeError(f"Can't read the adapter {self.name}. Check its name. The cause: {cause}") from error

    def _vocabulary(self, family: Family) -> int | None:
        """The rows of its own embedding or head, which it has if they were resized."""
        tables = tuple(f"{_PREFIX}{module}." for module in (family.embedding, family.head))
        whole = (
            f"{table}{inner}weight" for table in tables for inner in ("", "base_layer.", "token_adapter.base_layer.")
        )
        return next((len(self.tensors[name]) for name in whole if name in self.tensors), None)

    def require_fit(self, model: "PeftModel") -> None:
        """`model` is whole, has these adapters, and needs no weights."""
        from peft import get_peft_model_state_dict

        wanted, stored = (
            {name: tuple(tensor.shape) for name, tensor in tensors.items()}
            for tensors in (get_peft_model_state_dict(model, save_embedding_layers=False), self.tensors)
        )
        family, base = Family.of(without_adapters(model)), without_adapters(model).name_or_path
        tables = tuple(f"{_PREFIX}{module}." for module in (family.embedding, family.head))
        for name in sorted(wanted.keys() | {name for name in stored if not name.startswith(tables)}):
            if stored.get(name) != wanted.get(name):
                raise FlashPipeError(
                    f"{self.name} doesn't fit {base}: {name} is {stored.get(name, 'absent')} in the adapter, and "
                    f"{wanted.get(name, 'absent')} in the model. Give the model that it was trained on."
                )

    @own_part_only()
    def load_into(self, model: "PeftModel") -> None:
        from peft import set_peft_model_state_dict

        base = without_adapters(model)
        absent = tuple(f"{_PREFIX}{name}." for name, module in base.named_modules() if isinstance(module, Skipped))
        set_peft_model_state_dict(model, {name: t for name, t in self.tensors.items() if not name.startswith(absent)})

    @functools.cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Mapped, and so read only when used."""
        pickled = None if self.find(ADAPTER_SAFE_WEIGHTS_NAME) else self.find(ADAPTER_WEIGHTS_NAME)
        path = pickled or self._require(ADAPTER_SAFE_WEIGHTS_NAME)
        try:
            stored = torch.load(path, "cpu", weights_only=True, mmap=True) if pickled else load_file(path)
        except (SafetensorError, pickle.UnpicklingError, RuntimeError) as error:
            raise FlashPipeError(f"{path} is damaged ({error}). Download or copy it again.") from error
        return {self._renamed(name, _PREFIX): tensor for name, tensor in stored.items()}

    def _renamed(self, name: str, prefix: str = "") -> str:
        for old, new in self._renames.items():
            if name.startswith(f"{prefix}{old}."):
                return prefix + new + name.removeprefix(prefix + old)
        return name

    def _retarget(self, config: Any) -> None:
        """Its targets were chosen among other names, and may match a tower that it never saw."""
        modules = {name.removeprefix(_PREFIX).partition(".lora_")[0] for name in self.tensors if ".lora_" in name}
        config.target_modules = {name for name in modules if not name.endswith(("experts", "base_layer"))} or None
        config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
        config.target_parameters = config.target_parameters and list(map(self._renamed, config.target_parameters))
        for pattern in (config.rank_pattern, config.alpha_pattern):
            pattern |= {self._renamed(name): value for name, value in pattern.items()}

    def _require(self, file: str) -> str:
        if (path := self.find(file)) is None:
            raise FlashPipeError(f"{self.name} has no {file}. Give a folder in which an adapter was saved.")
        return path
