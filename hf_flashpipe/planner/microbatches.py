"""How many micro-batches a step gets, and which documents go into each."""

import heapq
import math
from collections.abc import Sequence

# Estimates of a micro-batch's fixed cost (reading weights, adding gradients, launching kernels), in tokens.
_CPU_OVERHEAD, _GPU_OVERHEAD = 64, 512
_MAX_TOKENS = 4096


def count_microbatches(requested: int | str, *, documents: int, tokens: int, stages: int, on_cpu: bool) -> int:
    """The requested number, or for "auto" the fastest one. Documents are never split, so there are no more than they.

    M micro-batches take (M + stages - 1) * (tokens / M + overhead), which is least at the square root below.
    "auto" also keeps their mean length within `_MAX_TOKENS`, so that a larger batch needs no more memory.
    """
    if isinstance(requested, str):
        fastest = math.sqrt((stages - 1) * tokens / (_CPU_OVERHEAD if on_cpu else _GPU_OVERHEAD))
        requested = max(round(fastest), math.ceil(tokens / _MAX_TOKENS), 1)
    return min(requested, documents)


def deal_documents(lengths: Sequence[int], microbatches: int, quadratic: float) -> list[list[int]]:
    """Indices per micro-batch. Longest first, each goes to the cheapest so far, at `length + quadratic * length²`."""
    dealt: list[list[int]] = [[] for _ in range(microbatches)]
    costs = [(0.0, index) for index in range(microbatches)]
    for document in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        (cost, cheapest), length = costs[0], lengths[document]
        dealt[cheapest].append(document)
        heapq.heapreplace(costs, (cost + length + quadratic * length**2, cheapest))
    return dealt
