"""Cuts a model that runs down the ranks and back up. A rank's load is that of its two chunks together."""

import functools
import itertools
from collections.abc import Callable, Sequence

from hf_flashpipe.planner.costs import ChunkCost
from hf_flashpipe.planner.cuts.partition import Partitioner
from hf_flashpipe.planner.prediction import Prediction, Predictor

Price = Callable[[int, range, range], float]  # of the stage that holds these two chunks; the sum is to be least

_REACH = 2  # the units that a boundary may move in one round
_MOST_ROUNDS = 8
_STEEPNESS = 16  # of a stage's price in its load, so that the least sum has the slowest stage fastest, or nearly
_LOPSIDED = 0.15  # the weight of a difference between a stage's chunks, which makes its neighbours wait
_MISFIT = 1e12
_MOST_GAIN = 0.05  # by moving cuts, in all stages' time or memory together


def folded(predictor: Predictor, replicas: Sequence[int], below: float) -> Prediction | None:
    """From chunks of equal time, each round moves all the cuts at once, to the best places near them.

    None if that could neither fit nor take less than `below` seconds.
    """
    start = predictor.predict(replicas, _equal_chunks(predictor, 2 * len(replicas)))
    busy = sum(own.forward + own.backward for own in start.times) * predictor.count / sum(replicas)
    filling = sum(own.forward + own.transfer for own in start.times[: len(replicas) - 1])
    closing = start.times[0].exposed_sync + start.update_seconds
    spare = sum(_MOST_GAIN * fit.memory.total - fit.excess for fit in start.fits)
    if spare < 0 or (busy + filling + closing) * (1 - _MOST_GAIN) > below:
        return None
    cut, price = list(start.cut), _pricing(start)
    for _ in range(_MOST_ROUNDS):
        cut, earlier = _best_nearby(cut, price, predictor.job.units_per_layer), cut
        if cut == earlier:
            break
    return predictor.predict(replicas, cut)


def _equal_chunks(predictor: Predictor, chunks: int) -> Sequence[range]:
    seconds = predictor.tables[0].layer_seconds
    done = list(itertools.accumulate(seconds, initial=0.0))
    found = Partitioner(
        lambda span, _: done[span.stop] - done[span.start], seconds, chunks, replicas=[1] * chunks
    ).best()
    assert found is not None
    return found.spans


def _pricing(start: Prediction) -> Price:
    predictor, placement = start.predictor, start.placement
    places = [predictor.place(placement.ranks(stage), placement) for stage in range(placement.stages)]
    tables = [predictor.table(place.ranks) for place in places]
    mean = tables[0].seconds / placement.stages or 1.0

    @functools.cache
    def price(stage: int, *costs: ChunkCost) -> float:
        fit = predictor.fit(costs, places[stage], deferring=False)
        if fit.excess > 0:
            return _MISFIT * (1 + fit.excess / (fit.device_bytes or 1))
        levels = zip(costs, fit.levels, strict=True)
        how = {"keeps_casts": fit.keeps_casts, "whole_stages": fit.whole_stages}
        times = (predictor.times(cost, level, places[stage].ranks, **how) for cost, level in levels)
        down, up = ((own.forward + own.backward) / mean for own in times)
        return (down + up + _LOPSIDED * (down - up) ** 2) ** _STEEPNESS

    return lambda stage, down, up: price(stage, tables[stage][down], tables[stage][up])


def _best_nearby(cut: list[range], price: Price, units_per_layer: int) -> list[range]:
    """A dynamic programme over the stages. The turn falls between layers, as both its sides are on one rank."""
    stages = len(cut) // 2
    # By the units that are left for later stages: the least sum so far, and its boundaries from the outside in.
    table: dict[tuple[int, int], tuple[float, tuple[int, ...]]] = {(0, cut[-1].stop): (0.0, (0, cut[-1].stop))}
    for stage in range(stages):
        lows, highs = (range(end - _REACH, end + _REACH + 1) for end in (cut[stage].stop, cut[-1 - stage].start))
        turns = [(turn, turn) for turn in lows if turn % units_per_layer == 0]
        inner = turns if stage == stages - 1 else list(itertools.product(lows, highs))
        following: dict[tuple[int, int], tuple[float, tuple[int, ...]]] = {}
        for ((start, stop), (total, ends)), (low, high) in itertools.product(table.items(), inner):
            if start < low <= high < stop:
                found = total + price(stage, range(start, low), range(high, stop)), (*ends, low, high)
                following[low, high] = min(found, following.get((low, high), found))
        table = following
    return list(itertools.starmap(range, itertools.pairwise(sorted(set(min(table.values())[1])))))
