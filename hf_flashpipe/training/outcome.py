"""After a run, its measured step and memory beside the plan's."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from hf_flashpipe.reports.plan_table import format_outcome
from hf_flashpipe.runtime.ranks import gather_objects, own_rank
from hf_flashpipe.training.pipeline import Pipeline


class _StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self._start)


@contextlib.contextmanager
def comparing_with_plan(trainer: Trainer) -> Iterator[None]:
    """Collective. On leaving, the first rank prints the median step, without the first, which warms up."""
    pipeline, timer = Pipeline.of(trainer.model) if trainer.model else None, _StepTimer()
    assert pipeline is not None
    on_gpu = pipeline.device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(pipeline.device)
    trainer.add_callback(timer)
    try:
        yield
    finally:
        trainer.remove_callback(timer)
    if pipeline.plan.step_seconds is None or len(timer.seconds) < 2:
        return

    peaks = gather_objects(torch.cuda.max_memory_allocated(pipeline.device) if on_gpu else 0)
    layout = pipeline.arrangement.layout
    by_stage = [max(peaks[rank] for rank in layout.ranks(stage)) or None for stage in range(layout.stages)]
    seconds = statistics.median(timer.seconds[1:]) / trainer.args.gradient_accumulation_steps
    if own_rank() == 0:
        print(f"flashpipe run:\n{format_outcome(pipeline.plan, seconds, by_stage)}", flush=True)
