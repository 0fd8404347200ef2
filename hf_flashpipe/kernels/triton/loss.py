"""Softmax, cross-entropy and its gradient in one kernel, which overwrites the logits with the gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE, _WARPS = 4096, 8


@triton.jit
def _load_scores(row: tl.tensor, columns: tl.tensor, vocabulary: int, softcap: "float | None") -> tl.tuple:
    """Capped logits in float32, and the slope of the cap at each."""
    scores, slope = tl.load(row + columns, mask=columns < vocabulary, other=0.0).to(tl.float32), 1.0
    if softcap is not None:
        tanh = 1.0 - 2.0 / (tl.exp(scores * (2.0 / softcap)) + 1.0)
        scores, slope = tanh * softcap, 1.0 - tanh * tanh
    return tl.where(columns < vocabulary, scores, float("-inf")), slope


@triton.jit
def cross_entropy_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    vocabulary: int,
    weight: float,
    softcap: "float | None",
    GRADIENT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program per token: a walk for the log-sum-exp, and another to write the gradient."""
    token = tl.program_id(0).to(tl.int64)
    row, target = logits + token * vocabulary, tl.load(targets + token)
    target_score, _ = _load_scores(row, target, vocabulary, softcap)

    row_max, row_sum = float("-inf"), 0.0
    for start in range(0, vocabulary, TILE):
        scores, _slope = _load_scores(row, start + tl.arange(0, TILE), vocabulary, softcap)
        new_max = tl.maximum(row_max, tl.max(scores))
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(scores - new_max))
        row_max = new_max
    tl.store(losses + token, tl.log(row_sum) + (row_max - target_score))

    if GRADIENT:
        tl.debug_barrier()  # no thread may overwrite the target's logit before all have read it
        for start in range(0, vocabulary, TILE):
            columns = start + tl.arange(0, TILE)
            scores, slope = _load_scores(row, columns, vocabulary, softcap)
            gradient = (tl.exp(scores - row_max) / row_sum - tl.where(columns == target, 1.0, 0.0)) * (slope * weight)
            tl.store(row + columns, gradient.to(logits.dtype.element_ty), mask=columns < vocabulary)


def cross_entropy_(logits: Tensor, targets: Tensor, weight: float, softcap: float | None, gradient: bool) -> Tensor:
    """Each token's loss. `logits` must be contiguous."""
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    with torch.cuda.device_of(logits):
        cross_entropy_kernel[(len(logits),)](
            logits, targets.contiguous(), losses, logits.shape[1], weight, softcap, gradient, _TILE, num_warps=_WARPS
        )
    return losses
