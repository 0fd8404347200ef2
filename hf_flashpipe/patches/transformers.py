"""What we change in transformers. Calling one of these again with the same arguments does nothing."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel

from hf_flashpipe.patches.wrapping import wrap

Wrapper = Callable[..., Any]  # of the stock function, and then the call's arguments


@functools.cache
def around_attention_check(wrapper: Wrapper) -> None:
    """transformers takes any name that contains "flash" for the flash-attn package, and would import that."""
    wrap(PreTrainedModel, "_check_and_adjust_attn_implementation", wrapper)


@functools.cache
def around_loading(from_pretrained: Wrapper, load_weights: Wrapper) -> None:
    wrap(PreTrainedModel, "from_pretrained", from_pretrained)
    wrap(PreTrainedModel, "_load_pretrained_model", load_weights)


@functools.cache
def around_saving(save_pretrained: Wrapper) -> None:
    wrap(PreTrainedModel, "save_pretrained", save_pretrained)


@functools.cache
def around_generation(generate: Wrapper) -> None:
    wrap(GenerationMixin, "generate", generate)


@functools.cache
def around_forward(kind: type[PreTrainedModel], wrapper: Wrapper) -> None:
    """On the class, so that a model's copies and pickles carry nothing of ours. `torch.compile` stays outside."""
    wrap(kind, "forward", torch.compiler.disable(wrapper))


def replace_trainer_class(name: str, ours: type, module: str) -> None:
    for owner in ("transformers", f"transformers.{module}"):
        setattr(importlib.import_module(owner), name, ours)


@contextlib.contextmanager
def stock_trainer_class(stock: type) -> Iterator[None]:
    """To save the model, logging callbacks build a Trainer on the first rank alone, which must not be ours."""
    module: Any = importlib.import_module("transformers.trainer")
    present, module.Trainer = module.Trainer, stock
    try:
        yield
    finally:
        module.Trainer = present


@contextlib.contextmanager
def not_distributed(args: Any) -> Iterator[None]:
    """Inside, a Trainer with these arguments logs without averaging over the ranks."""
    stock, modes = type(args), type(args.parallel_mode)
    args.__class__ = type(stock.__name__, (stock,), {"parallel_mode": modes.NOT_DISTRIBUTED})
    try:
        yield
    finally:
        args.__class__ = stock
