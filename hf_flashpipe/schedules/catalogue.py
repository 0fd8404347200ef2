"""The schedules by name, and what each needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.schedules import chains, orders
from hf_flashpipe.schedules.actions import Compute
from hf_flashpipe.schedules.placement import Placement, Worker

DEFAULT_CHUNKS = 2


@dataclass(frozen=True)
class Schedule:
    """Other packages ask a schedule for these traits, never for its name."""

    name: str
    order: Callable[[Worker], list[Compute]]
    shape: Literal["straight", "loop", "v"] = "straight"
    splits_backward: bool = False
    flushes: bool = True
    double_buffered: bool = False  # with two weight versions, a batch must be large enough to fill the pipeline
    overlaps: bool = True  # whether stages work on different micro-batches at once
    holds_all: bool = False  # whether all of a step's micro-batches are alive at once

    @property
    def takes_chunks(self) -> bool:
        return self.shape == "loop"

    @property
    def takes_vertical_sync(self) -> bool:
        return not (self.flushes or self.double_buffered)

    @property
    def takes_unequal_replicas(self) -> bool:
        return self.shape == "straight" and not self.splits_backward

    @property
    def without_chunks(self) -> "Schedule":
        """The nearest schedule with one chunk a stage."""
        return SCHEDULES["zero_bubble"] if self.splits_backward else DEFAULT_SCHEDULE

    @property
    def in_two_passes(self) -> "Schedule":
        """On the same placement, for a caller who needs all the forwards' results before any backward can start."""
        return Schedule(self.name, orders.forwards_then_backwards, self.shape, holds_all=True)

    def actions(self, worker: Worker) -> list[Compute]:
        """Its `order`, as the worker's chains need it."""
        if not worker.chains:
            return self.order(worker)
        if self.holds_all:
            return chains.as_they_come(self.order, worker)
        if self.overlaps and worker.has_equal_replicas:
            return chains.slice_by_slice(self.order, worker)
        return chains.chain_by_chain(self.order, worker)

    def least_microbatches(self, stages: int) -> int:
        return stages if self.double_buffered else 1

    def placement(self, replicas: Sequence[int], chunks: int = DEFAULT_CHUNKS) -> Placement:
        """`replicas` is by stage. `chunks` per stage applies to a loop only."""
        if len(set(replicas)) > 1 and not self.takes_unequal_replicas:
            raise FlashPipeError(
                f"The {self.name} schedule needs equal replicas, but flashpipe.replicas is {list(replicas)}. "
                "Use the 1f1b schedule, or give every stage the same number."
            )
        row = tuple(range(len(replicas)))
        return Placement(tuple(replicas), {"straight": row, "loop": row * chunks, "v": row + row[::-1]}[self.shape])

    def lags(self, stages: int, vertical_sync: bool = False) -> tuple[int, ...]:
        """By stage: batch t runs both passes on the weights left by t - lag updates."""
        if not self.takes_vertical_sync:
            return (int(self.double_buffered),) * stages
        return (stages - 1,) * stages if vertical_sync else tuple(reversed(range(stages)))


SCHEDULES = {
    schedule.name: schedule
    for schedule in (
        Schedule("1f1b", orders.one_forward_one_backward),
        Schedule("naive", orders.naive, overlaps=False),
        Schedule("gpipe", orders.gpipe, holds_all=True),
        Schedule("interleaved", orders.interleaved, shape="loop"),
        Schedule("zero_bubble", orders.zero_bubble, splits_backward=True),
        Schedule("zero_bubble_v", orders.zero_bubble_v, shape="v", splits_backward=True),
        Schedule("zero_bubble_v_half", orders.zero_bubble_v_half, shape="v", splits_backward=True),
        Schedule("pipedream", orders.one_forward_one_backward, flushes=False),
        Schedule("pipedream_2bw", orders.one_forward_one_backward, flushes=False, double_buffered=True),
    )
}
DEFAULT_SCHEDULE = SCHEDULES["1f1b"]
# naive and gpipe are never faster than 1F1B, and a schedule without a flush would change the mathematics.
AUTO_SCHEDULES = tuple(
    SCHEDULES[name] for name in ("1f1b", "zero_bubble", "interleaved", "zero_bubble_v", "zero_bubble_v_half")
)
