"""Which ranks run which chunk."""

import functools
from dataclasses import dataclass
from itertools import accumulate, pairwise

from hf_flashpipe.schedules.actions import Compute


@dataclass(frozen=True)
class Worker:
    """One rank's view of a step, from which a schedule writes that rank's order."""

    stage: int  # along the pipeline, from 0 to `stages`
    stages: int
    chunks: tuple[int, ...]
    microbatches: range  # its share, by round-robin
    warmup: int  # under 1F1B, the forwards that it runs ahead of each backward
    chains: tuple[range, ...] = ()  # in a step with slices, its share in place of `microbatches`
    has_equal_replicas: bool = True  # whether every stage has a rank with the same share


@dataclass(frozen=True)
class Placement:
    """A pipeline is a row of stages, each held by one or more replicas and made of one or more chunks.

    Replicas have neighbouring ranks, which keeps their gradient sync inside a node where it can be.
    """

    replicas: tuple[int, ...]  # by stage
    stage_of: tuple[int, ...]  # by chunk. Each stage's first chunk has the stage's own number
    chains: tuple[int, ...] = ()  # in a step with slices, the number of micro-batches in each

    @property
    def stages(self) -> int:
        return len(self.replicas)

    @property
    def chunks(self) -> int:
        return len(self.stage_of)

    @property
    def workers(self) -> int:
        return sum(self.replicas)

    @functools.cached_property
    def _by_stage(self) -> list[range]:
        return [range(*bounds) for bounds in pairwise([0, *accumulate(self.replicas)])]

    def ranks(self, chunk: int) -> range:
        return self._by_stage[self.stage_of[chunk]]

    def rank_of(self, action: Compute) -> int:
        """Both passes of micro-batch i run on replica i mod r. All of a chain runs on one."""
        ranks = self.ranks(action.chunk)
        turn = self._turns[action.microbatch] if self.chains else action.microbatch
        return ranks[turn % len(ranks)]

    def chain_of(self, microbatch: int) -> range:
        return self._chains_by_microbatch[microbatch] if self.chains else range(microbatch, microbatch + 1)

    @functools.cached_property
    def _chains_by_microbatch(self) -> list[range]:
        return [
            range(start, stop) for start, stop in pairwise([0, *accumulate(self.chains)]) for _ in range(start, stop)
        ]

    @functools.cached_property
    def _turns(self) -> list[int]:
        """By micro-batch. Of equal replicas the least loaded takes the next chain. Unequal ones must take turns."""
        loads, turns = [0] * self.replicas[0], list[int]()
        for number, size in enumerate(self.chains):
            turn = loads.index(min(loads)) if len(set(self.replicas)) == 1 else number
            loads[turn % len(loads)] += size
            turns += [turn] * size
        return turns

    def chunks_of(self, rank: int) -> tuple[int, ...]:
        return tuple(chunk for chunk in range(self.chunks) if rank in self.ranks(chunk))

    def warmup(self, stage: int) -> int:
        """PipeDream's rule: a replica admits ⌈workers from here on / replicas here⌉ before its first backward."""
        return -(-sum(self.replicas[stage:]) // self.replicas[stage]) - 1

    def worker(self, rank: int, microbatches: int) -> Worker:
        chunks = self.chunks_of(rank)
        stage, ranks = self.stage_of[chunks[0]], self.ranks(chunks[0])
        if not self.chains:
            share = range(ranks.index(rank), microbatches, len(ranks))
            return Worker(stage, self.stages, chunks, share, self.warmup(stage))
        every = dict.fromkeys(self._chains_by_microbatch)
        own = tuple(chain for chain in every if self.rank_of(Compute(chunks[0], chain.start)) == rank)
        return Worker(stage, self.stages, chunks, range(0), self.warmup(stage), own, len(set(self.replicas)) == 1)
