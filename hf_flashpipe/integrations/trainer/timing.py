"""Times a Trainer's steps: all of them to compare with the plan, and chosen ones as a trace."""

import contextlib
import statistics
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from hf_flashpipe.console import report
from hf_flashpipe.distributed.ranks import gather_objects, own_rank
from hf_flashpipe.integrations.accelerate.core import PipelineAccelerator
from hf_flashpipe.pipeline.profiling.chunk import side_of
from hf_flashpipe.pipeline.profiling.survey import forget_survey
from hf_flashpipe.planner.plan import Plan
from hf_flashpipe.reports.plan_table import format_outcome

if TYPE_CHECKING:
    from hf_flashpipe.integrations.trainer.trainer import FlashPipeTrainer


class _StepTimer(TrainerCallback):
    def __init__(self, trainer: "FlashPipeTrainer") -> None:
        self._trainer = trainer
        self.seconds: list[float] = []
        self.tokens: list[int] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()
        self._tokens_before = self._trainer.pipeline.tokens_trained

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self._start)
        self.tokens.append(self._trainer.pipeline.tokens_trained - self._tokens_before)


@contextlib.contextmanager
def comparing_with_plan(trainer: "FlashPipeTrainer") -> Iterator[None]:
    """Collective. On leaving, the first rank reports the median step, without the first, which warms up."""
    pipeline = trainer.pipeline
    timer, on_gpu = _StepTimer(trainer), pipeline.device.type == "cuda"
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
    placement = pipeline.settings.placement
    by_chunk = [max(peaks[rank] for rank in placement.ranks(chunk)) or None for chunk in range(placement.chunks)]
    batches = trainer.args.gradient_accumulation_steps
    seconds, tokens = (statistics.median(steps[1:]) / batches for steps in (timer.seconds, timer.tokens))
    if own_rank() == 0:
        report(f"flashpipe run:\n{format_outcome(pipeline.plan, seconds, by_chunk)}")
        if pipeline.cached_profile and _belies(pipeline.plan, seconds, tokens):
            forget_survey(pipeline.cached_profile)
            report("That is further from the plan than noise explains, so the next run will profile the model anew.")


def _belies(plan: Plan, seconds: float, tokens: float) -> bool:
    """Batches of quite another size than the plan's say nothing of its profile."""
    if plan.workload is None or plan.step_seconds is None:
        return False
    share = tokens / (plan.workload.documents * plan.workload.document_length * plan.batches)
    return side_of(share, 1) == 0 and side_of(seconds, plan.step_seconds * share) != 0


class PauseProgressBar(TrainerCallback):
    """The bar would count an evaluation as part of the next step, and predict the time left from that."""

    def __init__(self, handler: CallbackHandler) -> None:
        self._handler = handler
        self._has_evaluated = False

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._has_evaluated = True

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if not self._has_evaluated:
            return
        self._has_evaluated = False
        for callback in self._handler.callbacks:
            if isinstance(callback, ProgressCallback) and callback.training_bar is not None:
                callback.training_bar.unpause()


class TraceSteps(TrainerCallback):
    """Writes `trace-N.json` to the output folder for each of `steps`, which count from 1. N is the first of a run."""

    def __init__(self, steps: Iterable[int], accelerator: PipelineAccelerator) -> None:
        self._steps = set(steps)
        self._accelerator = accelerator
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
