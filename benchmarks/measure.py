"""Memory on a GPU or a CPU, and rows of results."""

import gc
import os
import resource
from collections.abc import Callable, Sequence
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from hf_flashpipe.kernels.tuning.timing import DEVICE

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop amid the tables


def peak_bytes(work: Callable[[], object]) -> int:
    """The most tensor memory that `work` holds beyond what was there before."""
    gc.collect()  # garbage that was freed during `work` would be taken off its peak
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    in_one_thread = mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")  # the profiler sees no other's memory
    with in_one_thread, profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def peak_process_bytes() -> int:
    """So far: resident on a CPU, and allocated on a GPU."""
    return torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else resource.getrusage(0).ru_maxrss * 1024


def print_row(cells: Sequence[object], widths: Sequence[int]) -> None:
    print("| " + " | ".join(f"{cell!s:<{width}}" for cell, width in zip(cells, widths, strict=True)) + " |", flush=True)
