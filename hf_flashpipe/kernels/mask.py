"""The one mask description: a range of keys per query, its transpose, and counts of hidden tokens.

Two packed causal documents, the second with a padding token (p) inside:

    key      0 1 2 3 p 5     keys_of_query
    query 0  x . . . . .     [0, 1)
          1  x x . . . .     [0, 2)
          2  . . x . . .     [2, 3)
          3  . . x x . .     [2, 4)
          p  . . . . . .     empty
          5  . . x x . x     [2, 6), less the hidden key

Its size is linear in the length, and building it never waits for the device.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Mask(NamedTuple):
    """Contiguous int32 tensors. A range starts and ends on tokens that are not hidden, or has `end <= start`."""

    keys_of_query: Tensor  # (batch, 2, queries): start, end
    queries_of_key: Tensor  # (batch, 2, keys): start, end
    hidden_keys_before: Tensor | None  # (batch, keys + 1): a running count, so any span is checked in O(1)
    hidden_queries_before: Tensor | None  # (batch, queries + 1)
    # Either tells the host that all of it is causal documents, with nothing hidden. Other kernels than ours need that.
    boundaries: Tensor | None = None  # on the host, (documents + 1,): where each starts in the flattened rows
    whole_rows: bool = False  # each row is one

    def document_lengths(self) -> list[int] | None:
        """Where the host knows them."""
        if self.whole_rows:
            return [self.keys_of_query.shape[2]] * len(self.keys_of_query)
        return None if self.boundaries is None else self.boundaries.diff().tolist()

    def to(self, device: torch.device) -> "Mask":
        """A model may be spread over devices, with one mask for all its layers."""
        if self.keys_of_query.device == device:
            return self
        moved: list[Any] = [None if part is None else part.to(device) for part in self[:4]]
        return Mask._make([*moved, self.boundaries, self.whole_rows])


def boundaries_of(lengths: Sequence[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu")


def read_boundaries(mask: Mask) -> Tensor | None:
    """From the device, for which the host waits. None unless the mask is causal documents with nothing hidden."""
    start, end = mask.keys_of_query.cpu().unbind(1)
    positions = torch.arange(start.shape[1], device="cpu")
    begins = start == positions
    if not ((end == positions + 1) & (start == (positions * begins).cummax(1).values)).all():
        return None
    return torch.nn.functional.pad(begins.flatten().nonzero()[:, 0], (0, 1), value=begins.numel()).int()


def build_mask(
    query_positions: Tensor,
    keys: int,
    *,
    causal: bool,
    window: int | None = None,
    documents: Tensor | None = None,
    real_keys: Tensor | None = None,
    real_queries: Tensor | None = None,
    later_keys: Tensor | None = None,
) -> Mask:
    """Describe who sees whom.

    Args:
        query_positions: (batch, queries), ascending: the index of the key at which each query stands.
        keys: the number of keys.
        causal: whether a query is kept from the keys after its own.
        window: a query sees keys that are fewer than this many places away.
        documents: (batch, keys), never descending, padding included.
        real_keys: (batch, keys), false for keys that no query sees.
        real_queries: (batch, queries), false for queries that see no key.
        later_keys: (batch, queries): how many keys after its own a causal query sees, in any window, up to its
            block's end.
    """
    start = torch.zeros_like(query_positions)
    end = query_positions + 1 if causal else torch.full_like(query_positions, keys)
    if window is not None:
        start = query_positions - window + 1
        end = torch.minimum(end, query_positions + window)
    if later_keys is not None:
        end = end + later_keys
    if documents is not None:
        documents = documents.contiguous()
        own_document = documents.gather(1, query_positions.clamp(0, keys - 1))
        start = torch.maximum(start, torch.searchsorted(documents, own_document))
        end = torch.minimum(end, torch.searchsorted(documents, own_document, right=True))
    start, end = start.clamp(0, keys).contiguous(), end.clamp(0, keys).contiguous()

    # Both bounds ascend with the query, so a search transposes them.
    key_positions = torch.arange(keys, device=start.device).repeat(start.shape[0], 1)
    first_query = torch.searchsorted(end, key_positions, right=True)
    end_query = torch.searchsorted(start, key_positions, right=True)

    keys_of_query, hidden_keys_before = _hide(start, end, real_owners=real_queries, real_members=real_keys)
    queries_of_key, hidden_queries_before = _hide(
        first_query, end_query, real_owners=real_keys, real_members=real_queries
    )
    return Mask(keys_of_query, queries_of_key, hidden_keys_before, hidden_queries_before)


def _hide(
    start: Tensor, end: Tensor, *, real_owners: Tensor | None, real_members: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Empty the ranges of hidden owners, and shrink the others to their first and last real member."""
    hidden_before = None
    if real_members is not None:
        real_before = torch.nn.functional.pad(real_members.cumsum(1), (1, 0)).contiguous()
        start = torch.searchsorted(real_before, real_before.gather(1, start), right=True) - 1
        end = torch.searchsorted(real_before, real_before.gather(1, end))
        hidden_before = (torch.arange(real_before.shape[1], device=start.device) - real_before).int()
    if real_owners is not None:
        end = end * real_owners
    return torch.stack([start, end], dim=1).int(), hidden_before
