"""The private parts of PEFT that we use."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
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


def add_trainable_tokens(model: Any, config: Any, adapter: str, *, is_active: bool) -> None:
    """Gives a model that has `adapter` the rows that its `config` now names. Those that it had come first there."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer
    from peft.utils.other import set_additional_trainable_modules

    asked = config.trainable_token_indices
    for name, layer in model.named_modules():
        if isinstance(layer, TrainableTokensLayer) and not layer.tied_adapter and adapter in layer.token_indices:
            table, trained = name.removesuffix(".token_adapter"), layer.trainable_tokens_delta[adapter].data
            tokens = next(asked[key] for key in asked if table.endswith(key)) if isinstance(asked, dict) else asked
            layer.update_layer(adapter, token_indices=tokens)
            rows = layer.trainable_tokens_delta[adapter]
            rows.data = torch.cat([trained, rows.data[len(trained) :].to(trained)])
    only_tokens = copy.copy(config)
    only_tokens.modules_to_save = only_tokens.modules_to_tie = None
    set_additional_trainable_modules(model, only_tokens, model.config.to_dict(), adapter, activate_adapter=is_active)
    for name, rows in model.named_parameters():
        if name.endswith(f"trainable_tokens_delta.{adapter}"):
            rows.requires_grad_(is_active)
