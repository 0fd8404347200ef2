"""Traces steps on all ranks into one file."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch.optim import Optimizer

from hf_flashpipe import trace
from hf_flashpipe.console import report
from hf_flashpipe.distributed import ranks
from hf_flashpipe.reports.breakdown import format_breakdown, write_chrome_trace


@contextlib.contextmanager
def tracing(path: Path, optimizers: Iterable[Optimizer], device: torch.device) -> Iterator[None]:
    """Collective. On leaving, the first rank writes the file and reports where the time went."""
    stepping = functools.partial(trace.span, "optimizer", "optimizer step")
    with trace.recording(device) as spans, contextlib.ExitStack() as hooks, contextlib.ExitStack() as step:
        for optimizer in optimizers:
            hooks.callback(optimizer.register_step_pre_hook(lambda *_: step.enter_context(stepping())).remove)
            hooks.callback(optimizer.register_step_post_hook(lambda *_: step.close()).remove)
        yield
    by_rank = ranks.gather_objects(spans)
    with ranks.failing_together():
        if ranks.own_rank() == 0:
            write_chrome_trace(by_rank, path)
            report(f"flashpipe trace: {path}\n{format_breakdown(by_rank)}")
