"""The real tensors behind handles. Each is held by some ranks, and known to all under one key."""

import contextlib
import functools
import itertools
import queue
import threading
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass

from torch import Tensor

from hf_flashpipe.distributed.handles.requests import ask, this_rank
from hf_flashpipe.distributed.ranks import count_ranks
from hf_flashpipe.errors import FlashPipeError

_keys = itertools.count()
_held: dict[int, Tensor] = {}
_copies = weakref.WeakValueDictionary[int, Tensor]()
_releases = Counter[int]()  # by key: the ranks that have no handle to it left
_dropped: "queue.SimpleQueue[tuple[int, tuple[int, ...], int] | threading.Event]" = queue.SimpleQueue()
_counting = threading.Lock()


class Shared:
    """All ranks must make theirs in the same order. The holders free the tensor once every rank has dropped this."""

    def __init__(self, holders: tuple[int, ...]) -> None:
        self.key = next(_keys)
        self.holders = holders
        self._copy: Tensor | None = None
        _start_releasing()
        weakref.finalize(self, _dropped.put, (self.key, holders, count_ranks())).atexit = False

    @property
    def address(self) -> tuple[int, bool]:
        return self.key, False

    @property
    def is_here(self) -> bool:
        return this_rank() in self.holders

    @property
    def readers(self) -> tuple[int, ...]:
        """The ranks from which this one can get the values."""
        return self.holders if self._copy is None else (this_rank(),)

    def keep_copy(self, copy: Tensor | None) -> None:
        """On a rank that is no holder. It must be dropped, with None, whenever the values change."""
        self._copy = copy
        if copy is None:
            _copies.pop(self.key, None)
        else:
            _copies[self.key] = copy

    @property
    def tensor(self) -> Tensor:
        return _held[self.key]

    @tensor.setter
    def tensor(self, tensor: Tensor) -> None:
        _held[self.key] = tensor


@dataclass(eq=False)
class SharedGradient:
    """The `.grad` of a shared parameter."""

    parameter: Shared
    holders: tuple[int, ...]
    refusal: str | None = None  # why it can't be read just now

    @property
    def readers(self) -> tuple[int, ...]:
        return self.holders

    @property
    def address(self) -> tuple[int, bool]:
        if self.refusal:
            raise FlashPipeError(self.refusal)
        return self.parameter.key, True


def held_at(address: tuple[int, bool]) -> Tensor:
    key, is_gradient = address
    tensor = _held[key].grad if is_gradient else _held[key] if key in _held else _copies[key]
    assert tensor is not None
    return tensor.detach()


def wait_for_releases() -> None:
    """Return once the holders know of all that this rank has dropped."""
    _start_releasing()
    _dropped.put(done := threading.Event())
    done.wait()


@functools.cache
def _start_releasing() -> None:
    """A finalizer may run in the middle of any request, so it only queues the key. This thread tells the holders."""

    def tell_holders() -> None:
        while True:
            items = [_dropped.get(), *(_dropped.get() for _ in range(_dropped.qsize()))]
            by_holder = defaultdict(list)
            for key, holders, ranks in (item for item in items if isinstance(item, tuple)):
                for holder in holders:
                    by_holder[holder].append((key, ranks))
            for holder, keys in by_holder.items():
                with contextlib.suppress(FlashPipeError):  # it has ended
                    ask(holder, _release, keys)
            for done in (item for item in items if isinstance(item, threading.Event)):
                done.set()

    threading.Thread(target=tell_holders, daemon=True).start()


def _release(keys: list[tuple[int, int]]) -> None:
    with _counting:
        for key, ranks in keys:
            _releases[key] += 1
            if _releases[key] == ranks:
                _held.pop(key, None)
                del _releases[key]
