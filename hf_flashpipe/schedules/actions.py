"""The steps that a schedule is made of. Stage `s` runs on rank `s`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Compute:
    stage: int
    microbatch: int


class Forward(Compute):
    """Run the stage's layers. On the last stage, also the loss."""


class Backward(Compute):
    """Add the micro-batch's gradients to the stage's parameters, and free its activations."""


@dataclass(frozen=True)
class Transfer:
    """What `source` computed, on its way to `target`."""

    source: Compute
    target: Compute


class Send(Transfer):
    """Start sending, once the previous send to the same rank has been taken."""


class Receive(Transfer):
    """Start receiving. The target waits for it."""


Action = Compute | Transfer
