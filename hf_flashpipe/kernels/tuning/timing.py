"""Wall-clock time on a GPU or a CPU."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LEAST_GAIN = 0.98  # a change must beat the noise


def _seconds(work: Callable[[], object], calls: int) -> float:
    """Per call, launch overhead included."""
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize()
    return (time.perf_counter() - start) / calls


def median_seconds(works: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The contenders take turns, so that a drifting clock or a noisy neighbour hits all alike. Warm them up first."""
    calls = {name: max(1, min(100, int(0.01 / _seconds(work, 1)))) for name, work in works.items()}
    times = [{name: _seconds(work, calls[name]) for name, work in works.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in times) for name in works}
