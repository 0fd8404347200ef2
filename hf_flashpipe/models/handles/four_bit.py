"""A 4-bit weight as handles. Besides its packed values it has scales, which are neither parameters nor buffers."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hf_flashpipe.distributed.handles.handle import Handle, ordinary, public_attributes, slot_of

_SETTINGS = ("blocksize", "compress_statistics", "quant_type", "quant_storage")
_SCALES = ("absmax", "code", "offset")


def scales_of(weight: Any) -> dict[str, Tensor]:
    """Each tensor of the weight's quantization state, by its path there. An ordinary weight has none."""
    found: dict[str, Tensor] = {}
    state, prefix = getattr(weight, "quant_state", None), ""
    while state is not None:
        found |= {prefix + name: value for name in _SCALES if isinstance(value := getattr(state, name), Tensor)}
        state, prefix = state.state2, f"{prefix}state2."
    return found


def with_scales(state: Any, replacement: Callable[[str, Tensor], Tensor], prefix: str = "") -> Any:
    """A copy of a quantization state, whose tensors are replaced by path."""
    if state is None:
        return None
    state = copy.copy(state)
    for name in _SCALES:
        if isinstance(value := getattr(state, name), Tensor):
            setattr(state, name, replacement(prefix + name, value))
    state.state2 = with_scales(state.state2, replacement, f"{prefix}state2.")
    return state


def as_if_quantized(weight: Any) -> None:
    """bitsandbytes leaves a weight on the meta device as it is. Give it the shapes that it will have in 4 bits."""
    from bitsandbytes.functional import quantize_4bit

    settings = {name: getattr(weight, name) for name in _SETTINGS}
    packed, state = quantize_4bit(torch.ones(weight.blocksize, dtype=weight.dtype, device="cpu"), **settings)
    state = with_scales(state, lambda _, scale: scale.to("meta"))
    state.shape = weight.shape
    state.absmax = state.absmax.new_empty(math.ceil(weight.numel() / state.blocksize))
    if state.nested:
        state.state2.absmax = state.state2.absmax.new_empty(math.ceil(len(state.absmax) / state.state2.blocksize))
    weight.data = packed.new_empty((weight.numel() + 1) // (2 * packed.itemsize), 1, device="meta")
    vars(weight).update(quant_state=state, bnb_quantized=True)


def four_bit_handle(like: Any, packed: Handle, state: Any) -> Handle:
    """A weight of the same kind as `like`, with these values and scales."""
    handle = Handle.__new__(_handle_class(), slot_of(packed), packed.device)
    vars(handle).update(public_attributes(like), quant_state=state)
    return handle


def four_bit_parameter(like: Any, packed: Tensor, state: Any) -> Any:
    """As `four_bit_handle`, for ordinary tensors."""
    from bitsandbytes.nn import Params4bit

    settings = {name: getattr(like, name) for name in _SETTINGS}
    return Params4bit(packed, quant_state=state, bnb_quantized=True, **settings)


@functools.cache
def _handle_class() -> Any:
    import bitsandbytes

    class Params4bit(Handle, bitsandbytes.nn.Params4bit):
        """PEFT and transformers know a 4-bit weight by its class's name."""

        def to(self, *args: Any, **kwargs: Any) -> Tensor:
            moved = Tensor.to(self, *args, **kwargs)
            self.quant_state.to(moved.device)
            return moved

        def __reduce_ex__(self, protocol: Any) -> Any:
            host = torch.device("cpu")
            state = with_scales(self.quant_state, lambda _, scale: ordinary(scale.to(host)))
            return four_bit_parameter(self, ordinary(self.data.to(host)), state).__reduce_ex__(protocol)

    return Params4bit
