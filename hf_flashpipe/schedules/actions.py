"""The steps that a schedule is made of."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Compute:
    stage: int
    microbatch: int


class Forward(Compute):
    """Run the stage's layers. On the last stage, also the loss."""


class Backward(Compute):
    """Add the micro-batch's gradients to the stage's parameters, and free its activations."""


class InputBackward(Compute):
    """The part of a backward that the stage before is waiting for."""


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
    """Start summing the stage's gradients over its replicas. Its one backward that is left, if any, overlaps that."""

    stage: int


Action = Compute | Transfer | SyncGradients


def producer(action: Compute, stages: int) -> Compute | None:
    """The neighbouring stage's action whose result this one takes."""
    return _along(action, -1, stages)


def consumer(action: Compute, stages: int) -> Compute | None:
    """The neighbouring stage's action that takes this one's result."""
    return _along(action, +1, stages)


def _along(action: Compute, step: int, stages: int) -> Compute | None:
    stage = action.stage + (step if isinstance(action, Forward) else -step)
    if isinstance(action, WeightBackward) or not 0 <= stage < stages:
        return None
    return type(action)(stage, action.microbatch)
