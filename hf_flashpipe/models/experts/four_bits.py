"""Fused experts in 4 bits. bitsandbytes takes only linear layers, so each stack becomes one of its weights here."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.quantizers_utils import should_convert_module

from hf_flashpipe.models.experts.frozen import NAME, is_fused, stacks_of
from hf_flashpipe.models.transformers_private import experts_implementation, set_experts_implementation
from hf_flashpipe.runtime.layers.quantized import dequantize, is_4bit, quantize_like, unpacked_shape

EXPERTS = "experts"  # a setting beside `BitsAndBytesConfig`'s own. If it is false, they keep their dtype


def await_4_bits(model: PreTrainedModel, settings: Mapping[str, Any]) -> None:
    """Before the weights are loaded: the loader will quantize each stack as it arrives."""
    if not (settings.get("load_in_4bit") and settings.get(EXPERTS, True)):
        return
    from bitsandbytes.nn import Params4bit

    options = {
        "compress_statistics": settings["bnb_4bit_use_double_quant"],
        "quant_type": settings["bnb_4bit_quant_type"],
    }
    for name, experts in model.named_modules():
        if is_fused(experts) and should_convert_module(name, settings.get("llm_int8_skip_modules")):
            for attribute, stack in stacks_of(experts).items():
                setattr(experts, attribute, Params4bit(torch.empty_like(stack.data, device="meta"), **options))
            set_experts_implementation(experts.config, NAME)


def has_4_bit_experts(config: PreTrainedConfig) -> bool:
    """On any stage."""
    return experts_implementation(config.get_text_config()) == NAME


def quantized_stacks(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Each with its whole name, its module and its name in that."""
    for name, experts in model.named_modules():
        if is_fused(experts):
            for attribute, stack in experts.named_parameters(recurse=False):
                if is_4bit(stack):
                    yield f"{name}.{attribute}", experts, attribute


def dequantize_experts_to_host(model: PreTrainedModel) -> None:
    for _, experts, attribute in list(quantized_stacks(model)):
        setattr(experts, attribute, nn.Parameter(dequantize(getattr(experts, attribute), device="cpu"), False))
    if has_4_bit_experts(model.config):
        set_experts_implementation(model.config.get_text_config(), "grouped_mm")


def round_experts(model: PreTrainedModel, settings: Mapping[str, Any]) -> None:
    """Give a model that was loaded without us the values that its experts would have had in 4 bits."""
    loaded = {experts: stacks_of(experts) for experts in filter(is_fused, model.modules())}
    await_4_bits(model, settings)
    for _, experts, attribute in list(quantized_stacks(model)):
        stack = loaded[experts].pop(attribute)
        setattr(experts, attribute, quantize_like(getattr(experts, attribute), stack, stack.device))
    dequantize_experts_to_host(model)


def as_loadable(model: nn.Module, state: Mapping[str, Tensor], *, without_values: bool = False) -> dict[str, Tensor]:
    """Some of the model's state dict, with its stacks dequantized, as transformers can't load them in 4 bits."""
    stacks = {
        name: getattr(experts, attribute) for name, experts, attribute in quantized_stacks(model) if name in state
    }
    if without_values:
        empty = {n: torch.empty(unpacked_shape(w), dtype=w.quant_state.dtype, device="meta") for n, w in stacks.items()}
        return {name: tensor.to("meta") for name, tensor in state.items()} | empty
    return dict(state) | {name: dequantize(stack, device="cpu") for name, stack in stacks.items()}
