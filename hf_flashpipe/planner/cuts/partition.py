"""PipeDream's dynamic programme: cuts a chain of layers into stages, and shares the workers out among them."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from hf_flashpipe.planner.profile import Stretch
from hf_flashpipe.schedules.placement import Placement

Pace = Callable[[range, range], float]  # of the stage that holds these layers on these ranks; infinite if it can't

_TOLERANCE = 1 + 1e-9


class Partition(NamedTuple):
    slowest: float
    unevenness: float
    spans: tuple[range, ...]
    replicas: tuple[int, ...]


@dataclass(frozen=True)
class Partitioner:
    """Finds the partition, on all the workers, whose slowest stage is fastest. Ties go to the more even one.

    The table has a cell for each count of layers and of workers. Only a narrow band of it can beat a tight bound,
    so the bound starts near the ideal and is widened until some partition meets it.
    """

    pace: Pace
    work: Sequence[float]  # by layer. No stage's pace is below the sum of its layers' work over its replicas
    workers: int
    stages: int | None = None
    replicas: Sequence[int] | None = None  # by stage, if they are not to be chosen
    granule: int = 1  # workers are shared out in multiples of this
    longest: int | None = None  # the most layers that any stage can hold

    def best(self, below: float = math.inf) -> Partition | None:
        ideal = sum(self.work) / self.workers
        bounds = [bound for slack in (0.03, 0.1, 0.3, 1, 4) if 0 < (bound := ideal * (1 + slack)) < below]
        return next(filter(None, map(self._within, [*bounds, below])), None)

    def _within(self, bound: float) -> Partition | None:
        layers, done = len(self.work), list(accumulate(self.work, initial=0.0))
        stages = len(self.replicas) if self.replicas else self.stages
        longest = layers if self.longest is None else self.longest
        room = bound * _TOLERANCE

        # table[workers used][layers placed, stages used]. Stages are told apart only if their number is fixed.
        table: dict[int, dict[tuple[int, int], Partition]] = {0: {(0, 0): Partition(0.0, 0.0, (), ())}}
        for used in range(self.workers):
            for (start, count), so_far in table.pop(used, {}).items():
                stages_left = stages - count - 1 if stages else None
                for end in self._ends(used, count, stages_left):
                    ranks, workers_left, cells = range(used, end), self.workers - end, table.setdefault(end, {})
                    later = stages_left if stages_left is not None else -(-workers_left // self.granule)
                    least = bisect.bisect_left(done, done[-1] - room * workers_left) if workers_left else layers
                    most = bisect.bisect_right(done, done[start] + room * len(ranks)) - 1
                    most = min(most, start + longest, layers - (stages_left or bool(workers_left)))
                    for stop in range(max(least, start + 1, layers - later * longest), most + 1):
                        cell = stop, count + bool(stages)
                        rival = cells.get(cell)
                        if rival and rival.slowest < so_far.slowest:
                            continue
                        pace = self.pace(range(start, stop), ranks)
                        score = max(so_far.slowest, pace), so_far.unevenness + pace**2 * len(ranks)
                        if pace <= room and pace < math.inf and (not rival or score < rival[:2]):
                            spans, replicas = (*so_far.spans, range(start, stop)), (*so_far.replicas, len(ranks))
                            cells[cell] = Partition(*score, spans, replicas)
        return table.get(self.workers, {}).get((layers, stages or 0))

    def _ends(self, used: int, stage: int, stages_left: int | None) -> Sequence[int]:
        """Where the ranks of a stage that starts at `used` may end."""
        if self.replicas:
            return [used + self.replicas[stage]]
        if stages_left == 0:
            return [self.workers]
        ends = range(used + self.granule, self.workers - ((stages_left or 1) - 1) * self.granule, self.granule)
        return ends if stages_left else [*ends, self.workers]


def even_partition(layers: int, stages: int) -> list[range]:
    """Spare layers go to the first stages, as the last one has the head."""
    return spans([layers // stages + (stage < layers % stages) for stage in range(stages)])


def spans(counts: Sequence[int]) -> list[range]:
    return [range(start, end) for start, end in pairwise([0, *accumulate(counts)])]


def stretches(counts: Sequence[float]) -> list[Stretch]:
    return [Stretch(start, end) for start, end in pairwise([0, *accumulate(counts)])]


def cut_from_counts(counts: Sequence[float], layers: int, placement: Placement) -> list[Stretch] | None:
    """A count for each rank is shared out between its chunks, so that one list serves every schedule."""
    if len(counts) == placement.stages:
        chunks, shares = placement.chunks // len(counts), []
        for count in counts:
            own: list[float] = list(map(len, even_partition(int(count), chunks)))
            shares.append(iter([*own[:-1], own[-1] + count % 1]))
        counts = [next(shares[stage]) for stage in placement.stage_of]
    is_whole = len(counts) == placement.chunks and sum(counts) == layers and all(counts)
    return stretches(counts) if is_whole and not shares_a_layer(stretches(counts), placement) else None


def shares_a_layer(cut: Sequence[range | Stretch], placement: Placement, units_per_layer: int = 1) -> bool:
    """Whether two chunks of one rank do. That would gain nothing, and one module can't run as either half."""
    neighbours = zip(cut, pairwise(placement.stage_of), strict=False)
    return any(span.stop % units_per_layer and stage == following for span, (stage, following) in neighbours)
