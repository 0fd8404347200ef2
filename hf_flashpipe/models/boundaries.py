"""What passes from one layer to the next. It travels as one tensor of (rows, tokens, width), its parts side by side.

Most models pass only the residual stream, perhaps in several copies. Some also hand each layer an input of its own, let
later layers use an earlier one's keys, or add a picture's features again after each of their first layers.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_flashpipe.models.families import Family, layer_configs

Passed = dict[str, Tensor]  # each is (rows, tokens, width)

STREAM = "stream"
# The first chunk has these two in place of the stream and the layers' own inputs.
EMBEDDED, PER_LAYER_EMBEDDED = "embedded", "per-layer embedded"

# transformers' names, in a text model's forward and in a layer's.
ADDITIONS, SHARED_KEYS = "deepstack_visual_embeds", "shared_kv_states"


def own_input(layer: int) -> str:
    return f"input of {layer}"


def addition(layer: int) -> str:
    return f"addition after {layer}"


def keys_and_values(layer: int) -> tuple[str, str]:
    return f"keys of {layer}", f"values of {layer}"


def widths_at(model: PreTrainedModel, place: float, *, with_pictures: bool = False) -> dict[str, int]:
    """Of what passes on after so many layers, of which the last may be a half."""
    family, config = Family.of(model), model.config.get_text_config()
    later = range(math.floor(place), len(family.layers))
    widths = {STREAM: family.stream.copies * config.hidden_size}
    if family.has_per_layer_inputs:
        widths |= dict.fromkeys(map(own_input, later), config.hidden_size_per_layer_input)
    if with_pictures and family.sight:
        widths |= dict.fromkeys(
            map(addition, later[: max(0, family.sight.additions - later.start)]), config.hidden_size
        )
    for layer, _ in family.shared_keys:
        if later and layer < place:
            heads, dim = key_heads(model, layer)
            widths |= dict.fromkeys(keys_and_values(layer), heads * dim)
    return widths


def key_heads(model: PreTrainedModel, layer: int) -> tuple[int, int]:
    """Their number and their size."""
    config = layer_configs(model.config.get_text_config(), layer + 1)[layer]
    return config.num_key_value_heads, config.head_dim


def join(passed: Passed, widths: Mapping[str, int], dtype: torch.dtype) -> Tensor:
    parts = [passed[name].to(dtype) for name in widths]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def split(activation: Tensor, widths: Mapping[str, int]) -> Passed:
    parts = [activation] if len(widths) == 1 else activation.split(list(widths.values()), -1)
    return dict(zip(widths, parts, strict=True))
