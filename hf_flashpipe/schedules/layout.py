"""Which ranks run which stage."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from hf_flashpipe.schedules.actions import Compute


@dataclass(frozen=True)
class Worker:
    """One rank's view of a step, from which a schedule writes that rank's order."""

    position: int  # along the pipeline, from 0 to `depth`
    depth: int
    stages: tuple[int, ...]  # one, or its chunks
    microbatches: range  # its share, by round-robin
    ahead: int  # under 1F1B, the forwards that it runs ahead of each backward


@dataclass(frozen=True)
class Layout:
    """A pipeline is a row of positions, each filled by one or more replicas.

    Replicas have neighbouring ranks, which keeps their gradient sync inside a node where it can be.
    """

    replicas: tuple[int, ...]  # by position
    positions: tuple[int, ...]  # by stage

    @classmethod
    def straight(cls, replicas: Sequence[int]) -> "Layout":
        return cls(tuple(replicas), tuple(range(len(replicas))))

    @property
    def stages(self) -> int:
        return len(self.positions)

    @property
    def workers(self) -> int:
        return sum(self.replicas)

    @functools.cached_property
    def _by_position(self) -> list[range]:
        return [range(*bounds) for bounds in pairwise([0, *accumulate(self.replicas)])]

    def ranks(self, stage: int) -> range:
        return self._by_position[self.positions[stage]]

    def rank_of(self, action: Compute) -> int:
        """Both passes of micro-batch i run on replica i mod r."""
        ranks = self.ranks(action.stage)
        return ranks[action.microbatch % len(ranks)]

    def stages_of(self, rank: int) -> tuple[int, ...]:
        return tuple(stage for stage in range(self.stages) if rank in self.ranks(stage))

    def ahead(self, position: int) -> int:
        """PipeDream's rule: a replica admits ⌈workers from here on / replicas here⌉ before its first backward."""
        return -(-sum(self.replicas[position:]) // self.replicas[position]) - 1

    def worker(self, rank: int, microbatches: int) -> Worker:
        stages = self.stages_of(rank)
        position, ranks = self.positions[stages[0]], self.ranks(stages[0])
        share = range(ranks.index(rank), microbatches, len(ranks))
        return Worker(position, len(self.replicas), stages, share, self.ahead(position))
