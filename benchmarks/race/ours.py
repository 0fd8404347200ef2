"""flashpipe at its best, and with one of its savings taken away."""

import contextlib
import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from benchmarks.race.job import ADAMW, Clock, Job
from hf_flashpipe import FlashPipeAccelerator, FlashPipePlugin, trace
from hf_flashpipe.data.formats.readers import NO_LABEL
from hf_flashpipe.distributed.ranks import gather_objects
from hf_flashpipe.models import chunk
from hf_flashpipe.models.families import Family
from hf_flashpipe.pipeline import language_model
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.planning.plans import layer_counts
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.recipes.padding import pad_rows
from hf_flashpipe.reports.breakdown import format_breakdown
from hf_flashpipe.runtime.layers.linear import WeightGradient

_SETTINGS: dict[str, dict[str, Any]] = {
    "the profiled cut": {"partition": "even"},
    "no needless recomputation": {"recompute": "layer"},
    "zero-bubble scheduling": {"schedule": "1f1b"},
    # Under the V schedule, one rank holds both ends and nothing of the embedding is sent.
    "that, and the head's gradient kept at home": {"schedule": "1f1b", "tied_weight": "both"},
}
SAVINGS = (
    *_SETTINGS,
    "dropped padding",
    "micro-batches of equal cost",
    "logits on labelled tokens only",
    "weight gradients in place",
    "a fused optimizer",
)


def flashpipe(job: Job, clock: Clock, without: str | None = None) -> None:
    os.environ["FLASHPIPE_CACHE"] = job.profiles
    plugin = replace(FlashPipePlugin(schedule="auto", tied_weight="last"), **_SETTINGS.get(without or "", {}))
    accelerator = FlashPipeAccelerator(plugin, mixed_precision="bf16" if job.bf16 else "no")
    batches = [_as_tensors(rows, without) for rows in job.batches]
    accelerator.cutter.workload = _workload(batches[1:])  # as the Trainer does
    with contextlib.redirect_stdout(io.StringIO()):
        model = accelerator.load_model(job.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=without != "a fused optimizer")
    model, optimizer = accelerator.prepare(model, optimizer)

    # Tracing would make a GPU wait at every action.
    tracing: Any = trace.recording(job.device) if job.device.type == "cpu" else contextlib.nullcontext([])
    with _patch(without), tracing as spans:
        for batch in batches:
            spans.clear()
            loss = model(**batch).loss
            accelerator.backward(loss)
            with trace.span("optimizer", "step"):
                optimizer.step()
            optimizer.zero_grad()
            clock.step_done(loss.detach())

    pipeline = Pipeline.of(model)
    assert pipeline is not None
    family = Family.of(model)
    layers = list(layer_counts(pipeline.plan, len(family.layers), family.modules, bool(family.halves)))
    breakdown = f"\n{format_breakdown(gather_objects(spans))}" if spans else ""
    cut = f"layers {layers}, {pipeline.plan.num_microbatches} micro-batches"
    clock.result.note = f"{pipeline.settings.schedule.name}, {cut}{breakdown}"


def _as_tensors(rows: Any, without: str | None) -> dict[str, torch.Tensor]:
    batch = pad_rows(list(rows))
    if without == "dropped padding":
        batch["attention_mask"].fill_(1)
    if without == "logits on labelled tokens only":  # the same work as a head that skips nothing, for another loss
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, NO_LABEL)
    return batch


def _workload(batches: Sequence[dict[str, torch.Tensor]]) -> Workload:
    lengths = torch.cat([batch["attention_mask"].sum(1) for batch in batches])
    labelled = sum(int((batch["labels"] != NO_LABEL).sum()) for batch in batches)
    rows, tokens = len(lengths) // len(batches), int(lengths.sum())
    return Workload(rows, tokens // len(lengths), labelled / tokens, int(lengths.max()))


def _patch(without: str | None) -> contextlib.AbstractContextManager[object]:
    if without == "micro-batches of equal cost":
        return mock.patch.object(language_model, "balance", _in_order)
    if without == "weight gradients in place":
        return _with_temporaries()
    return contextlib.nullcontext()


def _in_order(costs: Sequence[float], microbatches: int) -> list[list[int]]:
    return [run.tolist() for run in torch.arange(len(costs)).tensor_split(microbatches)]


@contextlib.contextmanager
def _with_temporaries() -> Iterator[None]:
    with (
        mock.patch.object(WeightGradient, "accumulate", _add_a_temporary),
        mock.patch.object(chunk, "AddingRowsInPlace", contextlib.nullcontext),
    ):
        yield


def _add_a_temporary(gradient: WeightGradient) -> None:
    weight, computed = gradient.weight, gradient.output_grad.T @ gradient.inputs
    weight.grad = computed if weight.grad is None else weight.grad.add_(computed)
