"""What we change in PEFT, which is imported only when one of these is called, as that takes seconds."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from hf_flashpipe.patches.wrapping import wrap

Wrapper = Callable[..., Any]  # of the stock function, and then the call's arguments

# They read the values of the base layer's weight.
_INITIALISERS = ("pissa", "olora", "mica", "corda", "astra", "loftq", "lora_ga")


@functools.cache
def around_injection(context: Callable[[nn.Module], contextlib.AbstractContextManager[None]]) -> None:
    """From now on, PEFT adds adapters to a model inside `context` of it, and to layers that have no weights too."""
    from peft.tuners.lora.layer import LoraLayer
    from peft.tuners.tuners_utils import BaseTuner

    def inject(stock: Callable[..., None], tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        with context(model):
            stock(tuner, model, *args, **kwargs)

    def initialise(stock: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
        if not layer.get_base_layer().weight.is_meta:
            stock(layer, *args, **kwargs)

    wrap(BaseTuner, "inject_adapter", inject)
    for name in (f"{kind}_init" for kind in _INITIALISERS):
        if hasattr(LoraLayer, name):
            wrap(LoraLayer, name, initialise)


@functools.cache
def around_parameter_adapters(forward: Wrapper, get_param: Wrapper, merge: Wrapper) -> None:
    """On the class of the adapters that `target_parameters` makes. `merge` wraps `unmerge` too."""
    from peft.tuners.lora.layer import ParamWrapper

    for name, wrapper in {"forward": forward, "get_param": get_param, "merge": merge, "unmerge": merge}.items():
        wrap(ParamWrapper, name, wrapper)


@functools.cache
def around_saving(save_pretrained: Callable[..., Any]) -> None:
    from peft import PeftModel

    wrap(PeftModel, "save_pretrained", save_pretrained)


@functools.cache
def around_adapter_state(wrapper: Callable[..., Any]) -> None:
    """Wrap `get_peft_model_state_dict`, also in the modules that have imported it already."""
    import peft

    name = "get_peft_model_state_dict"
    stock = getattr(peft, name)
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(name) is stock:
            wrap(module, name, wrapper)
