"""Finds the documents in packed rows, however the packing is signalled."""

import torch
from torch import Tensor


def find_documents(real: Tensor, position_ids: Tensor | None, cu_seq_lens: Tensor | None) -> Tensor | None:
    """A number per token that never descends along a row, or None if nothing can signal packing.

    Args:
        real: (batch, tokens), false for padding.
        position_ids: a document starts at each real token whose position is not past the previous real token's.
        cu_seq_lens: the documents' boundaries in the flattened rows. They take precedence.
    """
    batch, tokens = real.shape
    if cu_seq_lens is not None:
        flat = torch.arange(batch * tokens, device=real.device).view(batch, tokens)
        return torch.searchsorted(cu_seq_lens.to(flat).flatten(), flat, right=True)
    if position_ids is None or position_ids.ndim != 2 or position_ids.shape[1] != tokens:
        return None

    positions = position_ids.to(real.device).expand(batch, tokens)
    previous = torch.where(real, torch.arange(tokens, device=real.device), -1).cummax(1).values[:, :-1]
    restarts = real[:, 1:] & (previous >= 0) & (positions[:, 1:] <= positions.gather(1, previous.clamp(min=0)))
    return torch.nn.functional.pad(restarts.cumsum(1), (1, 0))
