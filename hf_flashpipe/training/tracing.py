"""Traces steps on all ranks into one file."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_flashpipe.reports.breakdown import format_breakdown, write_chrome_trace
from hf_flashpipe.runtime import ranks, trace


@contextlib.contextmanager
def tracing(path: Path, optimizers: Iterable[Optimizer], device: torch.device) -> Iterator[None]:
    """Collective. On leaving, the first rank writes the file and prints where the time went."""
    with trace.recording(device) as spans, contextlib.ExitStack() as hooks, contextlib.ExitStack() as step:
        for optimizer in optimizers:
            hooks.callback(optimizer.register_step_pre_hook(functools.partial(_begin_step, step)).remove)
            hooks.callback(optimizer.register_step_post_hook(lambda *_: step.close()).remove)
        yield
    by_rank = ranks.gather_objects(spans)
    with ranks.failing_together():
        if ranks.own_rank() == 0:
            write_chrome_trace(by_rank, path)
            print(f"flashpipe trace: {path}\n{format_breakdown(by_rank)}", flush=True)


def _begin_step(step: contextlib.ExitStack, *_: Any) -> None:
    step.enter_context(trace.span("optimizer", "optimizer step"))


class TraceSteps(TrainerCallback):
    """Writes `trace-N.json` to the output folder for each of `steps`, which count from 1. N is the first of a run."""

    def __init__(self, steps: Iterable[int], accelerator: Any) -> None:
        self._steps, self._accelerator = set(steps), accelerator
        self._open: contextlib.ExitStack | None = None

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        step = state.global_step + 1
        if step in self._steps and self._open is None:
            self._open = contextlib.ExitStack()
            self._open.enter_context(self._accelerator.trace(Path(args.output_dir or ".", f"trace-{step}.json")))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._open is not None and (state.global_step + 1 not in self._steps or control.should_training_stop):
            self._open.close()
            self._open = None
