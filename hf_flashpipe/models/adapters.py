"""PEFT adapters on a model that is already cut into stages."""

from typing import Any

from torch import nn

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.empty import build_empty_model
from hf_flashpipe.models.families import EMBEDDING, HEAD, module_names
from hf_flashpipe.runtime.ranks import private_randomness


def add_adapters(model: Any, config: Any, seed: int) -> Any:
    """`get_peft_model`, with the adapters and the config that the whole model would get from `seed`.

    On a stage alone, PEFT would expand "all-linear" to that stage's layers, fail where it finds no target, and give
    every stage's first layer the same values. So the other stages' modules come back for a moment, without weights.
    """
    from peft import get_peft_model

    whole, layers = build_empty_model(model.config, model.dtype), model.config.num_hidden_layers
    modules = {name: model.get_submodule(name) for name in module_names(range(layers), layers)}
    placeholders = {name: module for name, module in modules.items() if not list(module.parameters())}
    if model.config.tie_word_embeddings and EMBEDDING not in placeholders:
        whole.get_submodule(HEAD).weight = modules[EMBEDDING].weight
    device = model.device
    for name in placeholders:
        model.set_submodule(name, whole.get_submodule(name))
    try:
        with private_randomness(seed, device):
            return get_peft_model(model, config)
    except (ValueError, TypeError, IndexError) as error:
        raise FlashPipeError(f"PEFT can't add these adapters: {' '.join(str(error).split())}") from error
    finally:
        for name, placeholder in placeholders.items():
            model.set_submodule(name, placeholder)


def adapts_one_side_of_a_tie(model: nn.Module) -> bool:
    """Whether merging would have to part a whole model's head from the embedding that it is tied to."""
    names = [
        name for side in (EMBEDDING, HEAD) for name, _ in model.get_submodule(side).named_parameters(prefix="side")
    ]
    tied = getattr(model.config, "tie_word_embeddings", False)
    return bool(tied) and any(".lora_" in name or ".modules_to_save." in name for name in names)
