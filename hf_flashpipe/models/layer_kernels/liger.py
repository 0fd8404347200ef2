"""Liger's layer kernels, for the layers that this rank holds."""

import contextlib
import inspect
import sys
from collections.abc import Collection, Iterator, Mapping
from types import ModuleType

import torch
from transformers import PreTrainedModel
from transformers.integrations.liger import apply_liger_kernel
from transformers.utils import is_liger_kernel_available

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.backends.choice import choose_backend, triton_is_interpreted
from hf_flashpipe.models.families import decoder_of
from hf_flashpipe.models.placeholders import whole_again
from hf_flashpipe.models.shape import fused_experts

# Recipes take Liger unasked for these, which the tests run it on.
TESTED_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3")
_LOSSES = ("cross_entropy", "fused_linear_cross_entropy")
_ACTIVATIONS = {"swiglu": ("silu", "swish"), "geglu": ("gelu_pytorch_tanh",)}  # that Liger's two MLPs compute

# Liger's rotation replaces a function of the family's module, for every model in the process.
_stock_functions: dict[tuple[ModuleType, str], object] = {}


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
    for (module, name), stock in _stock_functions.items():
        if module.__name__ == type(decoder_of(model)).__module__:
            setattr(module, name, stock)
    if not parts:
        return
    modeling = [module for name, module in list(sys.modules.items()) if name.startswith("transformers.models.")]
    before = {module: dict(vars(module)) for module in modeling if ".modeling_" in module.__name__}
    try:
        with whole_again(model):
            apply_liger_kernel(model, {name: name in parts for name in _switches(model)})
    finally:
        for module, names in before.items():
            for name, stock in names.items():
                if isinstance(stock, type):  # this model's modules are patched one by one, and others are to stay stock
                    setattr(module, name, stock)
                elif vars(module)[name] is not stock:
                    _stock_functions.setdefault((module, name), stock)


@contextlib.contextmanager
def without_liger() -> Iterator[None]:
    """Inside, each family has its own functions back. What `use_liger` does to them there is undone too."""
    present = {(module, name): getattr(module, name) for module, name in _stock_functions}
    _install(_stock_functions)
    try:
        yield
    finally:
        _install(_stock_functions | present)


def _install(functions: Mapping[tuple[ModuleType, str], object]) -> None:
    for (module, name), function in functions.items():
        setattr(module, name, function)


def _switches(model: PreTrainedModel) -> dict[str, bool]:
    """Those that Liger has for this family, with their defaults."""
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    apply = MODEL_TYPE_TO_APPLY_LIGER_FN.get(model.config.model_type)
    parameters = inspect.signature(apply).parameters.values() if apply else []
    return {parameter.name: parameter.default for parameter in parameters if isinstance(parameter.default, bool)}
