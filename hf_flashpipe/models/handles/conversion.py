"""Turns a model's parameters into handles, in place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.distributed.handles.handle import Handle, turn_into_handle
from hf_flashpipe.distributed.handles.slot import Slot
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.handles.four_bit import four_bit_handle, with_scales
from hf_flashpipe.runtime.layers.quantized import is_4bit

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
    if type(parameter) is not nn.Parameter and not is_4bit(parameter):
        raise FlashPipeError(
            f"{name} is a {type(parameter).__name__}, which a pipeline can't train. Load the model without that "
            "quantization, or with BitsAndBytesConfig(load_in_4bit=True)."
        )
    handle = make(name, "", parameter.data)
    if is_4bit(parameter):
        state = with_scales(parameter.quant_state, lambda path, scale: make(name, path, scale))
        handle = four_bit_handle(parameter, handle, state)
        # On some CPUs one evaluation would repack the weight, into a form that has no backward.
        layer = model.get_submodule(name.rpartition(".")[0])
        vars(layer).update(quant_state=state, support_avx512bf16_for_cpu=False)
    turn_into_handle(parameter, handle)
