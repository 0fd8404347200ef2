"""Cross-entropy over a large vocabulary without ever holding all the logits."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_flashpipe.kernels.backends import choose_backend, triton_is_interpreted

# 512 MiB of float32 logits: 1,046 tokens at Llama-3's vocabulary.
LOGITS_PER_CHUNK = 2**27


def chunked_cross_entropy(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    targets: Tensor,
    *,
    vocabulary: int,
    weight: float,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`weight` times the summed loss of `head(hidden)`, and its gradient by `hidden` (tokens, width).

    With gradients enabled, each chunk's backward runs at once and adds to the `.grad` of the head's parameters.
    So its logits are neither kept nor computed twice.
    """
    training = torch.is_grad_enabled()
    total = hidden.new_zeros((), dtype=torch.promote_types(hidden.dtype, torch.float32))
    chunks = max(1, -(-len(targets) * vocabulary // LOGITS_PER_CHUNK))
    gradients = []
    for chunk, chunk_targets in zip(hidden.tensor_split(chunks), targets.tensor_split(chunks), strict=True):
        chunk = chunk.detach().requires_grad_(training)
        logits = head(chunk)
        losses, logits_grad = cross_entropy_(logits.detach(), chunk_targets, weight, softcap, gradient=training)
        total += losses.sum() * weight
        if training:
            logits.backward(logits_grad)
            assert chunk.grad is not None
            gradients.append(chunk.grad)
        del logits, logits_grad  # before the next chunk's are made
    return total, torch.cat(gradients) if training else None


def cross_entropy_(
    logits: Tensor, targets: Tensor, weight: float, softcap: float | None, *, gradient: bool, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Each token's loss and, if asked for, the gradient of `weight` times their sum. It reuses the logits' memory."""
    if not len(logits) or choose_backend(backend, logits.device, logits.dtype) == "torch":
        scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return _with_torch(scores, targets, weight, softcap, gradient), logits.copy_(scores)

    from hf_flashpipe.kernels.triton import loss as triton_loss

    # Triton's interpreter gets bfloat16 arithmetic silently wrong.
    scores = logits.float() if triton_is_interpreted() and logits.dtype == torch.bfloat16 else logits
    scores = scores.contiguous()
    return triton_loss.cross_entropy_(scores, targets, weight, softcap, gradient), scores.to(logits.dtype)


def _with_torch(scores: Tensor, targets: Tensor, weight: float, softcap: float | None, gradient: bool) -> Tensor:
    slope: Tensor | float = weight
    if softcap is not None:
        slope = scores.div_(softcap).tanh_().square().neg_().add_(1).mul_(weight)
        scores.mul_(softcap)
    losses = -torch.log_softmax(scores, 1, out=scores).gather(1, targets[:, None])
    if gradient:
        scores.exp_().scatter_add_(1, targets[:, None], torch.full_like(losses, -1)).mul_(slope)
    return losses[:, 0]
