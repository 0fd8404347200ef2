"""Cross-entropy over a large vocabulary without ever holding all the logits."""

from collections.abc import Callable

import torch
from torch import Tensor

# 512 MiB of float32 logits: 1,046 tokens at Llama-3's vocabulary.
LOGITS_PER_CHUNK = 2**27


def chunked_cross_entropy(
    head: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor, *, vocabulary: int, weight: float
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
        loss = weight * torch.nn.functional.cross_entropy(head(chunk).to(total.dtype), chunk_targets, reduction="sum")
        if training:
            loss.backward()
            assert chunk.grad is not None
            gradients.append(chunk.grad)
        total += loss.detach()
    return total, torch.cat(gradients) if training else None
