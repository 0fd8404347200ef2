"""How many micro-batches a step gets, and which documents go into each."""

import heapq
import math
from collections.abc import Sequence

# Estimates of a micro-batch's fixed cost (reading weights, adding gradients, launching kernels), in tokens.
_CPU_OVERHEAD, _GPU_OVERHEAD = 64, 512
_MAX_TOKENS = 4096


def fastest_microbatches(tokens: int, stages: int, *, on_cpu: bool) -> int:
    """M micro-batches take (M + stages - 1) * (tokens / M + overhead), which is least at the square root below.

    Their mean length stays within `_MAX_TOKENS`, so that a larger batch needs no more memory.
    """
    fastest = math.sqrt((stages - 1) * tokens / (_CPU_OVERHEAD if on_cpu else _GPU_OVERHEAD))
    return max(round(fastest), math.ceil(tokens / _MAX_TOKENS), 1)


def balance(costs: Sequence[float], microbatches: int, chains: Sequence[tuple[float, int]] = ()) -> list[list[int]]:
    """Indices per micro-batch. Costliest first, each goes to the cheapest micro-batch so far.

    `chains` follow those in the result. Each has a cost already, which so many micro-batches share.
    """
    bins = [(0.0, 1)] * microbatches + list(chains)
    members: list[list[int]] = [[] for _ in bins]
    totals = sorted((cost / count, index) for index, (cost, count) in enumerate(bins))
    for item in sorted(range(len(costs)), key=lambda index: -costs[index]):
        total, cheapest = totals[0]
        members[cheapest].append(item)
        heapq.heapreplace(totals, (total + costs[item] / bins[cheapest][1], cheapest))
    return members
