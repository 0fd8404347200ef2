"""The losses that the trainers offer besides cross-entropy, each as a function of a chunk's logits and targets."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from transformers.modeling_outputs import CausalLMOutput

from hf_flashpipe.kernels.loss import TokenLoss
from hf_flashpipe.models.batches import NO_LABEL

_PROBE_ROWS, _PROBE_TOKENS = 3, 6


def smoothed(epsilon: float) -> TokenLoss:
    return lambda logits, targets: cross_entropy(logits, targets, reduction="none", label_smoothing=epsilon)


def dynamic_fine_tuning(logits: Tensor, targets: Tensor) -> Tensor:
    """Each token counts by its own probability (Wu et al., 2025)."""
    losses = cross_entropy(logits, targets, reduction="none")
    return losses * losses.detach().neg().exp()


def from_loss_func(function: Callable[..., Tensor], vocabulary: int) -> TokenLoss | None:
    """From a Trainer's `compute_loss_func`, if that is a sum over labelled tokens, over `num_items_in_batch`."""

    def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
        outputs = CausalLMOutput(logits=pad(logits, (0, 0, 0, 1))[None])
        count = targets.new_full((), len(targets))
        mean = function(outputs, pad(targets, (1, 0), value=NO_LABEL)[None], num_items_in_batch=count)
        return mean.expand(len(targets))

    try:
        return token_loss if _is_a_sum(function, token_loss, vocabulary) else None
    except Exception:  # it may need more than logits. A real mistake shows again at the first step
        return None


@torch.no_grad()
def _is_a_sum(function: Callable[..., Tensor], token_loss: TokenLoss, vocabulary: int) -> bool:
    """On random logits, it must give for a padded batch what it gives for each labelled token alone."""
    generator, device = torch.Generator().manual_seed(0), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    logits: Any = torch.randn(_PROBE_ROWS, _PROBE_TOKENS, vocabulary, generator=generator).to(device)
    labels = torch.randint(vocabulary, logits.shape[:2], generator=generator).to(device)
    labels[torch.ones_like(labels, dtype=torch.bool).tril()] = NO_LABEL
    labelled, count = labels[:, 1:] != NO_LABEL, torch.tensor(100, device=device)
    whole = function(CausalLMOutput(logits=logits), labels, num_items_in_batch=count)
    tokens = zip(logits[:, :-1][labelled].split(1), labels[:, 1:][labelled].split(1), strict=True)
    by_token = torch.cat([token_loss(*token) for token in tokens]).sum() / count
    return torch.allclose(whole.float(), by_token.float(), rtol=1e-4)
