"""Finds what a script has changed inside its model, which the check of the cut has not seen.

In a pipeline the script's code would run on one process only, on micro-batches that pack all the processes' rows.
"""

import types
from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_flashpipe.models.empty import build_empty_model
from hf_flashpipe.models.families import find_weight_shared_by_layers
from hf_flashpipe.models.transformers_private import attention_function_of
from hf_flashpipe.torch_private import has_global_module_hooks, has_gradient_hooks, module_hooks

# transformers' own, by the start of their names.
_HARMLESS_HOOKS = ("make_inputs_require_grad", "output_capturing_hook")
# What these put into a model treats each token alone.
_KNOWN_CODE = (
    *("bitsandbytes.", "hf_flashpipe.", "liger_kernel.", "peft.", "torchao.", "transformers."),
    *(
        f"torch.nn.modules.{name}"
        for name in ("activation", "container", "dropout", "linear", "normalization", "sparse")
    ),
    "torch.nn.utils.parametriz",
)


def find_rebuilt_part(model: PreTrainedModel) -> str | None:
    """Describe a part that the model would not have if it were built from its config."""
    attention = attention_function_of(model)
    if attention is not None and not _is_known(attention):
        return "its attention function is the script's own"
    if shared := find_weight_shared_by_layers(model):
        return f"{' and '.join(shared)} are one weight"
    unknown = {name: type(module) for name, module in model.named_modules() if name and not _is_known(type(module))}
    if not unknown:
        return None
    built = set(map(type, build_empty_model(type(model), model.config, model.dtype).modules()))
    return next((f"{name} is a {kind.__name__}" for name, kind in unknown.items() if kind not in built), None)


def own_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Those that aren't transformers'. A stage needs none of the others."""
    return [hook for hook in module_hooks(module) if not getattr(hook, "__name__", "").startswith(_HARMLESS_HOOKS)]


def find_hook(model: nn.Module) -> str | None:
    """Describe a hook inside the model, or a forward that the script has replaced."""
    if has_global_module_hooks():
        return "a hook is registered on all modules"
    for name, module in model.named_modules():
        if name and own_hooks(module):
            return f"{name} has a hook"
        if name and "forward" in vars(module) and not _has_a_layer_kernel(module):
            return f"the forward of {name} is replaced"
    hooked = (name for name, parameter in model.named_parameters() if has_gradient_hooks(parameter))
    return next((f"the gradient of {name} has a hook" for name in hooked), None)


def _has_a_layer_kernel(module: nn.Module) -> bool:
    """Kernel libraries install a method. The hub's come from a module of any name, so the layer's class must tell."""
    forward = module.forward
    if not (isinstance(forward, types.MethodType) and forward.__self__ is module):
        return False
    return _is_known(forward) or (hasattr(module, "kernel_layer_name") and forward.__module__ != "__main__")


def _is_known(code: object) -> bool:
    return str(getattr(code, "__module__", "")).startswith(_KNOWN_CODE)
