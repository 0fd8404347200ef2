"""Textbook attention under a spelled-out mask: the oracle that the tests and `flashpipe doctor` check against."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Deviation(NamedTuple):
    """The largest difference from float64 attention in one result, and the most that counts as exact."""

    name: str
    error: float
    allowed: float


def visibility(
    queries: int, keys: int, *, causal: bool = False, window: int | None = None, document_ids: Tensor | None = None
) -> Tensor:
    """(batch or 1, queries, keys), on the CPU."""
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    visible = torch.ones(1, queries, keys, dtype=torch.bool)
    if causal:
        visible = visible & (distance >= 0)
    if window is not None:
        visible = visible & (distance < window)
    if document_ids is not None:
        own = document_ids.cpu()[:, keys - queries :, None]
        visible = visible & (own == document_ids.cpu()[:, None, :]) & (own >= 0)
    return visible


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    kept: Tensor | float = 1.0,
    sinks: Tensor | None = None,
    **mask: Any,
) -> Tensor:
    """Takes `flash_attention`'s arguments, with the factors `kept` in place of dropout."""
    visible = visibility(query.shape[2], key.shape[2], **mask)[:, None].to(query.device)
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = query @ key.mT * (query.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : key.shape[2]] * visible
    return (weights * kept).to(value.dtype) @ value


def output_and_gradients(attention: Callable[..., Tensor], inputs: Sequence[Tensor], **options: Any) -> list[Tensor]:
    """`inputs` are the query, key, value and the output's gradient."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
    output = attention(*leaves, **options)
    return [output.detach(), *torch.autograd.grad(output, leaves, inputs[3])]


def deviations(results: Sequence[Tensor], inputs: Sequence[Tensor], **options: Any) -> list[Deviation]:
    """Float32 is held to 1e-5. Half precision may err twice as much as plain PyTorch, or thrice in gradients."""
    plain = output_and_gradients(plain_attention, inputs, **options)
    exact = output_and_gradients(plain_attention, [tensor.double() for tensor in inputs], **options)
    found = []
    for name, ours, theirs, truth in zip(("output", "query", "key", "value"), results, plain, exact, strict=True):
        allowed = 1e-5 * max(1.0, float(truth.abs().max()))
        if theirs.dtype != torch.float32 and truth.any():  # a lone key's zero gradient has no rounding to compare
            allowed = (2 if name == "output" else 3) * float((theirs - truth).abs().max())
        found.append(Deviation(name, float((ours - truth).abs().max()), allowed))
    return found
