"""PEFT's adapters on fused experts, applied as grouped products of the tokens.

PEFT adds each adapter to a copy of all the experts, and keeps that for the backward. Its modules and weights stay as
they are here, so what is saved is its own form.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.models.experts.frozen import ADAPTERS, Factors, is_fused, stacks_of
from hf_flashpipe.models.head import overriding
from hf_flashpipe.patches.peft import around_parameter_adapters
from hf_flashpipe.runtime.layers.quantized import dequantize, is_4bit, quantize_like, unpacked_shape


def take_over_expert_adapters() -> None:
    """Those on 4-bit experts, and those in a pipeline. Any other model's stay PEFT's."""
    around_parameter_adapters(_forward, _get_param, _on_dequantized)


def _forward(stock: Callable[..., Tensor], layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    experts, name = layer.get_base_layer(), layer.parameter_name
    if layer.disable_adapters or layer.merged or "adapter_names" in kwargs or not _is_ours(experts, name):
        return stock(layer, *args, **kwargs)
    own = [_factors(layer, adapter) for adapter in layer.active_adapters if adapter in layer.lora_A]
    with overriding(experts, **{ADAPTERS: vars(experts).get(ADAPTERS, {}) | {name: own}}):
        return layer.base_layer(*args, **kwargs)  # the experts, or the adapter of their other stack


def _is_ours(experts: nn.Module, name: str) -> bool:
    stacks = stacks_of(experts) if is_fused(experts) else {}
    if name not in stacks or any(stack.requires_grad for stack in stacks.values()):
        return False
    return is_4bit(stacks[name]) or "flashpipe_casts" in vars(experts)


def _factors(layer: Any, adapter: str) -> Factors:
    """PEFT's A is (experts * rank, in), and its B (out, rank * experts)."""
    down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    down, up = down.unflatten(0, (layer.num_experts, -1)), up.unflatten(1, (-1, layer.num_experts))
    return Factors(down.mT, up.permute(2, 1, 0).contiguous(), layer.scaling[adapter])


def _get_param(stock: Callable[..., Tensor], layer: Any) -> Tensor:
    """PEFT reads a weight's shape, dtype and device from this. A 4-bit one is flat bytes."""
    if not is_4bit(weight := stock(layer)):
        return weight
    dtype = weight.dtype if weight.quant_state is None else weight.quant_state.dtype  # type: ignore[attr-defined]
    return torch.zeros((), dtype=dtype, device=weight.device).expand(unpacked_shape(weight))


def _on_dequantized(stock: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    """Merges or unmerges, and rounds to 4 bits again, as PEFT does for a linear layer."""
    experts, name = layer.get_base_layer(), layer.parameter_name
    if not is_4bit(weight := getattr(experts, name)):
        stock(layer, *args, **kwargs)
        return
    merged = list(layer.merged_adapters)
    setattr(experts, name, nn.Parameter(dequantize(weight), requires_grad=False))
    try:
        stock(layer, *args, **kwargs)
    finally:
        has_changed = merged != layer.merged_adapters
        setattr(experts, name, quantize_like(weight, getattr(experts, name), weight.device) if has_changed else weight)
