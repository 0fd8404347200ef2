"""A resumed run is the run that was never broken."""

import json
import os
import pickle
import random
import shutil
import signal
import zlib
from pathlib import Path

import pytest
import torch
from accelerate import DataLoaderConfiguration
from accelerate.utils import ProjectConfiguration
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, TrainerCallback, TrainingArguments, default_data_collator

from hf_flashpipe import FlashPipeError, FlashPipePlugin, FlashPipeTrainer
from hf_flashpipe.checkpoints.atomic_folder import MANIFEST
from tests.pipelines import accelerator_for, with_lora
from tests.tiny import assert_same_weights, ragged_batch, rows, tiny_model

# Saved by the first release, after two steps of `version_1_run`, with the next two losses. Users keep such files.
VERSION_1 = Path(__file__).parent / "checkpoint_version_1.zip"


class SigtermAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step + 1 == self.step and args.process_index == args.world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)


def train(folder, resume=None, *, plugin=None, lora=None, dropout=0.2, sigterm_at=None, callbacks=(), **options):
    defaults = {"per_device_train_batch_size": 4, "save_steps": 4, "max_steps": 9, "learning_rate": 0.01}
    args = TrainingArguments(folder, logging_steps=1, disable_tqdm=True, **defaults | {"adam_epsilon": 1e-4} | options)
    model = (
        with_lora(lora_dropout=dropout, **lora)
        if lora
        else tiny_model(tie_word_embeddings=True, attention_dropout=dropout)
    )
    plugin = FlashPipePlugin(**{"partition": "even", "num_microbatches": 2} | (plugin or {}))
    trainer = FlashPipeTrainer(model, args, train_dataset=rows(), eval_dataset=rows(3), flashpipe=plugin)
    for callback in (SigtermAt(sigterm_at), *callbacks):
        trainer.add_callback(callback)
    try:
        trainer.train(resume)
    except SystemExit as stop:
        return stop.code, trainer.state.global_step
    trainer.save_model()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def weight_bytes(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


@pytest.mark.parametrize(
    ("processes", "settings"),
    [
        pytest.param(1, {}, marks=pytest.mark.exhaustive),
        (3, {"gradient_accumulation_steps": 2}),
        (2, {"plugin": {"schedule": "zero_bubble_v"}, "lora": {"lora_alpha": 8}, "save_steps": 3}),  # at an epoch's end
        (2, {"lora": {"layers_to_transform": [4]}}),  # the first stage has nothing to train
        (2, {"plugin": {"schedule": "pipedream"}, "lora": {"layers_to_transform": [4]}}),
        pytest.param(3, {"plugin": {"schedule": "pipedream"}}, marks=pytest.mark.exhaustive),
        (4, {"plugin": {"num_stages": 2, "schedule": "pipedream_2bw"}, "per_device_train_batch_size": 2}),
    ],
    ids=str,
)
@pytest.mark.sample(2)
def test_on_the_same_layout_it_is_equal_bit_for_bit(processes, settings, ranks, tmp_path):
    unbroken = ranks(processes).run(train, tmp_path / "a", **settings)
    checkpoint = tmp_path / "a" / f"checkpoint-{settings.get('save_steps', 4)}"
    resumed = ranks(processes).run(train, tmp_path / "b", str(checkpoint), **settings)
    assert weight_bytes(tmp_path / "a") == weight_bytes(tmp_path / "b") != weight_bytes(checkpoint)
    if "pipedream" not in str(settings):
        assert resumed == unbroken


@pytest.fixture(scope="module")
def finished(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    ranks(2).run(train, folder, dropout=0)
    return folder


@pytest.mark.parametrize(
    ("processes", "settings"),
    [
        (1, {}),
        (3, {"plugin": {"partition": [1, 1, 3], "schedule": "zero_bubble"}}),
        (4, {"plugin": {"replicas": [3, 1]}}),
        (4, {"plugin": {"num_stages": 2}, "per_device_train_batch_size": 2}),
    ],
    ids=str,
)
@pytest.mark.sample(2)
def test_it_resumes_on_other_stages_and_replicas(processes, settings, finished, ranks, tmp_path):
    ranks(processes).run(train, tmp_path, str(finished / "checkpoint-4"), dropout=0, **settings)
    assert_same_weights(*(AutoModelForCausalLM.from_pretrained(folder) for folder in (tmp_path, finished)))


def test_with_another_batch_size_it_goes_on_from_the_same_row(finished, ranks, tmp_path):
    resume = str(finished / "checkpoint-4")  # after 16 rows
    ranks(2).run(train, tmp_path, resume, dropout=0, per_device_train_batch_size=2, max_steps=12)
    assert json.loads((tmp_path / "checkpoint-8/trainer_state.json").read_text())["epoch"] == (16 + 4 * 2) / 12


class RetunesAfterStep4(TrainerCallback):
    def on_step_begin(self, args, state, control, optimizer, **_):
        for group, decay in zip(optimizer.param_groups, (0.3, 0), strict=True) if state.global_step >= 4 else ():
            group.update(lr=0.05 * ((9 - state.global_step) / 9), weight_decay=decay, betas=(0.5, 0.999), eps=1e-3)


def test_new_optimizer_settings_take_effect(finished, ranks, tmp_path):
    new = {"learning_rate": 0.05, "weight_decay": 0.3, "adam_beta1": 0.5, "adam_epsilon": 1e-3}
    ranks(2).run(train, tmp_path / "by hand", dropout=0, callbacks=[RetunesAfterStep4])
    ranks(2).run(train, tmp_path / "resumed", str(finished / "checkpoint-4"), dropout=0, **new)
    assert weight_bytes(tmp_path / "resumed") == weight_bytes(tmp_path / "by hand") != weight_bytes(finished)


def test_a_finished_run_makes_no_further_step(finished, ranks, tmp_path):
    assert len(ranks(2).run(train, tmp_path, str(finished / "checkpoint-4"), dropout=0, max_steps=4)[0]) == 4
    assert weight_bytes(tmp_path) == weight_bytes(finished / "checkpoint-4")


@pytest.mark.parametrize(("schedule", "step"), [("1f1b", 2), ("pipedream", 4)])
def test_sigterm_on_one_rank_saves_and_ends_all(schedule, step, ranks, tmp_path):
    settings = {"plugin": {"schedule": schedule}, "save_only_model": True}
    assert ranks(3).run(train, tmp_path, sigterm_at=2, save_strategy="no", **settings) == [(143, step)] * 3
    assert len(ranks(3).run(train, tmp_path, True, **settings)[0]) == 9


def test_the_best_model_comes_back_at_the_end(ranks, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 4, "metric_for_best_model": "loss", "greater_is_better": True}
    ranks(2).run(train, tmp_path, load_best_model_at_end=True, save_only_model=True, save_total_limit=1, **options)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-4"]  # its loss is the greatest
    assert weight_bytes(tmp_path) == weight_bytes(tmp_path / "checkpoint-4")


class Intruder:
    def __reduce__(self):
        return print, ("unpickled",)


def forge_the_index(folder):
    forged, manifest = pickle.dumps(Intruder()), json.loads((folder / MANIFEST).read_text())
    (folder / ".metadata").write_bytes(forged)
    manifest["files"][".metadata"] = {"bytes": len(forged), "crc32": zlib.crc32(forged)}
    (folder / MANIFEST).write_text(json.dumps(manifest))


def flip_a_bit(folder):
    content = bytearray((folder / "__1_0.distcp").read_bytes())
    content[len(content) // 2] ^= 1
    (folder / "__1_0.distcp").write_bytes(content)


def refused(folder, message, **settings):
    with pytest.raises(FlashPipeError, match=message):
        train(folder / "out", str(folder / "checkpoint-4"), **settings)


@pytest.mark.parametrize(
    ("damage", "settings", "message"),
    [
        (flip_a_bit, {}, "checkpoint-4 is damaged: __1_0.distcp is not as it was written"),
        (lambda folder: (folder / "trainer_state.json").unlink(), {}, "damaged: trainer_state.json is missing"),
        (lambda folder: (folder / MANIFEST).unlink(), {}, "checkpoint-4 has no .* partial"),
        (lambda folder: (folder / MANIFEST).write_text('{"format_version": 2}'), {}, "format_version 2.*Upgrade"),
        (shutil.rmtree, {}, "no checkpoint"),
        (forge_the_index, {}, "would run builtins.print"),
        (lambda _: None, {"optim": "sgd"}, "holds the state of AdamW.*this run has SGD"),
        (lambda _: None, {"lr_scheduler_type": "greedy", "eval_strategy": "steps"}, "scheduler changed from"),
        (lambda _: None, {"lora": {"lora_alpha": 8}}, "absent.*Resume with the model and adapters"),
    ],
)
def test_a_damaged_or_foreign_checkpoint_is_refused_by_name(damage, settings, message, finished, ranks, tmp_path):
    damage(Path(shutil.copytree(finished / "checkpoint-4", tmp_path / "checkpoint-4")))
    ranks(2).run(refused, tmp_path, message, **settings)


class Tally:
    def __init__(self):
        self.draws = []

    def state_dict(self):
        return {"draws": self.draws}

    def load_state_dict(self, state):
        self.draws = state["draws"]


def own_loop(folder, resume):
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1, iteration=9 * resume)
    loading = DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = accelerator_for(accelerate={"project_config": project, "dataloader_config": loading})
    model, tally = tiny_model(attention_dropout=0.2).train(), Tally()
    random.seed(resume)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    loader = DataLoader(rows(), batch_size=2, collate_fn=default_data_collator, generator=torch.Generator())
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    accelerator.register_for_checkpointing(tally)
    if resume:
        accelerator.load_state()
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        tally.draws.append(random.random())
        if len(tally.draws) in (1, 3):
            accelerator.save_state()
    return tally.draws, [parameter.tolist() for parameter in model.parameters()]


def test_an_own_loop_resumes_with_its_loader_and_registered_objects(ranks, tmp_path):
    unbroken = ranks(2).run(own_loop, tmp_path, False)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["checkpoint_1"]
    assert ranks(2).run(own_loop, tmp_path, True) == unbroken


def version_1_run(load=None, save=None):
    accelerator = accelerator_for()
    model = tiny_model(seed=bool(load), num_hidden_layers=2, hidden_size=4, intermediate_size=4, head_dim=2)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4))
    if load:
        accelerator.load_state(load)
    losses = []
    for seed in range(2 if load else 0, 4):
        losses.append(model(**ragged_batch(seed=seed)).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        if save and seed < 2:
            accelerator.save_state(save)  # the second replaces the first
    return [loss.item() for loss in losses[-2:]]


def test_saving_again_replaces_the_state_and_nothing_else(ranks, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    unbroken = ranks(2).run(version_1_run, save=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["flashpipe_state", "notes.txt"]
    (tmp_path / "flashpipe_state").rename(tmp_path / ".flashpipe_state.replaced")  # as if killed between two renames
    assert ranks(2).run(version_1_run, load=tmp_path) == unbroken


def test_a_version_1_checkpoint_opens_whole(ranks, tmp_path):
    shutil.unpack_archive(VERSION_1, tmp_path)
    expected = pytest.approx(json.loads((tmp_path / "losses.json").read_text()), rel=1e-5)
    assert ranks(2).run(version_1_run, load=tmp_path) == [expected] * 2


def version_1_trainer(folder, resume=None):
    model = tiny_model(seed=bool(resume), num_hidden_layers=2, hidden_size=4, intermediate_size=4, head_dim=2)
    options = {"per_device_train_batch_size": 4, "learning_rate": 0.01, "adam_epsilon": 1e-4, "disable_tqdm": True}
    args = TrainingArguments(folder, max_steps=4, save_steps=2, logging_steps=1, **options)
    trainer = FlashPipeTrainer(model, args, train_dataset=rows(), flashpipe=FlashPipePlugin(partition="even"))
    trainer.train(resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_so_does_a_trainer_s_which_has_no_record_of_its_run(ranks, tmp_path):
    shutil.unpack_archive(VERSION_1.with_name("trainer_version_1.zip"), tmp_path)
    expected = pytest.approx(json.loads((tmp_path / "losses.json").read_text()), rel=1e-5)
    assert ranks(2).run(version_1_trainer, tmp_path, True) == [expected] * 2
