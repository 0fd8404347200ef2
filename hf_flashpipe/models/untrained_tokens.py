"""Finds the tokens that a model never saw in training, such as the chat tokens of a base model."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

_ROWS_PER_BLOCK = 4096
_TINY_NORM = 0.01  # of the median
_SAME_DIRECTION = 0.999  # in SmolLM2, trained tokens stay below 0.98


@torch.no_grad()
def find_untrained(embedding: Tensor, candidates: Sequence[int]) -> list[int]:
    """Weight decay takes an unseen token's embedding to zero, as in Llama-3.

    If it is tied to the head, the loss instead pushes all unseen tokens the same way, as in SmolLM2.
    """
    rows = embedding[list(candidates)].float()
    norms, alike = [], torch.zeros(len(rows), device=rows.device)
    for block in embedding.split(_ROWS_PER_BLOCK):
        norms.append(block.float().norm(dim=1))
        alike += (normalize(rows) @ normalize(block.float()).T > _SAME_DIRECTION).sum(1)
    untrained = (rows.norm(dim=1) < _TINY_NORM * torch.cat(norms).median()) | (alike > 1)  # one is the token itself
    return [token for token, flag in zip(candidates, untrained.tolist(), strict=True) if flag]
