"""Switches on Liger's layer kernels for the layers that this rank holds."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.liger import apply_liger_kernel
from transformers.utils import is_liger_kernel_available

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.backends import choose_backend, triton_is_interpreted
from hf_flashpipe.runtime.cut_model import OnAnotherStage

_LOSSES = ("cross_entropy", "fused_linear_cross_entropy")
_ACTIVATIONS = {"swiglu": ("silu", "swish"), "geglu": ("gelu_pytorch_tanh",)}  # that Liger's two MLPs compute


def liger_can_run(device: torch.device) -> bool:
    """It is installed, and Triton is in use on this GPU."""
    is_at_hand = device.type == "cuda" and is_liger_kernel_available()
    return is_at_hand and choose_backend("auto", device, torch.bfloat16) == "triton"


def check_liger(options: Mapping[str, bool], on_cpu: bool) -> None:
    if not is_liger_kernel_available():
        raise FlashPipeError("use_liger_kernel is set, but Liger is not installed. Run: pip install liger-kernel")
    if on_cpu and not triton_is_interpreted():
        raise FlashPipeError("use_liger_kernel is set, but Liger's kernels need a GPU. Leave it out.")
    for loss in filter(options.get, _LOSSES):
        raise FlashPipeError(f"liger_kernel_config asks for {loss}, but a pipeline fuses its own loss. Leave it out.")


def use_liger(model: PreTrainedModel, options: Mapping[str, bool]) -> None:
    """Liger expects every layer and the final norm, so it is shown a model without the placeholders."""
    activation = getattr(model.config, "hidden_activation", None) or model.config.hidden_act
    # Liger would put its own activation in the place of any other.
    unfit = {mlp: False for mlp, names in _ACTIVATIONS.items() if activation not in names}
    body: Any = model.base_model
    layers, norm = body.layers, body.norm
    body.layers = nn.ModuleList(layer for layer in layers if not isinstance(layer, OnAnotherStage))
    body.norm = body.layers[0].input_layernorm if isinstance(norm, OnAnotherStage) else norm
    try:
        apply_liger_kernel(model, {**options, **unfit, **dict.fromkeys(_LOSSES, False)})
    finally:
        body.layers, body.norm = layers, norm
    vars(model)["flashpipe_liger"] = dict(options)


def liger_options(model: nn.Module) -> dict[str, bool] | None:
    """Those that `use_liger` was given, if it was called."""
    return getattr(model, "flashpipe_liger", None)
