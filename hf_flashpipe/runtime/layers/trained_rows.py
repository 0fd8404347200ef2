"""PEFT's trainable tokens, without the copy of the whole table and its gradient that PEFT makes in every call."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear

from hf_flashpipe.runtime.layers.patching import wrap_forward


def spare_table_copies(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).__name__ == "TrainableTokensLayer":
            wrap_forward(module, _forward)


def _forward(layer: Any, stock: Callable[..., Tensor], x: Tensor) -> Tensor:
    base, names = layer.base_layer, [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]
    if len(names) != 1 or layer.disable_adapters or layer.merged or getattr(base, "max_norm", None):
        return stock(x)
    rows = layer.trainable_tokens_delta[names[0]].to(base.weight.dtype)
    tokens, slots = _index(tuple(layer.token_indices[names[0]]), len(base.weight), x.device)
    if not isinstance(base, nn.Embedding):
        own = linear(x, rows, None if base.bias is None else base.bias[tokens])
        return (logits := base(x)).index_copy(-1, tokens, own.to(logits.dtype))
    places = slots[x]
    own, scale = embedding(places.clamp(min=0), rows), getattr(base, "embed_scale", 1)
    own = own * (scale.to(own.dtype) if isinstance(scale, Tensor) else scale)
    return torch.where(places.unsqueeze(-1) >= 0, own, base(x))


@functools.lru_cache(maxsize=16)
def _index(tokens: tuple[int, ...], vocabulary: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The tokens, and each token's place among them or -1."""
    with torch.inference_mode(False):
        chosen, slots = torch.tensor(tokens, dtype=torch.long), torch.full((vocabulary,), -1)
        slots[chosen] = torch.arange(len(chosen))
        return chosen.to(device, non_blocking=True), slots.to(device, non_blocking=True)
