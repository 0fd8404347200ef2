"""What a call of the backbone returns, in the model's own class."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from transformers import Cache, DynamicCache, PreTrainedModel

from hf_flashpipe.models.caches import CACHE_NAMES
from hf_flashpipe.models.families import Family, decoder_of
from hf_flashpipe.models.padded_rows import HIDDEN_STATES, LAST_HIDDEN_STATE, ROUTER_LOGITS
from hf_flashpipe.runtime.activations import Exports

_OF_A_CACHE = frozenset(vars(DynamicCache()))


def backbone_output(
    model: PreTrainedModel, inputs: Mapping[str, Any], exports: Exports, again: Callable[[], Any]
) -> Any:
    """`model` is a stage. If the caller uses the cache, `again` must give the stock output that has it."""
    family, config, last = Family.of(model), model.config.get_text_config(), exports[LAST_HIDDEN_STATE]
    fields: dict[str, Any] = {"last_hidden_state": last}
    for name, end in ((HIDDEN_STATES, (last,)), (ROUTER_LOGITS, ())):
        if by_layer := tuple(exports[field] for field in sorted(exports) if field[0] == name):
            fields[name] = by_layer + end

    decoder, asked = decoder_of(model), inputs.get("use_cache")
    is_checkpointed = decoder.training and getattr(decoder, "gradient_checkpointing", False)
    names = [field.name for field in dataclasses.fields(family.output_class) if field.name in CACHE_NAMES]  # type: ignore[arg-type]
    if names and (getattr(config, "use_cache", False) if asked is None else asked) and not is_checkpointed:
        fields[names[0]] = _LateCache(lambda: again()[names[0]])
    output = family.output_class(**fields)
    as_a_dict = getattr(config, "return_dict", True) if inputs.get("return_dict") is None else inputs["return_dict"]
    return output if as_a_dict else output.to_tuple()


class _LateCache(DynamicCache):
    """Models return a cache by default, and few callers read it. This one becomes the real one when it is used."""

    def __init__(self, compute: Callable[[], Cache]) -> None:
        self._compute = compute

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_A_CACHE:
            raise AttributeError(name)
        return getattr(self._completed(), name)

    def __repr__(self) -> str:
        return "DynamicCache(not computed yet)"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._completed().__reduce_ex__(protocol)

    def _completed(self) -> Cache:
        real = self._compute()
        self.__class__ = type(real)  # type: ignore[assignment]
        self.__dict__ = vars(real)
        return self
