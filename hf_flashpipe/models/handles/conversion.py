"""Turns a model's parameters into handles, in place."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.distributed.handles.handle import Handle, turn_into_handle
from hf_flashpipe.distributed.handles.slot import Slot
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.handles.quantized import quantized_handle
from hf_flashpipe.runtime.layers.quantized import is_8bit, is_quantized, share_scales

# From a parameter's name, the path of one of its scales or "", and that tensor, to its handle.
HandleMaker = Callable[[str, str, Tensor], Handle]


def has_handles(model: nn.Module) -> bool:
    return any(isinstance(parameter, Handle) for parameter in model.parameters())


def holding_its_values(name: str, scale: str, tensor: Tensor) -> Handle:
    if tensor.is_meta:
        raise FlashPipeError(f"{name} is on the meta device, so it has no values. Load or initialise it first.")
    return Handle(Slot.holding(tensor, stays_in_memory=True), tensor.device)


def use_handles(model: nn.Module, make: HandleMaker = holding_its_values) -> dict[str, Any]:
    """Return the model's parameters by name. Those that were handles already stay as they are."""
    parameters: dict[str, Any] = dict(model.named_parameters())
    for name, parameter in parameters.items():
        if not isinstance(parameter, Handle):
            _turn(model, name, parameter, make)
    return parameters


@torch.no_grad()
def _turn(model: nn.Module, name: str, parameter: Any, make: HandleMaker) -> None:
    if type(parameter) is not nn.Parameter and not is_quantized(parameter):
        raise FlashPipeError(
            f"{name} is a {type(parameter).__name__}, which a pipeline can't train. Load the model without that "
            "quantization, or with BitsAndBytesConfig(load_in_4bit=True)."
        )
    handle, layer = make(name, "", parameter.data), model.get_submodule(name.rpartition(".")[0])
    if is_8bit(parameter):
        share_scales(layer)
    if is_quantized(parameter):
        handle = quantized_handle(parameter, handle, functools.partial(make, name))
    turn_into_handle(parameter, handle)
    if is_8bit(parameter):
        share_scales(layer)
    elif is_quantized(parameter):  # on some CPUs one evaluation would repack it, into a form that has no backward
        vars(layer).update(quant_state=parameter.quant_state, support_avx512bf16_for_cpu=False)
