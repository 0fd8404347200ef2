"""Cuts a chain of layers into stages."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise

Cost = Callable[[int, range], float]  # of a stage, by its number and its layers


def balanced_partition(layers: int, stages: int, cost: Cost) -> list[range]:
    """The cut whose slowest stage is fastest and, among those, the most even. No stage is empty."""
    slowest, _ = _best_cut(layers, stages, cost, max)

    def squared(stage: int, span: range) -> float:
        return cost(stage, span) ** 2 if cost(stage, span) <= slowest else math.inf

    return _best_cut(layers, stages, squared, _add)[1]


def even_partition(layers: int, stages: int) -> list[range]:
    """Spare layers go to the first stages, as the last one has the head."""
    return spans([layers // stages + (stage < layers % stages) for stage in range(stages)])


def spans(counts: list[int]) -> list[range]:
    return [range(start, end) for start, end in pairwise([0, *accumulate(counts)])]


def _add(left: float, right: float) -> float:
    return left + right


def _best_cut(
    layers: int, stages: int, cost: Cost, combine: Callable[[float, float], float]
) -> tuple[float, list[range]]:
    # best[n] is the best way to put the first n layers on the stages placed so far.
    best: dict[int, tuple[float, list[range]]] = {0: (0.0, [])}
    for stage in range(stages):
        best = {
            end: min(
                (
                    (combine(total, cost(stage, range(start, end))), [*cut, range(start, end)])
                    for start, (total, cut) in best.items()
                    if start < end
                ),
                key=lambda candidate: candidate[0],
            )
            for end in range(stage + 1, layers - (stages - 1 - stage) + 1)
        }
    return best[layers]
