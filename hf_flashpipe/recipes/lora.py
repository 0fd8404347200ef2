"""A recipe's `lora` section, and what it is checked against before a run."""

import copy
import dataclasses
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.weights.adapters import add_adapters, token_rows
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.models.weights.stored_adapter import StoredAdapter
from hf_flashpipe.recipes.lora_names import require_known_names, require_known_tokens
from hf_flashpipe.validation import Count, Mistakes, Rate, Share, Size, must_be, one_of, valid_values

_Name = Annotated[str, Field(min_length=1)]
_Names = Annotated[list[_Name] | None, must_be("a list of names, like [q_proj, v_proj]")]
_NamesOrPattern = Annotated[list[_Name] | _Name | None, must_be("a list of names, like [q_proj, v_proj], or a pattern")]
_Tokens = list[Size]
# LoraConfig's other fields need a pass over data or the whole model.
KINDS = {
    "r": Count,
    "lora_alpha": Rate,
    "lora_dropout": Share,
    "rank_pattern": Annotated[dict[_Name, Count] | None, must_be("like {q_proj: 16}")],
    "alpha_pattern": Annotated[dict[_Name, Rate] | None, must_be("like {q_proj: 32}")],
    **dict.fromkeys(("use_rslora", "use_dora", "ensure_weight_tying", "lora_bias", "merge"), bool),
    **dict.fromkeys(("target_modules", "exclude_modules", "layers_pattern"), _NamesOrPattern),
    **dict.fromkeys(("target_parameters", "modules_to_save"), _Names),
    "layers_to_transform": Annotated[list[Size] | Size | None, must_be("a layer's number, or a list of them")],
    "trainable_token_indices": Annotated[
        _Tokens | dict[_Name, _Tokens] | None, must_be("like [5, 6] or {embed_tokens: [5], lm_head: [5]}")
    ],
    "init_lora_weights": Annotated[object, one_of(True, False, "gaussian", "orthogonal", "pissa", "olora", "loftq")],
    "loftq_config": Annotated[dict[str, Count] | None, must_be("like {loftq_bits: 4, loftq_iter: 1}")],
    "bias": Annotated[object, one_of("none", "all", "lora_only")],
    "task_type": Annotated[object, one_of("CAUSAL_LM")],
    "adapter": str | None,
}
_BESIDE_AN_ADAPTER = ("adapter", "merge", "lora_dropout")


@dataclasses.dataclass(frozen=True)
class LoraSettings:
    fields: dict[str, Any]  # LoraConfig's
    merge: bool = False
    adapter: StoredAdapter | None = None  # to go on from

    @classmethod
    def from_section(cls, section: dict[str, Any], hints: Mapping[str, str]) -> Self:
        from peft import LoraConfig

        refused = section.keys() & {field.name for field in dataclasses.fields(LoraConfig)} - KINDS.keys()
        with Mistakes() as mistakes:
            fields = valid_values(
                {k: v for k, v in section.items() if k not in refused}, KINDS, "lora", mistakes, hints
            )
            mistakes.found += [f"lora.{key} is set, but a recipe can't honour it. Leave it out." for key in refused]
            if fields.get("adapter"):
                mistakes.found += [
                    f"lora.{key} is set, but lora.adapter brings its own settings. Leave it out."
                    for key in fields
                    if key not in _BESIDE_AN_ADAPTER
                ]
        merge, adapter = fields.pop("merge", False), fields.pop("adapter", None)
        fields = {key: value for key, value in fields.items() if value is not None}
        return cls(fields, merge, StoredAdapter(adapter) if adapter else None)

    def for_data(self, added_tokens: list[int], pretrained: Pretrained) -> Self:
        """Checked, once `pretrained` has the rows that the data needs."""
        if self.adapter:
            fitted = dataclasses.replace(self, adapter=self.adapter.for_family(pretrained.family))
        else:
            fitted = self._training_tokens(added_tokens, pretrained)
        require_known_tokens(fitted.fields, pretrained.vocabulary)
        if self.adapter or "trainable_token_indices" in fitted.fields:
            fitted._try_on(pretrained)
        return fitted

    def beside(self, modules: Sequence[str]) -> Self:
        """With no new adapters inside these."""
        if self.adapter:
            return self
        given = self.fields.get("exclude_modules", [])
        own = [given] if isinstance(given, str) else [rf"(.*\.)?{re.escape(name)}" for name in given]
        patterns = [*own, *(rf"{re.escape(name)}(\..*)?" for name in modules)]
        return dataclasses.replace(self, fields=self.fields | {"exclude_modules": "|".join(f"({p})" for p in patterns)})

    def _training_tokens(self, tokens: list[int], pretrained: Pretrained) -> Self:
        """With the rows of these new tokens trained too, unless the recipe says itself what is."""
        if not tokens or not self.fields.keys().isdisjoint(("trainable_token_indices", "modules_to_save")):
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

        if self.adapter and not self.adapter.is_lora:
            raise FlashPipeError(
                f"lora.adapter is {self.adapter.name}, which is not LoRA. Merge it with `flashpipe merge`."
            )
        try:
            if self.adapter:
                return dataclasses.replace(self.adapter.config(), **self.fields)
            return LoraConfig(**{"task_type": "CAUSAL_LM", **copy.deepcopy(self.fields)})
        except (ValueError, TypeError) as error:
            raise FlashPipeError(f"The recipe's lora section is not valid: {error}") from error

    def check(self, pretrained: Pretrained, trains_tower: bool = False) -> None:
        """All that doesn't depend on the data, which may add tokens."""
        require_known_names(self.fields, pretrained, trains_tower)
        fields = {key: value for key, value in self.fields.items() if key != "trainable_token_indices"}
        dataclasses.replace(self, fields=fields)._try_on(pretrained)

    def _try_on(self, pretrained: Pretrained) -> None:
        """With no weights."""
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
