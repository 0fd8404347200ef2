"""Causal documents of any lengths through torch's own FlashAttention-2."""

from typing import Any

import torch
from torch import Tensor

from hf_flashpipe import torch_private
from hf_flashpipe.kernels.backends.interface import LOG2_E, Saved, Scoring, token_by_token
from hf_flashpipe.kernels.mask import Mask


def forward(query: Tensor, key: Tensor, value: Tensor, mask: Mask, scoring: Scoring) -> tuple[Tensor, Tensor]:
    (batch, heads, tokens, _), rows, documents = query.shape, *_layout(mask)
    inputs = (_as_rows(tensor, rows) for tensor in (query, key, value))
    output, log_sum_exp, *_ = torch_private.flash_attention(*inputs, *documents, 0.0, True, False, scale=scoring.scale)
    by_head = log_sum_exp.movedim(-2, 0).reshape(heads, batch, tokens)
    return _as_heads(output, batch), by_head.transpose(0, 1).contiguous() * LOG2_E


def backward(saved: Saved, mask: Mask, scoring: Scoring) -> tuple[Tensor, ...]:
    (*heads, log_sum_exp), (rows, documents) = saved, _layout(mask)
    by_head = (log_sum_exp / LOG2_E).transpose(0, 1)
    unused_seed = log_sum_exp.new_empty(2, dtype=torch.uint64)
    grads = torch_private.flash_attention_backward(
        *(_as_rows(tensor, rows) for tensor in heads),
        by_head.reshape(len(by_head), *rows).movedim(0, -2).contiguous(),
        *documents,
        0.0,
        True,
        unused_seed,
        unused_seed,
        scale=scoring.scale,
    )
    return tuple(_as_heads(grad, len(log_sum_exp)) for grad in grads)


def _layout(mask: Mask) -> tuple[tuple[int, ...], tuple[Any, ...]]:
    """The sizes that precede the heads, and the arguments that describe the documents."""
    lengths = mask.document_lengths()
    assert lengths is not None
    longest = max(lengths)
    if min(lengths) == longest:
        return (len(lengths), longest), (None, None, longest, longest)
    assert mask.boundaries is not None
    boundaries = mask.boundaries.to(mask.keys_of_query.device, non_blocking=True)
    return (sum(lengths),), (boundaries, boundaries, longest, longest)


def _as_rows(heads: Tensor, rows: tuple[int, ...]) -> Tensor:
    return token_by_token(heads).transpose(1, 2).view(*rows, heads.shape[1], heads.shape[3])


def _as_heads(rows: Tensor, batch: int) -> Tensor:
    return token_by_token(rows.reshape(batch, -1, *rows.shape[-2:]).transpose(1, 2))
