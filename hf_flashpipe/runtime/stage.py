"""What the executor and the profiler need from a piece of a model."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

Microbatch_contra = TypeVar("Microbatch_contra", contravariant=True)


class Stage(Protocol[Microbatch_contra]):
    @property
    def is_last(self) -> bool: ...

    def parameters(self) -> Sequence[Tensor]:
        """Those that `forward` uses, in the model's order."""

    def loss_parameters(self) -> Sequence[Tensor]:
        """Those that only `loss` uses. Their gradients are complete before the last backward starts."""

    def empty_input(self, microbatch: Microbatch_contra) -> Tensor:
        """A buffer for what enters the stage. Every rank knows the micro-batch, so no shape is sent."""

    def empty_output(self, microbatch: Microbatch_contra) -> Tensor:
        """A buffer for the gradient of what leaves it."""

    def forward(self, microbatch: Microbatch_contra, activation: Tensor | None) -> Tensor:
        """Run the stage's layers. The first stage gets no activation."""

    def loss(self, microbatch: Microbatch_contra, output: Tensor) -> tuple[Tensor, Tensor | None]:
        """The micro-batch's share of the step's loss and, with gradients enabled, its gradient by `output`."""


def outside_autocast(device: torch.device) -> torch.autocast:
    """Around a stage's passes. It sets autocast for its forward, and the caller's must not reach its backward.

    Blocks inside inherit that nothing is cached: the cache lasts until the outermost ends, and would hold a copy of
    each micro-batch's input.
    """
    return torch.autocast(device.type, enabled=False, cache_enabled=False)
