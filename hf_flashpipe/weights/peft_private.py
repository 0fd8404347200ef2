"""The private parts of PEFT that we use."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

# They read the values of the base layer's weight.
_INITIALISERS = ("pissa", "olora", "mica", "corda", "astra", "loftq", "lora_ga")


@functools.cache
def around_injection(context: Callable[[nn.Module], contextlib.AbstractContextManager[None]]) -> None:
    """From now on, PEFT adds adapters to a model inside `context` of it, and to layers that have no weights too."""
    from peft.tuners.lora.layer import LoraLayer
    from peft.tuners.tuners_utils import BaseTuner

    inject = BaseTuner.inject_adapter

    @functools.wraps(inject)
    def inject_adapter(tuner: Any, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        with context(model):
            inject(tuner, model, *args, **kwargs)

    BaseTuner.inject_adapter = inject_adapter
    for name in (f"{kind}_init" for kind in _INITIALISERS):
        if hasattr(LoraLayer, name):
            setattr(LoraLayer, name, _only_with_weights(getattr(LoraLayer, name)))


def _only_with_weights(initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def method(layer: Any, *args: Any, **kwargs: Any) -> None:
        if not layer.get_base_layer().weight.is_meta:
            initialise(layer, *args, **kwargs)

    return method


def auto_mapping(model: nn.Module) -> dict[str, str]:
    """What `AutoPeftModel` finds the base model's class by, in a config that has no task."""
    return {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
