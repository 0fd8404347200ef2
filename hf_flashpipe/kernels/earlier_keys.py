"""The keys and values that one layer keeps from a document's earlier slices, and the sums of their gradients.

Forwards come first slice first, and backwards last slice first. So when a slice's backward has added its own share,
the gradient of its keys is complete. A forward may run again before its backward, and then stores the same values.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Pair = Sequence[Tensor]  # of keys and of values: (batch, heads, tokens, dim)


class Reach(NamedTuple):
    """A slice's queries stand from `start` to `stop`, and see no key before `first_key`."""

    first_key: int
    start: int
    stop: int


class EarlierKeys(Protocol):
    def store(self, reach: Reach, own: Pair) -> Pair:
        """Returns what the slice must keep itself, and give to `read`."""

    def read(self, reach: Reach, kept: Pair) -> Pair:
        """From the slice's first key to its end."""

    def sums(self, reach: Reach, like: Pair) -> Pair:
        """For the slice's backward to add to. They hold what later slices have added."""


class AllKeys:
    """One buffer for all the tokens, which the kernels read and add to in place."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._buffers: Pair = ()
        self._sums: Pair = ()

    def store(self, reach: Reach, own: Pair) -> Pair:
        self._buffers = self._buffers or [_empty(tensor, self._tokens, tensor.dtype) for tensor in own]
        for buffer, tensor in zip(self._buffers, own, strict=True):
            buffer[:, :, reach.start : reach.stop] = tensor
        return ()

    def read(self, reach: Reach, kept: Pair) -> Pair:
        return [buffer[:, :, reach.first_key : reach.stop] for buffer in self._buffers]

    def sums(self, reach: Reach, like: Pair) -> Pair:
        self._sums = self._sums or _zero_sums(like, self._tokens)
        return [total[:, :, reach.first_key : reach.stop] for total in self._sums]


class KeysInWindow:
    """Of each slice, the last keys, which later ones can see. Without a backward, only while they still can."""

    def __init__(self, window: int, has_backward: bool) -> None:
        self._window = window
        self._has_backward = has_backward
        self._tails: dict[int, Pair] = {}  # by where their slice stops
        self._sums: Pair = ()  # of the keys before the slice whose backward came last

    def store(self, reach: Reach, own: Pair) -> Pair:
        if not self._has_backward:
            self._tails = {stop: tail for stop, tail in self._tails.items() if stop > reach.first_key}
        self._tails[reach.stop] = [_last(tensor, self._window - 1).clone() for tensor in own]
        return own

    def read(self, reach: Reach, kept: Pair) -> Pair:
        seen = [
            [_last(tensor, stop - reach.first_key) for tensor in tail]
            for stop, tail in self._tails.items()
            if reach.first_key < stop <= reach.start
        ]
        return [torch.cat(parts, 2) for parts in zip(*seen, kept, strict=True)]

    def sums(self, reach: Reach, like: Pair) -> Pair:
        del self._tails[reach.stop]
        sums = _zero_sums(like, reach.stop - reach.first_key)
        for total, begun in zip(sums, self._sums, strict=False):
            _last(total, begun.shape[2]).copy_(begun)
        self._sums = [total[:, :, : reach.start - reach.first_key] for total in sums]
        return sums


def _last(heads: Tensor, tokens: int) -> Tensor:
    return heads[:, :, max(0, heads.shape[2] - tokens) :]


def _empty(like: Tensor, tokens: int, dtype: torch.dtype) -> Tensor:
    batch, heads, _, dim = like.shape
    return like.new_empty(batch, tokens, heads, dim, dtype=dtype).transpose(1, 2)


def _zero_sums(like: Pair, tokens: int) -> Pair:
    return [_empty(tensor, tokens, torch.promote_types(tensor.dtype, torch.float32)).zero_() for tensor in like]
