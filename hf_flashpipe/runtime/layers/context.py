"""What a chunk's layers carry from one slice of a document to the next, and how they find it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass
class Context:
    """Of one chain in one chunk."""

    has_backward: bool
    carried: dict[object, Any] = field(default_factory=dict)  # by its module, or for a mask by its window


class RunningSlice(NamedTuple):
    microbatch: Any
    context: Context


# Not a context variable: on a card, autograd recomputes layers in a thread of its own.
_running: RunningSlice | None = None


def running_slice() -> RunningSlice | None:
    return _running


@contextlib.contextmanager
def in_context(microbatch: Any, context: Context | None) -> Iterator[None]:
    """Around a forward or a backward. A micro-batch that is no slice has no context."""
    global _running
    earlier, _running = _running, None if context is None else RunningSlice(microbatch, context)
    try:
        yield
    finally:
        _running = earlier
