"""What all backends agree on: what they are given beside the mask, and how their results lie in memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

LOG2_E = math.log2(math.e)  # every kernel but the torch path's keeps its log-sum-exp in base 2
Saved = Sequence[Tensor]  # for a backward: the output's gradient, query, key, value, the output and its log-sum-exp
Sums = Sequence[Tensor]  # of the key's and the value's gradient, in at least float32, which a backward adds to


class Scoring(NamedTuple):
    """How a query-key product becomes a weight."""

    scale: float  # positive
    softcap: float | None = None
    dropout_p: float = 0.0
    seed: Tensor | None = None  # one int64, with dropout: the backward draws the same numbers from it


def empty_heads(like: Tensor) -> Tensor:
    """(batch, heads, tokens, dim), stored token by token, so that merging the heads afterwards copies nothing."""
    return torch.empty_permuted(like.shape, (0, 2, 1, 3), dtype=like.dtype, device=like.device)


def token_by_token(heads: Tensor) -> Tensor:
    """In the layout of `empty_heads`, with a copy only if it has another."""
    is_ready = heads.transpose(1, 2).is_contiguous() and heads.storage_offset() == 0
    return heads if is_ready else empty_heads(heads).copy_(heads)


def empty_per_query(query: Tensor) -> Tensor:
    """(batch, heads, queries), in at least float32."""
    return query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))
