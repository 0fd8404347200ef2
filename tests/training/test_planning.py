"""The planner inside real processes."""

import contextlib
import io
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
from peft import LoraConfig
from transformers import TrainingArguments

from benchmarks.measure import peak_bytes
from hf_flashpipe import FlashPipeError, FlashPipePlugin, FlashPipeTrainer
from hf_flashpipe.cli import main
from hf_flashpipe.models.profiling import ModelProfiler
from hf_flashpipe.planner.plan import Plan
from hf_flashpipe.planner.profile import Layer, Profile, Workload
from hf_flashpipe.runtime.ranks import own_rank
from hf_flashpipe.training.pipeline import Pipeline
from hf_flashpipe.training.planning import layer_counts
from hf_flashpipe.training.stages import join_processes, load_stage
from hf_flashpipe.training.survey import survey
from tests.tiny import LAYERS, ragged_batch, rows, tiny_model
from tests.training.pipelines import accelerator_for, assert_same_step, stage_and_whole


def one_layer(milliseconds):
    return Profile((Layer("a", milliseconds[own_rank()], 0, 1, 1),))


def surveyed(measure, subject=None):
    cluster = survey(measure, subject, lambda: [1] * 3, torch.device("cpu"))
    return [profile.layers[0].forward_ms for profile in cluster.profiles], cluster.links


def placed(places):
    return mock.patch("hf_flashpipe.training.survey.locate_device", lambda _: places[own_rank()])


def pooled(places, measurements):
    accelerator_for()  # which joins the processes
    profiles = map(one_layer, measurements)
    with placed(places):
        times, _ = surveyed(lambda: next(profiles))
    assert not list(profiles)
    return times


@pytest.mark.parametrize(
    ("places", "measurements", "times"),
    [
        pytest.param("abc", [[10, 11, 12]], [11, 11, 11], id="noise"),
        pytest.param("abc", [[10, 11, 20], [10, 11, 21]], [10.5, 10.5, 20], id="a slow device"),
        pytest.param("abc", [[10, 11, 20], [30, 11, 12]], [11, 11, 11], id="slow spells"),
        pytest.param("aaa", [[10, 12, 20]], [14, 14, 14], id="one shared device"),
        pytest.param("aba", [[10, 30, 20]] * 2, [15, 30, 15], id="a shared device and a slow one"),
    ],
)
def test_like_devices_are_unequal_only_if_they_are_apart_and_differ_twice(places, measurements, times, ranks):
    assert ranks(3).run(pooled, places, measurements) == [times] * 3


def surveys(folder):
    measured = []

    def measure():
        measured.append(True)
        return one_layer([10, 11, 12])

    def times(subject):
        return surveyed(measure, subject)

    accelerator = accelerator_for()
    with mock.patch.dict(os.environ, FLASHPIPE_CACHE=str(folder)):
        first = times("model")
        assert times("model") == first and len(measured) == 1
        times("another model")
        with mock.patch.dict(os.environ, {"FLASHPIPE_BACKEND": "torch"} if own_rank() == 2 else {}):
            times("model")
        assert len(measured) == 3
        if accelerator.is_main_process:
            for path in folder.iterdir():
                path.write_text("{")
        assert times("model")[0] == first[0] and len(measured) == 4
    return first


def test_a_survey_is_kept_until_something_that_it_depends_on_changes(ranks, tmp_path):
    (times, links), *others = ranks(3).run(surveys, tmp_path)
    assert times == [11] * 3 and others == [(times, links)] * 2
    assert len(links) == 2 and all(link.bandwidth > 0 and link.latency > 0 for link in links)


@contextlib.contextmanager
def slowed(factor):
    """The real profile's sizes, with times that don't depend on this machine."""
    stock = ModelProfiler.measure

    def timed(profile):
        costs = {"forward_ms": factor * profile.tokens, "backward_ms": 2 * factor * profile.tokens}
        layers = (replace(layer, **costs, weight_backward_ms=factor * profile.tokens) for layer in profile.layers)
        return replace(profile, layers=tuple(layers), longer=tuple(map(timed, profile.longer)))

    with mock.patch.object(ModelProfiler, "measure", lambda profiler: timed(stock(profiler))):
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
    assert plan == other and layer_counts(plan, 8) == (2, 6)


def test_each_auto_is_settled_and_the_gradients_stay_those_of_one_batch(ranks):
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
    return Pipeline.of(stage).plan.stages[own_rank()].peak_bytes, measured


@pytest.mark.parametrize(
    "plugin", [{}, {"recompute": "selective"}, {"recompute": "layer"}, {"schedule": "zero_bubble_v"}]
)
def test_predicted_peak_memory_is_within_a_tenth_of_the_real_one(plugin, ranks):
    for predicted, measured in ranks(2).run(predicted_and_measured_peak, **plugin):
        assert predicted == pytest.approx(measured, rel=0.1)


def test_a_lone_micro_batch_is_not_charged_a_second_embedding_gradient(ranks):
    for predicted, measured in ranks(2).run(predicted_and_measured_peak, rows=1, vocabulary=8192, partition=[1, 7]):
        assert predicted == pytest.approx(measured, rel=0.1)


def recomputed_by_length():
    stage, whole = stage_and_whole(accelerator_for(num_microbatches=4, device_memory=8_000_000), **WIDE)
    [own], counts = Pipeline.of(stage).cut.stages.values(), []
    for length in (8, 100, 176):
        assert_same_step(stage, whole, ragged_batch([length] * 4, unlabelled=()))
        counts.append((own.recomputed_layers, own.selective_layers))
        stage.zero_grad(), whole.zero_grad()
    with pytest.warns(UserWarning, match="predicted to be .* over its memory"):
        stage(**ragged_batch([600] * 4))
    return counts


def test_auto_recomputes_what_each_batch_needs_and_warns_if_that_is_not_enough(ranks):
    (short, middling, long), (short_last, _, long_last) = ranks(2).run(recomputed_by_length)
    assert short == short_last == (0, 0) and middling[0] == 0 < middling[1]
    assert 4 > long[0] > long_last[0] and sum(long) == 4


def micro_batches_by_size():
    accelerator = accelerator_for()
    accelerator.cutter.workload = Workload(8, 16)
    with slowed(100):
        tuner = Pipeline.of(accelerator.prepare(tiny_model())).tuner
    return [tuner.count_microbatches(documents, 16 * documents) for documents in (8, 9, 32, 3)]


def test_the_micro_batches_are_planned_again_for_a_batch_of_another_size(ranks):
    assert ranks(2).run(micro_batches_by_size) == [[8, 8, 32, 3]] * 2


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
    return pipeline.plan, pipeline.arrangement.schedule.name, pipeline.dealer.count(99, 999), accelerator.num_pipelines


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
    plugin = FlashPipePlugin()
    args = TrainingArguments(folder, max_steps=3, per_device_train_batch_size=4, use_cpu=True, save_strategy="no")
    join_processes(args, plugin)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        model = load_stage(checkpoint, args, plugin, Workload(4, 16), LoraConfig(r=2, task_type="CAUSAL_LM"))
        trainer = FlashPipeTrainer(model, args, train_dataset=rows(), flashpipe=plugin)
        trainer.train()
    trainer.save_model()
    memory = Pipeline.of(model).plan.stages[own_rank()].memory
    assert memory.weights == sum(parameter.nbytes for parameter in model.parameters())
    assert memory.optimizer == 2 * sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    return output.getvalue()


def test_a_run_is_planned_with_its_adapters_and_ends_with_predicted_beside_measured(ranks, checkpoints, tmp_path):
    first, last = ranks(2).run(trained_with_lora, checkpoints[False], tmp_path)
    assert "even split" in first and "| predicted | measured" in first and "flashpipe" not in last
    assert Plan.load(tmp_path / "plan.json").basis == "measured"
    assert len(Profile.load(tmp_path / "profile.json").layers) == LAYERS
