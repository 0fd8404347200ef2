"""When a run slices by itself, and what it then holds."""

import contextlib
import io
import json
from unittest import mock

import pytest
import torch

from benchmarks.measure import peak_bytes
from hf_flashpipe import FlashPipeError, FlashPipePlugin
from hf_flashpipe.models.exactness.check import find_family
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.planner.profile import Workload
from tests.observers import PeakBytes
from tests.pipeline.test_planning import slowed
from tests.pipelines import accelerator_for, assert_same_step, stage_and_whole
from tests.tiny import ragged_batch, tiny_model

BATCHES = {"one long": [2048], "mixed": [2048, 30, 200, 7], "many short": [60] * 32, "many long": [1024] * 32}


def count_slices(stage, lengths):
    batch = Pipeline.of(stage).split(ragged_batch(lengths, unlabelled=()))
    return sum(microbatch.slice is not None for microbatch in batch.microbatches)


def slices_by_batch(folder=None, **plugin):
    accelerator = accelerator_for(**plugin)
    with slowed(1):
        stage = accelerator.prepare(tiny_model(num_hidden_layers=4))
    counts = {name: count_slices(stage, lengths) for name, lengths in BATCHES.items()}
    if folder:
        accelerator.save_model(stage, folder)
    return counts


@pytest.mark.parametrize("partition", ["profile", "even"])
def test_by_default_only_a_batch_that_would_leave_stages_idle_is_sliced(partition, ranks):
    counts, others = ranks(2).run(slices_by_batch, partition=partition)
    assert counts == others and min(counts["one long"], counts["mixed"]) >= 4
    assert counts["many short"] == counts["many long"] == 0


@pytest.mark.parametrize(
    "plugin", [{"slice_tokens": "none"}, {"slice_tokens": None}, {"schedule": "pipedream"}], ids=str
)
def test_it_can_be_turned_off_and_needs_a_flush(plugin, ranks):
    assert not any(ranks(2).run(slices_by_batch, **plugin)[0].values())


def test_a_saved_plan_repeats_the_slices_that_its_run_chose(ranks, tmp_path):
    first = ranks(2).run(slices_by_batch, tmp_path, partition="profile")
    assert json.loads((tmp_path / "plan.json").read_text())["other_slices"]
    assert ranks(2).run(slices_by_batch, partition=tmp_path / "plan.json") == first


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "off"])
def test_a_bad_value_is_refused(value):
    with pytest.raises(FlashPipeError, match=r'slice_tokens is .* "auto", "none" or a positive whole number'):
        FlashPipePlugin(slice_tokens=value)


def refuse_a_sequential():
    with pytest.raises(FlashPipeError, match=r"an nn\.Sequential has no documents"):
        accelerator_for(slice_tokens=8).prepare(torch.nn.Sequential(torch.nn.Linear(2, 2)))


def test_it_is_refused_for_a_model_without_documents(ranks):
    ranks(1).run(refuse_a_sequential)


def step_in_little_memory(**plugin):
    accelerator = accelerator_for(partition="profile", **plugin)
    accelerator.cutter.workload = Workload(1, 2048, optimizer_states=0)
    stage, whole = stage_and_whole(accelerator)
    batch = ragged_batch([2048], unlabelled=())
    batch["labels"] = batch["input_ids"]
    peak = sum(weight.nbytes for weight in stage.parameters()) + peak_bytes(lambda: stage(**batch))
    assert_same_step(stage, whole, batch)
    pipeline = Pipeline.of(stage)
    return pipeline.plan.slice_tokens, peak, pipeline.expectation.peak_bytes


def test_one_process_slices_a_row_that_would_not_fit_and_stays_within_its_plan(ranks):
    [(slice_tokens, peak, planned)] = ranks(1).run(step_in_little_memory, device_memory=6e6)
    assert slice_tokens and peak <= 6e6 and planned == pytest.approx(peak, rel=0.15)


def peak_of_a_step(rows, training):
    stage, _ = stage_and_whole(accelerator_for(slice_tokens=32, recompute="stage"), num_hidden_layers=2)
    tokens = torch.ones(rows, 128, dtype=torch.long)
    with torch.set_grad_enabled(training), PeakBytes() as memory:
        stage(input_ids=tokens, labels=tokens)
    return memory.peak


@pytest.mark.parametrize("training", [True, False])
def test_a_document_s_keys_are_freed_when_it_is_done(training, ranks):
    few, many = (ranks(2).run(peak_of_a_step, rows, training) for rows in (3, 6))
    keys_of_a_row = 128 * 2 * 16 * 4
    assert all(more - less < keys_of_a_row for less, more in zip(few, many, strict=True))


def test_the_check_finds_a_layer_that_forgets_its_state():
    model = tiny_model("lfm2", layer_types=["conv"] * 4 + ["full_attention"], norm_eps=3e-5)
    with mock.patch("hf_flashpipe.models.chunk.carry_states"):
        assert "a tiny copy" in find_family(type(model), model.config).slicing_fault


def step_with_its_own_attention():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        stage, whole = stage_and_whole(accelerator_for(slice_tokens=7), "bloom", n_head=4, n_layer=2)
    assert_same_step(stage, whole, ragged_batch())
    return count_slices(stage, [30]), printed.getvalue()


def test_a_family_that_cannot_be_sliced_keeps_its_documents_whole_and_says_so(ranks):
    [(count, printed)] = ranks(1).run(step_with_its_own_attention)
    assert (
        count == 0
        and "Documents stay whole, as slices would not be exact" in printed
        and "slices of up to" not in printed
    )
