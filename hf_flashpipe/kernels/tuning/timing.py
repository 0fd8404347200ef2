"""Wall-clock time on a GPU or a CPU."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LEAST_GAIN = 0.98  # a change must beat the noise


def _seconds(work: Callable[[], object], calls: int, device: torch.device) -> float:
    """Per call, launch overhead included."""
    _finish(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    _finish(device)
    return (time.perf_counter() - start) / calls


def _finish(device: torch.device) -> None:
    """This stream alone: on another, a pipeline may have a receive posted whose sender waits for this rank."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def median_seconds(
    works: Mapping[str, Callable[[], object]], rounds: int, device: torch.device = DEVICE, least_seconds: float = 0.01
) -> dict[str, float]:
    """The contenders take turns, so that a drifting clock or a noisy neighbour hits all alike. Warm them up first."""
    calls = {name: max(1, min(100, int(least_seconds / _seconds(work, 1, device)))) for name, work in works.items()}
    times = [{name: _seconds(work, calls[name], device) for name, work in works.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in times) for name in works}
