"""A 4-bit or 8-bit weight as handles. Besides its values it has scales, which are neither parameters nor buffers."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_flashpipe.distributed.handles.handle import Handle, ordinary, public_attributes, slot_of
from hf_flashpipe.models.transformers_private import mark_as_loaded
from hf_flashpipe.runtime.layers.quantized import is_8bit

Replacement = Callable[[str, Tensor], Tensor]  # from a scale's path and values, to what takes its place

_SETTINGS = ("blocksize", "compress_statistics", "quant_type", "quant_storage")
_SCALES = ("absmax", "code", "offset")
_ROW_SCALES = "SCB"  # of an 8-bit weight


def scales_of(weight: Any) -> dict[str, Tensor]:
    """Each tensor of the weight's quantization state, by its path there. An ordinary weight has none."""
    if is_8bit(weight):
        return {_ROW_SCALES: weight.SCB}
    found: dict[str, Tensor] = {}
    state, prefix = getattr(weight, "quant_state", None), ""
    while state is not None:
        found |= {prefix + name: value for name in _SCALES if isinstance(value := getattr(state, name), Tensor)}
        state, prefix = state.state2, f"{prefix}state2."
    return found


def as_if_quantized(layer: Any) -> None:
    """bitsandbytes leaves a weight on the meta device as it is. Give it the shapes that it will have."""
    from bitsandbytes.nn import Int8Params, Linear8bitLt

    if isinstance(layer, Linear8bitLt):
        values = torch.empty(layer.out_features, layer.in_features, dtype=torch.int8, device="meta")
        layer.weight = Int8Params(values, False, SCB=values.new_empty(len(values), dtype=torch.float32))
        mark_as_loaded(layer.weight)
    else:
        as_if_in_4_bits(layer.weight)


def as_if_in_4_bits(weight: Any) -> None:
    from bitsandbytes.functional import quantize_4bit

    settings = {name: getattr(weight, name) for name in _SETTINGS}
    packed, state = quantize_4bit(torch.ones(weight.blocksize, dtype=weight.dtype, device="cpu"), **settings)
    state = _with_scales(state, lambda _, scale: scale.to("meta"))
    state.shape = weight.shape
    state.absmax = state.absmax.new_empty(math.ceil(weight.numel() / state.blocksize))
    if state.nested:
        state.state2.absmax = state.state2.absmax.new_empty(math.ceil(len(state.absmax) / state.state2.blocksize))
    weight.data = packed.new_empty((weight.numel() + 1) // (2 * packed.itemsize), 1, device="meta")
    vars(weight).update(quant_state=state, bnb_quantized=True)


def quantized_handle(like: Any, values: Handle, scale: Replacement) -> Handle:
    """A weight of the same kind as `like`, with these values and scales."""
    handle = Handle.__new__(_handle_classes()[type(like).__name__], slot_of(values), values.device)
    if is_8bit(like):
        vars(handle).update(has_fp16_weights=False, CB=None, SCB=scale(_ROW_SCALES, like.SCB))
    else:
        vars(handle).update(public_attributes(like), quant_state=_with_scales(like.quant_state, scale))
    return handle


def quantized_parameter(like: Any, values: Tensor, scale: Replacement) -> Any:
    """As `quantized_handle`, for ordinary tensors."""
    from bitsandbytes.nn import Int8Params, Params4bit

    if is_8bit(like):
        return Int8Params(values, False, CB=values, SCB=scale(_ROW_SCALES, like.SCB))
    settings = {name: getattr(like, name) for name in _SETTINGS}
    return Params4bit(values, quant_state=_with_scales(like.quant_state, scale), bnb_quantized=True, **settings)


def _with_scales(state: Any, replacement: Replacement, prefix: str = "") -> Any:
    """A copy of a 4-bit weight's quantization state."""
    if state is None:
        return None
    state = copy.copy(state)
    for name in _SCALES:
        if isinstance(value := getattr(state, name), Tensor):
            setattr(state, name, replacement(prefix + name, value))
    state.state2 = _with_scales(state.state2, replacement, f"{prefix}state2.")
    return state


@functools.cache
def _handle_classes() -> dict[str, Any]:
    """PEFT and transformers know a quantized weight by its class's name."""
    import bitsandbytes

    class Quantized(Handle):
        def __reduce_ex__(self, protocol: Any) -> Any:
            def on_host(_: str, tensor: Tensor) -> Tensor:
                return ordinary(tensor.to(torch.device("cpu")))

            return quantized_parameter(self, on_host("", self.data), on_host).__reduce_ex__(protocol)

    class Params4bit(Quantized, bitsandbytes.nn.Params4bit):
        def to(self, *args: Any, **kwargs: Any) -> Tensor:
            moved = Tensor.to(self, *args, **kwargs)
            self.quant_state.to(moved.device)
            return moved

    class Int8Params(Quantized, bitsandbytes.nn.Int8Params):
        def to(self, *args: Any, **kwargs: Any) -> Tensor:
            moved = Tensor.to(self, *args, **kwargs)
            self.__dict__[_ROW_SCALES] = self.SCB.to(moved.device)
            return moved

        # A layer's forward takes these two from its weight, and then clears them there. It may only do the first.
        CB = property(lambda self: self.data, lambda *_: None)
        SCB = property(lambda self: vars(self)[_ROW_SCALES], lambda *_: None)

    return {kind.__name__: kind for kind in (Params4bit, Int8Params)}
