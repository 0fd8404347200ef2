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
    weights: tl.tensor,
    losses: tl.tensor,
    measures: "tl.tensor | None",
    vocabulary: int,
    softcap: "float | None",
    GRADIENT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program per token: a walk for the log-sum-exp, and another to write the gradient."""
    token = tl.program_id(0).to(tl.int64)
    row, target = logits + token * vocabulary, tl.load(targets + token)
    weight = tl.load(weights + token)
    target_score, _ = _load_scores(row, target, vocabulary, softcap)

    row_max, row_sum = float("-inf"), 0.0
    score_sum, weighted_sum, likelier = 0.0, 0.0, 0  # the second by exp(score - row_max)
    for start in range(0, vocabulary, TILE):
        columns = start + tl.arange(0, TILE)
        scores, _slope = _load_scores(row, columns, vocabulary, softcap)
        new_max = tl.maximum(row_max, tl.max(scores))
        rescale, terms = tl.exp(row_max - new_max), tl.exp(scores - new_max)
        row_sum = row_sum * rescale + tl.sum(terms)
        if measures is not None:
            finite = tl.where(columns < vocabulary, scores, 0.0)
            score_sum += tl.sum(finite)
            weighted_sum = weighted_sum * rescale + tl.sum(terms * finite)
            beats = tl.where(columns < target, scores >= target_score, (scores > target_score) & (columns != target))
            likelier += tl.sum(beats.to(tl.int32))
        row_max = new_max
    tl.store(losses + token, tl.log(row_sum) + (row_max - target_score))
    if measures is not None:
        tl.store(measures + 3 * token, tl.log(row_sum) + (row_max - weighted_sum / row_sum))
        tl.store(measures + 3 * token + 1, tl.where(likelier == 0, 1.0, 0.0))
        tl.store(measures + 3 * token + 2, score_sum / vocabulary)

    if GRADIENT:
        tl.debug_barrier()  # no thread may overwrite the target's logit before all have read it
        for start in range(0, vocabulary, TILE):
            columns = start + tl.arange(0, TILE)
            scores, slope = _load_scores(row, columns, vocabulary, softcap)
            gradient = (tl.exp(scores - row_max) / row_sum - tl.where(columns == target, 1.0, 0.0)) * (slope * weight)
            tl.store(row + columns, gradient.to(logits.dtype.element_ty), mask=columns < vocabulary)


def cross_entropy_(
    logits: Tensor, targets: Tensor, weights: Tensor, softcap: float | None, gradient: bool, measures: Tensor | None
) -> Tensor:
    """Each token's loss. `logits` and `measures` must be contiguous."""
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    with torch.cuda.device_of(logits):
        cross_entropy_kernel[(len(logits),)](
            logits,
            targets.contiguous(),
            weights.contiguous(),
            losses,
            measures,
            logits.shape[1],
            softcap,
            gradient,
            _TILE,
            num_warps=_WARPS,
        )
    return losses
