"""Switches on Liger's layer kernels for the layers that this rank holds."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers.integrations.liger import apply_liger_kernel
from transformers.utils import is_liger_kernel_available

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.backends import triton_is_interpreted
from hf_flashpipe.runtime.cut_model import OnAnotherStage

_LOSSES = ("cross_entropy", "fused_linear_cross_entropy")


def check_liger(options: Mapping[str, bool], on_cpu: bool) -> None:
    if not is_liger_kernel_available():
        raise FlashPipeError("use_liger_kernel is set, but Liger is not installed. Run: pip install liger-kernel")
    if on_cpu and not triton_is_interpreted():
        raise FlashPipeError("use_liger_kernel is set, but Liger's kernels need a GPU. Leave it out.")
    for loss in filter(options.get, _LOSSES):
        raise FlashPipeError(f"liger_kernel_config asks for {loss}, but a pipeline fuses its own loss. Leave it out.")


def use_liger(model: Any, options: Mapping[str, bool]) -> None:
    """Liger expects every layer and the final norm, so it is shown a model without the placeholders."""
    body = model.model
    layers, norm = body.layers, body.norm
    body.layers = nn.ModuleList(layer for layer in layers if not isinstance(layer, OnAnotherStage))
    body.norm = body.layers[0].input_layernorm if isinstance(norm, OnAnotherStage) else norm
    try:
        apply_liger_kernel(model, {**options, **dict.fromkeys(_LOSSES, False)})
    finally:
        body.layers, body.norm = layers, norm
