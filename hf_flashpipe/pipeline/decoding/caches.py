"""A cache in which only some layers have keys."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache


def find_cache(inputs: Mapping[str, Any]) -> tuple[str | None, Cache | None]:
    """With the name of its argument, which depends on transformers' version."""
    return next(((name, value) for name, value in inputs.items() if isinstance(value, Cache)), (None, None))


def fill_up(cache: Cache, input_ids: Tensor, length: int) -> None:
    """Masks and positions are sized by the first layer of each kind. One that is elsewhere gets a value a token."""
    stand_in = torch.zeros(len(input_ids), 1, input_ids.shape[1], 1, device=input_ids.device)
    firsts = {type(layer): index for index, layer in reversed(list(enumerate(cache.layers)))}
    for index in firsts.values() or [0]:
        if cache.get_seq_length(index) < length:
            cache.update(stand_in, stand_in, index)
