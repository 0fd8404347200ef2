"""PEFT adapters on a model that is already cut into stages."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_flashpipe.distributed.ranks import private_randomness
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.empty import build_empty_model
from hf_flashpipe.models.families import Family
from hf_flashpipe.models.peft_private import around_injection
from hf_flashpipe.runtime.cut_model import OnAnotherStage

if TYPE_CHECKING:  # importing PEFT takes seconds
    from peft import PeftConfig, PeftModel


def add_adapters(model: PreTrainedModel, config: "PeftConfig", seed: int) -> "PeftModel":
    """`get_peft_model`, with the adapters and the config that the whole model would get from `seed`."""
    from peft import get_peft_model

    show_peft_whole_models()
    try:
        with private_randomness(seed, model.device):
            return get_peft_model(model, config)
    except (ValueError, TypeError, IndexError) as error:
        raise FlashPipeError(f"PEFT can't add these adapters: {' '.join(str(error).split())}") from error


def show_peft_whole_models() -> None:
    """On a stage alone, PEFT would expand "all-linear" to that stage's layers, fail where it finds no target, and give
    every stage's first layer the same values. So the other stages' modules come back for a moment, without weights.
    """
    around_injection(_whole_again)


@contextlib.contextmanager
def _whole_again(model: nn.Module) -> Iterator[None]:
    placeholders = {name: module for name, module in model.named_modules() if isinstance(module, OnAnotherStage)}
    if not (placeholders and isinstance(model, PreTrainedModel)):
        yield
        return
    with torch.random.fork_rng(devices=[]):
        whole, family = build_empty_model(model.config, model.dtype), Family.of(model.config)
    if model.config.tie_word_embeddings and family.embedding not in placeholders:
        whole.get_submodule(family.head).weight = next(model.get_submodule(family.embedding).parameters())
    for name in placeholders:
        model.set_submodule(name, whole.get_submodule(name))
    try:
        yield
    finally:
        for name, placeholder in placeholders.items():
            model.set_submodule(name, placeholder)


def adapts_one_side_of_a_tie(model: PreTrainedModel) -> bool:
    """Whether merging would have to part a whole model's head from the embedding that it is tied to."""
    family = Family.of(model.config)
    sides = map(model.get_submodule, (family.embedding, family.head))
    names = [name for side in sides for name, _ in side.named_parameters(prefix="side")]
    tied = getattr(model.config, "tie_word_embeddings", False)
    return bool(tied) and any(".lora_" in name or ".modules_to_save." in name for name in names)
