"""Cuts a mask into rectangles of queries and keys that torch's fused attention can take one at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from hf_flashpipe.kernels.mask import Mask

# Queries per block where scores or a mask are spelled out. It keeps memory linear in the length.
STRIP = 256
# The fused kernel skips hidden keys only in whole runs of 512, so a shorter causal document is quicker in thin strips.
_FUSED_KEYS, _THIN_STRIP = 512, 64


@dataclass(frozen=True)
class Block:
    """Each query is in at most one block, with all the keys that it sees in a span. Hidden tokens are in none."""

    rows: slice
    queries: slice | Tensor
    keys: slice | Tensor
    causal: bool = False  # a square with its lower triangle visible
    visible: Tensor | None = None  # (queries, keys), when neither all of it nor the triangle is

    def of_queries(self, tensor: Tensor) -> Tensor:
        return tensor[self.rows, :, self.queries]

    def of_keys(self, tensor: Tensor) -> Tensor:
        return tensor[self.rows, :, self.keys]


def cut_blocks(mask: Mask, *, strips_only: bool, spans: Sequence[range] = ()) -> Iterator[Block]:
    """A block per document where its shape allows, else strips of at most `STRIP` queries.

    `spans` divide the keys, which are otherwise one.
    """
    ranges = mask.keys_of_query.cpu().numpy()
    batch, _, keys = mask.queries_of_key.shape
    if mask.hidden_keys_before is None:
        real_keys = np.ones((batch, keys), dtype=bool)
    else:
        real_keys = np.diff(mask.hidden_keys_before.cpu().numpy()) == 0

    alike = (ranges == ranges[0]).all() and (real_keys == real_keys[0]).all()
    for rows in [slice(0, batch)] if alike else [slice(row, row + 1) for row in range(batch)]:
        for span in spans or [range(keys)]:
            own_keys = span.start + np.flatnonzero(real_keys[rows.start, span.start : span.stop])
            yield from _cut_row(rows, ranges[rows.start], own_keys, strips_only, mask.keys_of_query.device)


def _cut_row(
    rows: slice, ranges: np.ndarray, keys: np.ndarray, strips_only: bool, device: torch.device
) -> Iterator[Block]:
    ranges = np.searchsorted(keys, ranges)  # counted in real keys, so that no range has holes
    queries = np.flatnonzero(ranges[0] < ranges[1])
    if not len(queries):
        return
    start, end = ranges[:, queries]

    def block(low: int, high: int, *, causal: bool = False, masked: bool = False) -> Block:
        visible = None
        if masked:
            seen = np.arange(start[low], end[high - 1])
            visible = torch.from_numpy((seen >= start[low:high, None]) & (seen < end[low:high, None])).to(device)
        span = keys[start[low] : end[high - 1]]
        return Block(rows, _index(queries[low:high], device), _index(span, device), causal, visible)

    boundaries = [0, *(np.flatnonzero(start[1:] >= end[:-1]) + 1), len(queries)]
    for low, high in pairwise(boundaries):
        height = STRIP
        if not strips_only:
            on_triangle = (start[low:high] == start[low]) & (end[low:high] - start[low] == np.arange(high - low) + 1)
            side = high - low if on_triangle.all() else int(on_triangle.argmin())
            if side == high - low and 2 * _THIN_STRIP <= side <= _FUSED_KEYS:
                side = height = _THIN_STRIP
            if side:
                yield block(low, low + side, causal=True)
                low += side
            if low < high and start[low] == start[high - 1] and end[low] == end[high - 1]:
                yield block(low, high)
                continue
        for strip in range(low, high, height):
            yield block(strip, min(strip + height, high), masked=True)


def _index(positions: np.ndarray, device: torch.device) -> slice | Tensor:
    """A slice, which copies nothing, unless the positions have gaps."""
    first, last = int(positions[0]), int(positions[-1])
    return slice(first, last + 1) if last - first + 1 == len(positions) else torch.from_numpy(positions).to(device)
