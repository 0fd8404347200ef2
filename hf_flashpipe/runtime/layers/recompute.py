"""Running a forward again, in whole or in part, in a way that traces and stateful layers can see.

Selective recomputation is a checkpoint whose second pass is handed the costly results of the first. torch's own form
of it sends every operator through Python, and misses that a Triton kernel has overwritten a result that it kept.
"""

import contextlib
import contextvars
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hf_flashpipe import trace
from hf_flashpipe.torch_private import count_writes, innermost_saved_tensors_hooks

Output = TypeVar("Output")
Results = tuple[Tensor, ...]

_recomputing = contextvars.ContextVar("recomputing", default=False)
_keeper = contextvars.ContextVar["Callable[[Callable[[], Results], bool], Results] | None"]("keeper", default=None)


def is_recomputing() -> bool:
    return _recomputing.get()


@contextlib.contextmanager
def recomputing() -> Iterator[None]:
    with _setting(_recomputing, True), trace.span("recompute", "recompute"):
        yield


def recomputed(forward: Callable[..., Output], *args: Any, **kwargs: Any) -> Output:
    """Keep only the arguments, and run `forward` again in the backward."""
    contexts = contextlib.nullcontext(), recomputing()
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)


def selectively_recomputed(forward: Callable[..., Output], *args: Any, **kwargs: Any) -> Output:
    """Also keep what goes through `keep_product` and `keep_attention`, so that only the rest runs again."""
    tape = _Tape()
    contexts = tape.recording(), tape.replaying()
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)


def is_selective() -> bool:
    return _keeper.get() is not None


def keep_product(multiply: Callable[[], Tensor]) -> Tensor:
    """Its result, which a selective checkpoint computes once. Autograd must not be recording it."""
    keep = _keeper.get()
    return multiply() if keep is None else keep(lambda: (multiply(),), False)[0]


def keep_attention(attend: Callable[[], Results]) -> Results:
    """As `keep_product`."""
    keep = _keeper.get()
    return attend() if keep is None else keep(attend, True)


class _Tape:
    """The kept results of one checkpoint, in the order of the calls."""

    def __init__(self) -> None:
        self._entries: deque[tuple[Results, list[int]]] = deque()
        self._needed = 0
        self._has_attended = False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """The second pass stops at the last tensor that the first saved, so later results are let go."""
        pack, unpack = innermost_saved_tensors_hooks()

        def pack_and_count(tensor: Tensor) -> object:
            self._needed = len(self._entries)
            return pack(tensor)

        with _setting(_keeper, self._record), torch.autograd.graph.saved_tensors_hooks(pack_and_count, unpack):
            yield
        while len(self._entries) > self._needed:
            self._entries.pop()

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        with recomputing(), _setting(_keeper, self._replay):
            yield

    def _record(self, compute: Callable[[], Results], is_attention: bool) -> Results:
        results = compute()
        self._has_attended |= is_attention
        # Liger rotates queries and keys in place, where torch can't see it, so what precedes attention is copied.
        kept = tuple(result.detach() if self._has_attended else result.clone() for result in results)
        self._entries.append((kept, list(map(count_writes, kept))))
        return results

    def _replay(self, compute: Callable[[], Results], is_attention: bool) -> Results:
        kept, writes = self._entries.popleft() if self._entries else ((), [])
        return kept if kept and list(map(count_writes, kept)) == writes else compute()


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
