"""The steps that a schedule is made of."""

from collections.abc import Container
from dataclasses import dataclass


@dataclass(frozen=True)
class Compute:
    chunk: int
    microbatch: int


class Forward(Compute):
    """Run the chunk's layers. On the last chunk, also the loss."""


class Backward(Compute):
    """Add the micro-batch's gradients to the chunk's parameters, and free its activations."""


class InputBackward(Compute):
    """The part of a backward that the chunk before is waiting for."""


class WeightBackward(Compute):
    """The rest of it, which nothing but the optimizer waits for."""


@dataclass(frozen=True)
class Transfer:
    """What `source` computed, on its way to `target` on another rank."""

    source: Compute
    target: Compute


class Send(Transfer):
    """Start sending, once the previous send to the same rank has been taken."""


class Receive(Transfer):
    """Start receiving. The target waits for it."""


@dataclass(frozen=True)
class SyncGradients:
    """Start summing the chunk's gradients over its replicas. Its one backward that is left, if any, overlaps that."""

    chunk: int


Action = Compute | Transfer | SyncGradients


def producer(action: Compute, chunks: int, split: Container[int] = ()) -> Compute | None:
    """The neighbouring chunk's action whose result this one takes. `split` are the chunks that split their backward."""
    return _along(action, -1, chunks, split)


def consumer(action: Compute, chunks: int, split: Container[int] = ()) -> Compute | None:
    """The neighbouring chunk's action that takes this one's result."""
    return _along(action, +1, chunks, split)


def _along(action: Compute, step: int, chunks: int, split: Container[int]) -> Compute | None:
    is_forward = isinstance(action, Forward)
    chunk = action.chunk + (step if is_forward else -step)
    if isinstance(action, WeightBackward) or not 0 <= chunk < chunks:
        return None
    return (Forward if is_forward else InputBackward if chunk in split else Backward)(chunk, action.microbatch)
