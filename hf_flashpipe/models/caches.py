"""A cache for generation in which only some layers, or none, have keys or a state."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by family, and by transformers' version


def find_cache(inputs: Mapping[str, Any]) -> tuple[str | None, Cache | None]:
    """With the name of its argument."""
    return next(((name, value) for name, value in inputs.items() if isinstance(value, Cache)), (None, None))


def fill_up(cache: Cache, input_ids: Tensor, length: int) -> None:
    """After a pass, make the cache answer for all layers. Masks and positions go by one layer of each kind."""
    stand_in = torch.zeros(len(input_ids), 1, input_ids.shape[1], 1, device=input_ids.device)
    firsts = {type(layer): index for index, layer in reversed(list(enumerate(cache.layers)))}
    attending = [index for kind, index in firsts.items() if issubclass(kind, DynamicLayer)]
    for index in attending if cache.layers else [0]:
        if not cache.layers or cast(DynamicLayer, cache.layers[index]).get_seq_length() < length:
            cache.update(stand_in, stand_in, index)
    if len(attending) < len(firsts):  # a recurrent layer's state has no stand-in
        vars(cache).update(get_seq_length=lambda *_, **__: length, has_previous_state=lambda *_, **__: True)
