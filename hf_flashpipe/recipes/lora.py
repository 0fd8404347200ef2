"""A recipe's `lora` section, and what it is checked against before a run."""

import copy
import dataclasses
import warnings
from pathlib import Path
from typing import Annotated, Any, Self

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.validation import checked, one_of, refuse_unknown_keys
from hf_flashpipe.weights.adapters import adapts_one_side_of_a_tie, add_adapters, token_rows
from hf_flashpipe.weights.loading import Pretrained
from hf_flashpipe.weights.stored_adapter import StoredAdapter

# LoraConfig's other fields need a pass over data or the whole model.
_SUPPORTED = (
    *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "init_lora_weights"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "bias", "lora_bias", "task_type"),
    *("loftq_config", "target_parameters"),
)
_CHOICES = {
    "merge": (True, False),
    "task_type": ("CAUSAL_LM",),
    "init_lora_weights": (True, False, "gaussian", "orthogonal", "pissa", "olora", "loftq"),
    "bias": ("none", "all", "lora_only"),
}
_BESIDE_AN_ADAPTER = ("adapter", "merge", "lora_dropout")


@dataclasses.dataclass(frozen=True)
class LoraSettings:
    fields: dict[str, Any]  # LoraConfig's
    merge: bool = False
    adapter: StoredAdapter | None = None  # to go on from

    @classmethod
    def from_section(cls, section: dict[str, Any]) -> Self:
        from peft import LoraConfig

        refuse_unknown_keys(
            section, [*(field.name for field in dataclasses.fields(LoraConfig)), *_BESIDE_AN_ADAPTER], "lora"
        )
        adapter = checked(str | None, section.get("adapter"), "lora.adapter", strict=True)
        for key, value in section.items():
            if key in _CHOICES:
                checked(Annotated[object, one_of(*_CHOICES[key])], value, f"lora.{key}")
            if adapter and key not in _BESIDE_AN_ADAPTER:
                raise FlashPipeError(f"lora.{key} is set, but lora.adapter brings its own settings. Leave it out.")
            if key not in (*_SUPPORTED, *_BESIDE_AN_ADAPTER):
                raise FlashPipeError(f"lora.{key} is set, but a recipe can't honour it. Use: {', '.join(_SUPPORTED)}.")
        fields = {key: value for key, value in section.items() if key not in ("merge", "adapter")}
        return cls(fields, section.get("merge", False), StoredAdapter(adapter) if adapter else None)

    def training_tokens(self, tokens: list[int], pretrained: Pretrained) -> Self:
        """With the rows of these new tokens trained too, unless the recipe says itself what is."""
        if (
            not tokens
            or self.adapter
            or not self.fields.keys().isdisjoint(("trainable_token_indices", "modules_to_save"))
        ):
            return self
        rows = token_rows(pretrained.config, pretrained.family, tokens)
        return dataclasses.replace(self, fields=self.fields | {"trainable_token_indices": rows})

    @property
    def starts_as_the_base(self) -> bool:
        """And is the base again when its adapters are switched off."""
        is_zero = self.fields.get("init_lora_weights", True) in (True, "gaussian", "orthogonal")
        return is_zero and self.fields.get("bias", "none") == "none" and self.adapter is None

    def config(self) -> Any:
        """A new one each time, as PEFT writes into it."""
        from peft import LoraConfig

        try:
            if self.adapter:
                return dataclasses.replace(self.adapter.config(), **self.fields)
            return LoraConfig(**{"task_type": "CAUSAL_LM", **copy.deepcopy(self.fields)})
        except (ValueError, TypeError) as error:
            raise FlashPipeError(f"The recipe's lora section is not valid: {error}") from error

    def check(self, pretrained: Pretrained) -> None:
        """Try the adapters on a model that has no weights."""
        adapted = add_adapters(pretrained.empty_model(quantized=False), self.config(), seed=0)
        if self.adapter:
            self.adapter.require_fit(adapted)
            if (base := Path(self.config().base_model_name_or_path or "").name) not in ("", Path(pretrained.name).name):
                warnings.warn(f"{self.adapter.name} was trained on {base}, and not on {pretrained.name}.", stacklevel=1)
        if pretrained.is_quantized and (kind := self.fields.get("init_lora_weights")) in ("pissa", "loftq"):
            raise FlashPipeError(
                f"lora.init_lora_weights is {kind}, which PEFT computes from unquantized weights only. Use olora, or "
                "leave out the quantization."
            )
        if self.merge and adapts_one_side_of_a_tie(without_adapters(adapted)):
            raise FlashPipeError(
                "lora.merge is set, but the model ties its head to its embedding, and adapters on those can't be "
                "merged into one shared weight. Use lora.trainable_token_indices for them, or don't merge."
            )
