"""bitsandbytes' 4-bit weights. It is an extra, so it is imported only once there are some."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


def is_4bit(weight: Tensor) -> bool:
    return type(weight).__name__ == "Params4bit"


def is_4bit_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and is_4bit(module.weight)


def count_values(weight: Tensor) -> int:
    """A 4-bit weight is flat, with two to a byte."""
    return 2 * weight.nbytes if is_4bit(weight) else weight.numel()


def stored_bytes(weight: Any) -> int:
    """With a 4-bit weight's scales, which are neither parameters nor buffers."""
    if (state := getattr(weight, "quant_state", None)) is None:
        return weight.nbytes
    return weight.nbytes + state.absmax.nbytes + (state.state2.absmax.nbytes if state.nested else 0)


def dequantized_bytes(weight: Any) -> int:
    return count_values(weight) * (weight.quant_state if is_4bit(weight) else weight).dtype.itemsize


def dequantize(weight: Any, dtype: torch.dtype | None = None) -> Tensor:
    """By default, to the dtype that it was quantized from."""
    from bitsandbytes.functional import dequantize_4bit

    state = copy.copy(weight.quant_state)
    state.dtype = dtype or state.dtype
    return dequantize_4bit(weight.data, state)


def keep_trainable(linear: Any) -> None:
    """On some CPUs one evaluation repacks the weight for good, into a form that has no backward."""
    linear.support_avx512bf16_for_cpu = False
    linear.state_dict()  # which undoes that


def random_4bit_weight(linear: Any, dtype: torch.dtype, device: torch.device) -> nn.Parameter:
    """Of the size and kind of this layer's, which may have no values."""
    settings = {name: getattr(linear.weight, name) for name in ("compress_statistics", "quant_type", "quant_storage")}
    values = torch.empty(linear.out_features, linear.in_features, dtype=dtype, device=device).uniform_(-0.02, 0.02)
    return type(linear.weight)(values, **settings).to(device)
