"""bitsandbytes' 4-bit and 8-bit weights. It is an extra, so it is imported only once there are some."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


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


def count_values(weight: Tensor) -> int:
    """A 4-bit weight is flat, with two to a byte."""
    return 2 * weight.nbytes if is_4bit(weight) else weight.numel()


def stored_bytes(weight: Any) -> int:
    """With a quantized weight's scales, which are neither parameters nor buffers."""
    if is_8bit(weight):
        return count_values(weight) + torch.float32.itemsize * len(weight)
    if (state := getattr(weight, "quant_state", None)) is None:
        return weight.nbytes
    return weight.nbytes + state.absmax.nbytes + (state.state2.absmax.nbytes if state.nested else 0)


def dequantized_bytes(weight: Any) -> int:
    """An 8-bit weight doesn't say what it was quantized from, so half precision is assumed."""
    if is_8bit(weight):
        return 2 * count_values(weight)
    return count_values(weight) * (weight.quant_state if is_4bit(weight) else weight).dtype.itemsize


def dequantize(weight: Any, dtype: torch.dtype | None = None) -> Tensor:
    """By default, to the dtype that it was quantized from."""
    from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_dequant

    if is_8bit(weight):
        return int8_vectorwise_dequant(weight.data, weight.SCB).to(dtype)
    state = copy.copy(weight.quant_state)
    state.dtype = dtype or state.dtype
    return dequantize_4bit(weight.data, state)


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
