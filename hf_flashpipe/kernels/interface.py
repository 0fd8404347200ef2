"""What all backends agree on: what they are given beside the mask, and how their results lie in memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Saved = Sequence[Tensor]  # for a backward: the output's gradient, query, key, value, the output and its log-sum-exp


class Scoring(NamedTuple):
    """How a query-key product becomes a weight."""

    scale: float  # positive
    softcap: float | None = None
    dropout_p: float = 0.0
    seed: Tensor | None = None  # one int64, with dropout: the backward draws the same numbers from it


def empty_heads(like: Tensor) -> Tensor:
    """(batch, heads, tokens, dim), stored token by token, so that merging the heads afterwards copies nothing."""
    return torch.empty_permuted(like.shape, (0, 2, 1, 3), dtype=like.dtype, device=like.device)


def empty_per_query(query: Tensor) -> Tensor:
    """(batch, heads, queries), in at least float32."""
    return query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))
