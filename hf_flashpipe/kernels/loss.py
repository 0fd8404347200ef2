"""Cross-entropy over a large vocabulary without ever holding all the logits."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.backends.choice import choose_backend, triton_is_interpreted

# 512 MiB of float32 logits: 1,046 tokens at Llama-3's vocabulary.
LOGITS_PER_CHUNK = 2**27
_COPIES_IN_AUTOGRAD = 8  # of the logits, roughly, that a loss written in torch takes
MEASURES = ("entropy", "is the likeliest", "mean logit")
_SCORES_PER_BLOCK = 2**17  # which stay in a CPU's cache

# From float32 logits (tokens, vocabulary) and targets (tokens,) to each token's loss.
TokenLoss = Callable[[Tensor, Tensor], Tensor]


class TokenScores(NamedTuple):
    losses: Tensor  # (tokens,), without their weights
    gradient: Tensor | None  # of their weighted sum, by the hidden states
    measures: Tensor | None  # (tokens, `MEASURES`)


def chunked_loss(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    targets: Tensor,
    weights: Tensor,
    *,
    vocabulary: int,
    softcap: float | None = None,
    measure: bool = False,
    token_loss: TokenLoss | None = None,
    pieces: Sequence[int] | None = None,
    reweigh: Callable[[Tensor], Tensor] | None = None,
) -> TokenScores:
    """Of `head(hidden)`, by default cross-entropy. No chunk spans two of `pieces`, which are numbers of tokens.

    With gradients enabled, each chunk's backward runs at once and adds to the `.grad` of the head's parameters.
    So its logits are neither kept nor computed twice. `reweigh` gives further weights from the losses, and so needs
    tokens that `fit_one_chunk`.
    """
    training, most = torch.is_grad_enabled(), LOGITS_PER_CHUNK // (_COPIES_IN_AUTOGRAD if token_loss else 1)
    sizes = [size for piece in pieces or [len(targets)] for size in _even_parts(piece, -(-piece * vocabulary // most))]
    measures = hidden.new_empty(len(targets), len(MEASURES), dtype=torch.float32) if measure else None
    losses, gradients, start = [], [], 0
    for size in sizes:
        own, start = slice(start, start + size), start + size
        chunk, own_measures = hidden[own].detach().requires_grad_(training), None if measures is None else measures[own]
        if token_loss and size:
            losses.append(_with_autograd(token_loss, head(chunk), targets[own], weights[own], softcap, own_measures))
        else:
            logits = head(chunk)
            # Taken now: once a view has been overwritten, its backward would copy all of it.
            edge = get_gradient_edge(logits) if training else None
            found, logits_grad = cross_entropy_(
                logits.detach(), targets[own], weights[own], softcap, gradient=training, measures=own_measures
            )
            losses.append(found)
            if edge is not None:
                if reweigh:
                    logits_grad.mul_(reweigh(found)[:, None])
                torch.autograd.backward(edge, logits_grad)
            del logits, logits_grad, edge  # before the next chunk's are made
        gradients += [] if chunk.grad is None else [chunk.grad]
    return TokenScores(torch.cat(losses), torch.cat(gradients) if training else None, measures)


def cross_entropy_(
    logits: Tensor,
    targets: Tensor,
    weights: Tensor,
    softcap: float | None,
    *,
    gradient: bool,
    measures: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Each token's loss and, if asked for, the gradient of their weighted sum. It reuses the logits' memory."""
    if not len(logits) or choose_backend(backend, logits.device, logits.dtype) == "torch":
        scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return _with_torch(scores, targets, weights, softcap, gradient, measures), logits.copy_(scores)

    from hf_flashpipe.kernels.triton import loss as triton_loss

    # Triton's interpreter gets bfloat16 arithmetic silently wrong.
    scores = logits.float() if triton_is_interpreted() and logits.dtype == torch.bfloat16 else logits
    scores = scores.contiguous()
    return triton_loss.cross_entropy_(scores, targets, weights, softcap, gradient, measures), scores.to(logits.dtype)


def fit_one_chunk(tokens: int, vocabulary: int) -> bool:
    return tokens * vocabulary <= LOGITS_PER_CHUNK


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else (logits / softcap).tanh() * softcap


def _even_parts(total: int, parts: int) -> list[int]:
    parts = max(1, min(parts, total))
    return [total // parts + (index < total % parts) for index in range(parts)]


def _with_torch(
    scores: Tensor, targets: Tensor, weights: Tensor, softcap: float | None, gradient: bool, measures: Tensor | None
) -> Tensor:
    slope = weights[:, None]
    if softcap is not None:
        slope = scores.div_(softcap).tanh_().square().neg_().add_(1).mul_(slope)
        scores.mul_(softcap)
    if measures is not None:
        _measure(scores, targets, measures)
    losses = -torch.log_softmax(scores, 1, out=scores).gather(1, targets[:, None])
    if gradient:
        scores.exp_().scatter_add_(1, targets[:, None], torch.full_like(losses, -1)).mul_(slope)
    return losses[:, 0]


def _with_autograd(
    token_loss: TokenLoss,
    logits: Tensor,
    targets: Tensor,
    weights: Tensor,
    softcap: float | None,
    measures: Tensor | None,
) -> Tensor:
    scores = capped(logits.float(), softcap)
    if measures is not None:
        _measure(scores.detach(), targets, measures)
    if (losses := token_loss(scores, targets)).shape != targets.shape:
        raise FlashPipeError(
            f"token_loss gave the shape {tuple(losses.shape)} for {len(targets)} tokens. Return one loss for each."
        )
    if torch.is_grad_enabled():
        losses.backward(weights.to(losses.dtype))
    return losses.detach().float()


def _measure(scores: Tensor, targets: Tensor, measures: Tensor) -> None:
    rows = max(1, (_SCORES_PER_BLOCK if scores.is_cpu else LOGITS_PER_CHUNK // 8) // scores.shape[1])
    room = scores.new_empty(2, min(rows, len(scores)), scores.shape[1])
    for block, own_targets, own in zip(scores.split(rows), targets.split(rows), measures.split(rows), strict=True):
        most, likeliest = block.max(1, keepdim=True)
        shifted = torch.sub(block, most, out=room[0, : len(block)])
        terms = torch.exp(shifted, out=room[1, : len(block)])
        total = terms.sum(1)
        own[:, 0] = total.log() - terms.mul_(shifted).sum(1) / total
        own[:, 1], own[:, 2] = likeliest[:, 0] == own_targets, block.mean(1)
