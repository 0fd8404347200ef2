"""Switches on Liger's layer kernels for the layers that this rank holds."""

from collections.abc import Mapping

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.liger import apply_liger_kernel
from transformers.utils import is_liger_kernel_available

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.backends import choose_backend, triton_is_interpreted
from hf_flashpipe.models.placeholders import whole_again
from hf_flashpipe.models.shape import fused_experts

# Recipes take Liger unasked for these. Its patches come after the check of the cut, and only these are tested.
TESTED_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3")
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
    config = model.config.get_text_config()
    activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", None)
    # Liger would put its own activation in the place of any other, and its experts know nothing of adapters.
    unfit = {mlp: False for mlp, names in _ACTIVATIONS.items() if activation not in names or fused_experts(model)}
    with whole_again(model):
        apply_liger_kernel(model, {**options, **unfit, **dict.fromkeys(_LOSSES, False)})
    vars(model)["flashpipe_liger"] = dict(options)


def liger_options(model: nn.Module) -> dict[str, bool] | None:
    """Those that `use_liger` was given, if it was called."""
    return getattr(model, "flashpipe_liger", None)
