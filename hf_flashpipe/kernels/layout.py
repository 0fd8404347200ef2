"""The memory layout of results, which both backends and the compiler's shape rules must agree on."""

import torch
from torch import Tensor


def empty_heads(like: Tensor) -> Tensor:
    """(batch, heads, tokens, dim), stored token by token, so that merging the heads afterwards copies nothing."""
    return torch.empty_permuted(like.shape, (0, 2, 1, 3), dtype=like.dtype, device=like.device)


def empty_per_query(query: Tensor) -> Tensor:
    """(batch, heads, queries), in at least float32."""
    return query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))
