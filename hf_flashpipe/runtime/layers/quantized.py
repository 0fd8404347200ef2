"""bitsandbytes' 4-bit and 8-bit weights. It is an extra, so it is imported only once there are some."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_BLOCKS_AT_A_TIME = 2**16  # bitsandbytes' temporaries on a CPU are many times their size
_SCALES_PER_BLOCK = 256  # where the scales are quantized too


def is_4bit(weight: Tensor) -> bool:
    return type(weight).__name__ == "Params4bit"


def is_4bit_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and is_4bit(module.weight)


def is_8bit(weight: Tensor) -> bool:
    return type(weight).__name__ == "Int8Params"


def is_quantized(weight: Tensor) -> bool:
    return is_4bit(weight) or is_8bit(weight)


def is_quantized_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and is_quantized(module.weight)


def awaits_4_bits(weight: Any) -> bool:
    """Whether it is to be quantized once it is loaded. Until then it has its true shape."""
    return is_4bit(weight) and weight.quant_state is None


def unpacked_shape(weight: Any) -> torch.Size:
    """A 4-bit weight is flat, with two values to a byte."""
    return weight.quant_state.shape if is_4bit(weight) and not awaits_4_bits(weight) else weight.shape


def count_values(weight: Tensor) -> int:
    return unpacked_shape(weight).numel()


def stored_bytes(weight: Any) -> int:
    """With a quantized weight's scales, which are neither parameters nor buffers."""
    if is_8bit(weight):
        return count_values(weight) + torch.float32.itemsize * len(weight)
    if awaits_4_bits(weight):
        blocks = -(-weight.numel() // weight.blocksize)
        scales = blocks + 4 * -(-blocks // _SCALES_PER_BLOCK) if weight.compress_statistics else 4 * blocks
        return (weight.numel() + 1) // 2 + scales
    if (state := getattr(weight, "quant_state", None)) is None:
        return weight.nbytes
    return weight.nbytes + state.absmax.nbytes + (state.state2.absmax.nbytes if state.nested else 0)


def dequantized_bytes(weight: Any) -> int:
    """An 8-bit weight doesn't say what it was quantized from, so half precision is assumed."""
    if is_8bit(weight):
        return 2 * count_values(weight)
    return count_values(weight) * (weight.quant_state if is_4bit(weight) else weight).dtype.itemsize


def dequantize(weight: Any, dtype: torch.dtype | None = None, device: torch.device | str | None = None) -> Tensor:
    """By default, to the dtype that it was quantized from, and on its own device."""
    from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_dequant

    if is_8bit(weight):
        return int8_vectorwise_dequant(weight.data, weight.SCB).to(device, dtype)
    if len(shape := unpacked_shape(weight)) == 3:  # the device may have no room for all of a stack
        values = torch.empty(shape, dtype=dtype or weight.quant_state.dtype, device=device or weight.device)
        for index, matrix in enumerate(values):
            matrix.copy_(dequantize_matrices(weight, index, index + 1)[0])
        return values
    state = copy.copy(weight.quant_state)
    state.dtype = dtype or state.dtype
    return dequantize_4bit(weight.data, state).to(device)


def dequantize_matrices(stack: Any, first: int, stop: int) -> Tensor:
    """These of a 4-bit stack, for which only their own blocks and scales are read."""
    from bitsandbytes.functional import dequantize_4bit

    state, size = copy.copy(stack.quant_state), unpacked_shape(stack)[1:].numel()
    blocks = slice(first * size // state.blocksize, -(-stop * size // state.blocksize))
    start, end = blocks.start * state.blocksize, min(blocks.stop * state.blocksize, count_values(stack))
    vars(state).update(absmax=_scales(state, blocks), nested=False, shape=torch.Size((1, end - start)))
    values = dequantize_4bit(stack.data[start // 2 : (end + 1) // 2], state).flatten()
    return values[first * size - start : stop * size - start].view(stop - first, *unpacked_shape(stack)[1:])


def _scales(state: Any, blocks: slice) -> Tensor:
    from bitsandbytes.functional import dequantize_blockwise

    if not state.nested:
        return state.absmax[blocks]
    outer, skipped = divmod(blocks.start, state.state2.blocksize)
    inner = copy.copy(state.state2)
    inner.absmax = inner.absmax[outer : -(-blocks.stop // inner.blocksize)]
    return dequantize_blockwise(state.absmax[blocks.start - skipped : blocks.stop], inner)[skipped:] + state.offset


def quantize_like(like: Any, values: Tensor, device: torch.device) -> Any:
    """What `quantize_4bit` gives with the settings of `like`, with only a part of `values` on `device` at a time."""
    from bitsandbytes.functional import quantize_4bit, quantize_blockwise
    from bitsandbytes.nn import Params4bit

    settings = {name: getattr(like, name) for name in ("blocksize", "quant_type", "quant_storage")}
    parts = values.detach().flatten().split(_BLOCKS_AT_A_TIME * like.blocksize)
    packed, states = zip(*(quantize_4bit(part.to(device), **settings) for part in parts), strict=True)
    state, scales = states[0], torch.cat([one.absmax for one in states])
    vars(state).update(shape=values.shape, absmax=scales)
    if like.compress_statistics:
        state.offset, state.nested = scales.mean(), True
        state.absmax, state.state2 = quantize_blockwise(scales - state.offset, blocksize=_SCALES_PER_BLOCK)
    options = settings | {"compress_statistics": like.compress_statistics, "bnb_quantized": True}
    return Params4bit(torch.cat(packed), quant_state=state, **options)


@contextlib.contextmanager
def quantizing_on_arrival(device: torch.device) -> Iterator[None]:
    """Inside, plain values that are assigned to a weight which awaits 4 bits are quantized onto `device`."""
    with nn.modules.module.register_module_parameter_registration_hook(functools.partial(_on_arrival, device)):
        yield


def _on_arrival(device: torch.device, module: nn.Module, name: str, values: Tensor) -> Any:
    awaited: Any = getattr(module, name, None)
    if is_4bit(values) or not awaits_4_bits(awaited):
        return None
    # transformers 5.17 turns MXFP4 into bf16, whatever the model's dtype.
    weight = awaited if values.is_meta else quantize_like(awaited, values.to(awaited.dtype), device)
    vars(weight).update(vars(values))  # the loader's marks
    return weight


def keep_trainable(linear: Any) -> None:
    """On some CPUs one evaluation repacks the weight for good, into a form that has no backward."""
    linear.support_avx512bf16_for_cpu = False
    linear.state_dict()  # which undoes that


def share_scales(linear: Any) -> None:
    """An 8-bit layer's first forward would move the scales from its weight to its `state`. Give them to both."""
    weight, state = linear.weight, copy.copy(linear.state)
    scales = state.SCB if weight.SCB is None else weight.SCB
    if scales is not None:
        weight.CB = None
        weight.SCB = state.SCB = scales.to(weight.device)
        state.CB = weight.data
        linear.state = state


def random_quantized_weight(linear: Any, dtype: torch.dtype, device: torch.device) -> nn.Parameter:
    """Of the size and kind of this layer's, which may have no values."""
    values = torch.empty(linear.out_features, linear.in_features, dtype=dtype, device=device).uniform_(-0.02, 0.02)
    if is_8bit(linear.weight):
        return type(linear.weight)(values.cpu(), requires_grad=False).to(device)
    settings = {name: getattr(linear.weight, name) for name in ("compress_statistics", "quant_type", "quant_storage")}
    return type(linear.weight)(values, **settings).to(device)
