"""Timing and memory, on a GPU or a CPU."""

import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.profiler import ProfilerActivity, profile

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop amid the tables
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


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


def peak_bytes(work: Callable[[], object]) -> int:
    """The most tensor memory that `work` holds beyond what was there before."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def print_row(cells: Sequence[object], widths: Sequence[int]) -> None:
    print("| " + " | ".join(f"{cell!s:<{width}}" for cell, width in zip(cells, widths, strict=True)) + " |", flush=True)
