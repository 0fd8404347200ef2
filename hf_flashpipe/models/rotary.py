"""Under `dynamic` and `longrope` scaling, the frequencies depend on a batch's last position, padding included.

So the model's own rotary embedding is run once for the whole batch, and each micro-batch looks its positions up.
"""

from typing import Any

import torch
from torch import Tensor, nn


class RotaryTable(nn.Module):
    def __init__(self, rotary: Any, like: Tensor, positions: int) -> None:
        super().__init__()
        everywhere = torch.arange(positions, device=like.device)[None]
        kinds = list(rotary.rope_type) if isinstance(rotary.rope_type, dict) else [None]
        self._tables = {kind: rotary(like, everywhere, *filter(None, [kind])) for kind in kinds}

    def forward(self, _: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Tensor | tuple[Tensor, ...]:
        tables = self._tables[layer_type]
        return tables[0, position_ids] if isinstance(tables, Tensor) else tuple(t[0, position_ids] for t in tables)


def rotaries_that_follow_the_batch(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if follows_the_batch(getattr(module, "rope_type", ""))]


def follows_the_batch(rope_type: object) -> bool:
    """It may be given by layer type."""
    return "dynamic" in str(rope_type) or "longrope" in str(rope_type)
