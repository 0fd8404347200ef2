"""Models whose parameters take no memory until a stage needs them."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from hf_flashpipe.models.attention import NAME
from hf_flashpipe.models.families import Family, decoder_of
from hf_flashpipe.models.transformers_private import attention_of, from_config, set_attention_of_copied_layers

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.randn)
_LARGE = 2**24  # values


def build_empty_model(
    kind: type[PreTrainedModel], config: PreTrainedConfig, dtype: torch.dtype, attention: str | None = None
) -> PreTrainedModel:
    """Parameters are on the meta device. Buffers are real: checkpoints don't hold the rotary frequencies."""

    def build() -> PreTrainedModel:
        return from_config(kind, copy.deepcopy(config), dtype=dtype, attn_implementation=attention)

    with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]), _LargeWeightsOnMeta(build):
        model = build()
    model.tie_weights()  # each assignment above made a new parameter
    return model.eval()


class _LargeWeightsOnMeta(TorchFunctionMode):
    """accelerate moves each parameter there only once it exists, and one layer's experts may take 28 GiB."""

    def __init__(self, build: Callable[[], nn.Module]) -> None:
        super().__init__()
        self._build = build

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if function in _FACTORIES and args:
            shape = tuple(args if isinstance(args[0], int) else args[0])
            if math.prod(shape) >= _LARGE and shape in self._shapes_of_weights:
                options = options | {"device": "meta"}
        return function(*args, **options)

    @functools.cached_property
    def _shapes_of_weights(self) -> set[torch.Size]:
        with torch.device("meta"):
            model = self._build()
        return {weight.shape for weight in model.parameters()} - {buffer.shape for buffer in model.buffers()}


def empty_like(model: PreTrainedModel) -> PreTrainedModel:
    """Whole, and with neither adapters nor quantization."""
    empty = build_empty_model(type(model), model.config, model.dtype)
    Family.of(model).attach_to(empty)
    use_attention(empty)
    return empty


def use_attention(model: PreTrainedModel) -> None:
    """Ours in the text model, where that gives the same result. The check runs no tower on ours, so none gets it."""
    decoder = decoder_of(model)
    if not Family.of(model).keeps_attention:
        decoder.set_attn_implementation(NAME)
        assert attention_of(decoder) == NAME, "transformers only warns where it can't"
    elif attention_of(decoder) == NAME:
        decoder.set_attn_implementation("eager")
    set_attention_of_copied_layers(decoder)
    for name in Family.of(model).picture_modules:
        if isinstance(tower := model.get_submodule(name), PreTrainedModel) and attention_of(tower) == NAME:
            tower.set_attn_implementation("sdpa")
