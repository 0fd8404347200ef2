"""The schedules by name, and what each needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.schedules import orders
from hf_flashpipe.schedules.actions import Compute
from hf_flashpipe.schedules.layout import Layout, Worker

DEFAULT_CHUNKS = 2


@dataclass(frozen=True)
class Schedule:
    name: str
    order: Callable[[Worker], list[Compute]]
    shape: Literal["straight", "loop", "v"] = "straight"
    splits_backward: bool = False
    flushes: bool = True

    def layout(self, replicas: Sequence[int], chunks: int = DEFAULT_CHUNKS) -> Layout:
        """`replicas` is by position. `chunks` per rank applies to a loop only."""
        if len(set(replicas)) > 1 and (self.shape != "straight" or self.splits_backward):
            raise FlashPipeError(
                f"The {self.name} schedule needs equal replicas, but flashpipe.replicas is {list(replicas)}. "
                "Use the 1f1b schedule, or give every stage the same number."
            )
        row = tuple(range(len(replicas)))
        return Layout(tuple(replicas), {"straight": row, "loop": row * chunks, "v": row + row[::-1]}[self.shape])

    def lags(self, stages: int, vertical_sync: bool = False) -> tuple[int, ...]:
        """By stage: batch t runs both passes on the weights left by t - lag updates."""
        if self.flushes:
            return (0,) * stages
        if self.name == "pipedream_2bw":
            return (1,) * stages
        return (stages - 1,) * stages if vertical_sync else tuple(reversed(range(stages)))


SCHEDULES = {
    schedule.name: schedule
    for schedule in (
        Schedule("1f1b", orders.one_forward_one_backward),
        Schedule("naive", orders.naive),
        Schedule("gpipe", orders.gpipe),
        Schedule("interleaved", orders.interleaved, shape="loop"),
        Schedule("zero_bubble", orders.zero_bubble, splits_backward=True),
        Schedule("zero_bubble_v", orders.zero_bubble_v, shape="v", splits_backward=True),
        Schedule("pipedream", orders.one_forward_one_backward, flushes=False),
        Schedule("pipedream_2bw", orders.one_forward_one_backward, flushes=False),
    )
}
