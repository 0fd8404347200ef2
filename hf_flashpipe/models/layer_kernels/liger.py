"""Liger's layer kernels, for the layers that this rank holds."""

import inspect
from collections.abc import Collection, Mapping

import torch
from transformers import PreTrainedModel
from transformers.integrations.liger import apply_liger_kernel
from transformers.utils import is_liger_kernel_available

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.backends.choice import choose_backend, triton_is_interpreted
from hf_flashpipe.models.families import decoder_of
from hf_flashpipe.models.placeholders import whole_again
from hf_flashpipe.models.shape import fused_experts
from hf_flashpipe.patches.liger import recording_patches, undo_patches

# Recipes take Liger unasked for these, which the tests run it on.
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
    if loss := next(filter(options.get, _LOSSES), None):
        raise FlashPipeError(f"liger_kernel_config asks for {loss}, but a pipeline fuses its own loss. Leave it out.")


def liger_parts(model: PreTrainedModel, options: Mapping[str, bool]) -> list[str]:
    """The kernels that Liger would give this model under `options`, by the names of its switches."""
    config = model.config.get_text_config()
    activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", None)
    # Liger would put its own activation in the place of any other, and its experts know nothing of adapters.
    unfit = [mlp for mlp, names in _ACTIVATIONS.items() if activation not in names or fused_experts(model)]
    switches = _switches(model).items()
    return [name for name, default in switches if options.get(name, default) and name not in (*unfit, *_LOSSES)]


def use_liger(model: PreTrainedModel, parts: Collection[str]) -> None:
    """With no parts, it only takes back the rotation that an earlier model of this family left behind."""
    undo_patches(type(decoder_of(model)).__module__)
    if parts:
        with recording_patches(), whole_again(model):
            apply_liger_kernel(model, {name: name in parts for name in _switches(model)})


def _switches(model: PreTrainedModel) -> dict[str, bool]:
    """Those that Liger has for this family, with their defaults."""
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    apply = MODEL_TYPE_TO_APPLY_LIGER_FN.get(model.config.model_type)
    parameters = inspect.signature(apply).parameters.values() if apply else []
    return {parameter.name: parameter.default for parameter in parameters if isinstance(parameter.default, bool)}
