"""The private parts of PEFT that we use."""

import copy
from typing import Any

import torch
from torch import nn

ADAPTER_SWITCHES = ("_disable_adapters", "_active_adapter", "merged_adapters")  # which adapters a layer applies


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


def adapter_switches(module: nn.Module) -> tuple[object, ...]:
    return tuple(map(vars(module).get, ADAPTER_SWITCHES))
