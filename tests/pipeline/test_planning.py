"""The planner inside real processes."""

import contextlib
import io
import os
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from peft import LoraConfig
from transformers import TrainingArguments

from benchmarks.measure import peak_bytes
from hf_flashpipe import FlashPipeError, FlashPipePlugin, FlashPipeTrainer
from hf_flashpipe.cli import main
from hf_flashpipe.distributed.ranks import own_rank
from hf_flashpipe.integrations.setup import load_stage, prepare_launch, trainer_cutter
from hf_flashpipe.models.families import Family
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.planning.plans import layer_counts
from hf_flashpipe.pipeline.profiling.model import ModelProfiler
from hf_flashpipe.planner.plan import Plan
from hf_flashpipe.planner.profile import Profile, Workload
from hf_flashpipe.runtime.runner import Runner
from tests.pipeline.profiling.test_survey import placed
from tests.pipelines import accelerator_for, assert_same_step, stage_and_whole
from tests.tiny import LAYERS, empty_model, ragged_batch, rows, tiny_config, tiny_model


@contextlib.contextmanager
def slowed(factor):
    """The real profile's sizes, with times that don't depend on this machine."""
    stock = ModelProfiler.measure

    def timed(profile):
        costs = {"forward_ms": factor * profile.tokens, "backward_ms": 2 * factor * profile.tokens}
        layers = (
            replace(layer, **costs, weight_backward_ms=factor * profile.tokens, halves=()) for layer in profile.layers
        )
        return replace(profile, layers=tuple(layers), longer=tuple(map(timed, profile.longer)))

    no_cache = mock.patch.dict(os.environ, FLASHPIPE_CACHE="")
    with no_cache, mock.patch.object(ModelProfiler, "measure", lambda profiler: timed(stock(profiler))):
        yield


def planned(factors, layers=LAYERS, **plugin):
    accelerator = accelerator_for(partition="profile", **plugin)
    accelerator.cutter.workload = Workload(8, 16)
    with slowed(factors[own_rank()]), placed(factors):
        stage, whole = stage_and_whole(accelerator, num_hidden_layers=layers)
    assert_same_step(stage, whole, ragged_batch())
    return Pipeline.of(stage).plan, accelerator.num_pipelines


def test_a_slower_rank_gets_fewer_layers(ranks):
    (plan, _), (other, _) = ranks(2).run(planned, [300, 100], layers=8)
    assert plan == other and layer_counts(
        plan, 8, Family.of(empty_model(tiny_config(num_hidden_layers=8))).modules, False
    ) == (2, 6)


def test_each_auto_is_decided_and_the_gradients_stay_those_of_one_batch(ranks):
    (plan, pipelines), _ = ranks(2).run(planned, [100, 100], num_stages="auto", schedule="auto")
    assert ([stage.replicas for stage in plan.stages], pipelines, plan.batches) == ([2], 1, 1)
    (plan, _), _ = ranks(2).run(planned, [100, 100], layers=4, schedule="auto")
    assert (plan.schedule, plan.num_microbatches) == ("zero_bubble_v", 8)


WIDE = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 16, "num_hidden_layers": 8, "vocab_size": 512}


def predicted_and_measured_peak(rows=3, vocabulary=512, **plugin):
    def train():
        for _ in range(2):
            accelerator.backward(stage(input_ids=tokens, labels=tokens).loss)
            optimizer.step()
            optimizer.zero_grad()

    accelerator, tokens = accelerator_for(num_microbatches=rows, **plugin), torch.ones(rows, 128, dtype=torch.long)
    accelerator.cutter.workload = Workload(rows, 128)
    stage = accelerator.prepare(tiny_model(**WIDE | {"vocab_size": vocabulary}, tie_word_embeddings=True))
    optimizer = accelerator.prepare(torch.optim.AdamW(stage.parameters(), fused=True))
    measured = peak_bytes(train) + sum(parameter.nbytes for parameter in stage.parameters())
    return Pipeline.of(stage).plan.stages[Pipeline.of(stage).network.own_chunks[0]].peak_bytes, measured


@pytest.mark.parametrize(
    "plugin",
    [
        *({}, {"recompute": "selective"}, {"recompute": "layer"}, {"schedule": "zero_bubble_v"}),
        *({"schedule": "zero_bubble_v_half", "partition": [1.5, 2.5, 2.5, 1.5]}, {"num_stages": 1}),
        {"dtype": "bfloat16", "recompute": "layer", "vocabulary": 8192},
    ],
    ids=str,
)
@pytest.mark.sample(3)
def test_predicted_peak_memory_is_within_a_tenth_of_the_real_one(plugin, ranks):
    for predicted, measured in ranks(2).run(predicted_and_measured_peak, **plugin):
        assert predicted == pytest.approx(measured, rel=0.1)


def test_a_lone_micro_batch_is_not_charged_a_second_embedding_gradient(ranks):
    for predicted, measured in ranks(2).run(predicted_and_measured_peak, rows=1, vocabulary=8192, partition=[1, 7]):
        assert predicted == pytest.approx(measured, rel=0.1)


def recomputed_by_length():
    stage, whole = stage_and_whole(accelerator_for(num_microbatches=4, device_memory=8_000_000), **WIDE)
    counts = []
    for length in (8, 100, 176):
        with mock.patch.object(Runner, "train", autospec=True, side_effect=Runner.train) as train:
            assert_same_step(stage, whole, ragged_batch([length] * 4, unlabelled=()))
        counts.append(train.call_args.args[1].options.recomputed[own_rank()])
        stage.zero_grad(), whole.zero_grad()
    with pytest.warns(UserWarning, match="predicted to be .* over its memory"):
        stage(**ragged_batch([600] * 4))
    return counts


def test_auto_recomputes_what_each_batch_needs_and_warns_if_that_is_not_enough(ranks):
    (short, middling, long), (short_last, _, long_last) = ranks(2).run(recomputed_by_length)
    assert short == short_last == (0, 0) and middling[0] == 0 < middling[1]
    assert 4 > long[0] > long_last[0] and sum(long) == 4


def micro_batches_by_size(folder, partition):
    accelerator = accelerator_for(partition=partition)
    accelerator.cutter.workload = Workload(8, 16)
    with slowed(100):
        model = accelerator.prepare(tiny_model())
    counts = [Pipeline.of(model).batch_planner.count_microbatches(rows, 16 * rows) for rows in (8, 9, 32, 3)]
    accelerator.save_model(model, folder)
    return counts


def test_a_batch_of_another_size_is_planned_for_and_the_saved_plan_repeats_that(ranks, tmp_path):
    for partition in ("even", tmp_path / "plan.json"):
        assert ranks(2).run(micro_batches_by_size, tmp_path, partition) == [[8, 8, 32, 3]] * 2


def write_plan(model, path, flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["plan", str(model), "--device", "l40s", "--max_length", "16", "--json", *flags.split()]) == 0
    path.write_text(output.getvalue())
    return path


def follows(path, **plugin):
    accelerator = accelerator_for(partition=path, **plugin)
    stage, whole = stage_and_whole(accelerator)
    if accelerator.num_pipelines == 1:
        assert_same_step(stage, whole, ragged_batch())
    pipeline = Pipeline.of(stage)
    return pipeline.plan, pipeline.settings.schedule.name, pipeline.splitter.count(99, 999), accelerator.num_pipelines


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--num_stages 2 --schedule zero_bubble_v --num_microbatches 3", ("zero_bubble_v", 3, 1)),
        ("--num_stages 1 --num_microbatches 4", ("1f1b", 4, 1)),
        ("--num_stages 1 --num_microbatches 4 --replicas equal", ("1f1b", 8, 2)),
    ],
)
def test_training_follows_a_plan_from_the_command_with_its_meaning_of_a_batch(
    flags, expected, ranks, checkpoints, tmp_path
):
    path = write_plan(checkpoints[False], tmp_path / "plan.json", f"--workers 2 {flags}")
    assert ranks(2).run(follows, path) == [(Plan.load(path), *expected)] * 2


def misfits(path, stale):
    for config, message in [
        ({"hidden_size": 64}, "another model: its hidden_size is 32"),
        ({"vocab_size": 200}, "another model: its vocab_size is 104"),
        ({"num_hidden_layers": 6}, r"another model: stages\[1\].modules"),
        ({"num_hidden_layers": 4}, r"another model: stages\[1\].modules"),
    ]:
        with pytest.raises(FlashPipeError, match=message):
            accelerator_for(partition=path).prepare(tiny_model(**config))
    for file, plugin, schedule in ((path, {"schedule": "1f1b"}, "1f1b"), (stale, {"schedule": "auto"}, "1f1b")):
        with pytest.warns(UserWarning, match="made for another schedule"):
            plan, name, *_ = follows(file, **plugin)
        assert name == schedule and plan.step_seconds is None


def test_a_plan_for_another_model_is_refused_and_one_for_another_schedule_gives_its_cut(ranks, checkpoints, tmp_path):
    flags = "--workers 2 --partition 3,2 --schedule"
    paths = [write_plan(checkpoints[False], tmp_path / name, f"{flags} {name}") for name in ("gpipe", "pipedream")]
    ranks(2).run(misfits, *paths)


def trained_with_lora(checkpoint, folder):
    args = TrainingArguments(folder, max_steps=3, per_device_train_batch_size=4, use_cpu=True, save_strategy="no")
    cutter = trainer_cutter(prepare_launch(FlashPipePlugin(), use_cpu=True), args)
    cutter.workload = Workload(4, 16)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        model = load_stage(cutter, checkpoint, LoraConfig(r=2, task_type="CAUSAL_LM"), args.seed)
        trainer = FlashPipeTrainer(model, args, train_dataset=rows(), flashpipe=cutter)
        trainer.train()
    trainer.save_model()
    memory = Pipeline.of(model).plan.stages[own_rank()].memory
    assert memory.weights == sum(parameter.nbytes for parameter in model.parameters())
    assert memory.optimizer == 2 * sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    return output.getvalue()


def test_a_run_is_planned_with_its_adapters_and_ends_with_predicted_beside_measured(ranks, checkpoints, tmp_path):
    first, last = ranks(2).run(trained_with_lora, checkpoints[False], tmp_path)
    assert "even split" in first and re.search(r"\| predicted +\| measured", first) and "flashpipe" not in last
    assert Plan.load(tmp_path / "plan.json").basis == "measured"
    assert len(Profile.load(tmp_path / "profile.json").layers) == LAYERS
