"""Signals to a real `flashpipe train` or `flashpipe launch`, and to its ranks."""

import contextlib
import os
import signal
import subprocess
import time

import psutil
import pytest
import yaml

from hf_flashpipe.checkpoints.series import Series
from tests.commands.test_train import BIN
from tests.ranks import LOOPBACK
from tests.recipes.runs import recipe_in
from tests.sweeps import sampled

SCRIPT = """
import sys
from pathlib import Path
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

class Progress(TrainerCallback):
    def on_step_end(self, *_, **__):
        Path("out/metrics.jsonl").write_text("{}")

rows = [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}] * 8
args = TrainingArguments("out", max_steps=100_000, save_strategy="no", use_cpu=True)
Trainer(AutoModelForCausalLM.from_pretrained(sys.argv[1]), args, train_dataset=rows, callbacks=[Progress]).train()
"""


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextlib.contextmanager
def launched(folder, model, phase, *overrides, subcommand="train"):
    """Yields the launcher and its ranks, while they import or once they train."""
    recipe = recipe_in(folder, model, "training.max_steps=100000", *overrides)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe.content))
    (folder / "script.py").write_text(SCRIPT)
    environment, metrics = os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""}, folder / "out/metrics.jsonl"
    job = ["recipe.yaml"] if subcommand == "train" else ["script.py", model]
    command, ranks = [BIN / "flashpipe", subcommand, "--num_processes", "2", *job], []
    with (folder / "log").open("w") as log:
        launcher = psutil.Popen(command, cwd=folder, env=environment, stdout=log, stderr=subprocess.STDOUT)
    try:
        wait_for(lambda: sum("RANK" in child.environ() for child in launcher.children()) == 2)
        ranks = sorted(launcher.children(), key=lambda rank: rank.environ()["RANK"])
        wait_for(lambda: phase == "imports" or (metrics.exists() and metrics.read_text()))
        yield launcher, ranks
    finally:
        for process in (launcher, *ranks):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.mark.parametrize(
    ("phase", "name", "hearer"),
    sampled(
        [(phase, name, "launcher") for phase in ("imports", "steps") for name in ("SIGTERM", "SIGINT")]
        + [("imports", "SIGTERM", "rank"), ("steps", "SIGTERM", "rank"), ("steps", "SIGINT", "rank")],
        [("imports", "SIGINT", "launcher")],
    ),
)
def test_the_command_exits_with_the_signal_s_status(phase, name, hearer, checkpoints, tmp_path):
    with launched(tmp_path, checkpoints[True], phase) as (launcher, ranks):
        (launcher if hearer == "launcher" else ranks[1]).send_signal(signal.Signals[name])
        assert launcher.wait(60) == 128 + signal.Signals[name] and all(map(has_ended, ranks))
    said = (tmp_path / "log").read_text()
    assert "Traceback" not in said, said
    assert said.count("Resume from checkpoint-") == len(Series(tmp_path / "out").sequences()) == (phase == "steps")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("subcommand", "phase"), [("train", "imports"), ("train", "steps"), ("launch", "steps")])
def test_the_ranks_end_when_their_launcher_is_killed(subcommand, phase, checkpoints, tmp_path):
    with launched(tmp_path, checkpoints[True], phase, subcommand=subcommand) as (launcher, ranks):
        launcher.kill()
        wait_for(lambda: all(map(has_ended, ranks)), 60)
    said = (tmp_path / "log").read_text()
    assert "its launcher has gone" in said and "Traceback" not in said and "could not be rescued" not in said, said
    assert len(Series(tmp_path / "out").sequences()) == (phase == "steps")


@pytest.mark.exhaustive
def test_a_rank_that_stops_before_it_has_joined_is_named(checkpoints, tmp_path):
    with launched(tmp_path, checkpoints[True], "imports", "flashpipe.timeout_seconds=2") as (launcher, ranks):
        ranks[1].suspend()
        assert launcher.wait(90) == 1
    assert "rank 1 has not answered for 2 s" in (tmp_path / "log").read_text()
