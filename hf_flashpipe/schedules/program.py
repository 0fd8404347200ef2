"""A program: every rank's actions for one call of the model."""

from dataclasses import dataclass

from hf_flashpipe.schedules.actions import Action, Compute, Forward
from hf_flashpipe.schedules.placement import Placement


@dataclass(frozen=True)
class Window:
    """The micro-batches that each chunk runs in one call. Those before a range were run in earlier calls."""

    forwards: tuple[range, ...]
    backwards: tuple[range, ...]
    updates: bool  # whether a batch's gradient is whole at the end

    @classmethod
    def step(cls, chunks: int, microbatches: int) -> "Window":
        """A batch from start to end, as every schedule with a flush runs it."""
        return cls((range(microbatches),) * chunks, (range(microbatches),) * chunks, updates=True)

    @classmethod
    def evaluation(cls, chunks: int, microbatches: int) -> "Window":
        return cls((range(microbatches),) * chunks, (range(0),) * chunks, updates=False)

    @classmethod
    def backward(cls, chunks: int, microbatches: int) -> "Window":
        """Of a batch whose forwards have all run."""
        return cls((range(microbatches, microbatches),) * chunks, (range(microbatches),) * chunks, updates=False)

    def span(self, action: Compute) -> range:
        return (self.forwards if isinstance(action, Forward) else self.backwards)[action.chunk]

    def __contains__(self, action: Compute) -> bool:
        return action.microbatch in self.span(action)


@dataclass(frozen=True)
class Program:
    """Every transfer has both its ends in one program, so ranks may meet in a collective between two calls."""

    placement: Placement
    window: Window
    split: frozenset[int]  # the chunks whose backward has two parts
    actions: tuple[tuple[Action, ...], ...]  # by rank
