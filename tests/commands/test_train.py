"""The commands, as a user types them."""

import functools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer, OPTConfig

from hf_flashpipe import cli, flash_attention
from tests.ranks import LOOPBACK, free_port
from tests.recipes.runs import read_lines
from tests.tiny import tiny_config

ROOT, BIN = Path(__file__).parents[2], Path(sys.executable).parent


def run(*command, cwd):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK["GLOO_SOCKET_IFNAME"], "CUDA_VISIBLE_DEVICES": ""}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, **options) as process:
        try:
            output, _ = process.communicate(timeout=240)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)  # the launcher then ends its ranks
            raise
    return process.returncode, output


def launch(*options, overrides=(), cwd):
    launcher = [BIN / "accelerate", "launch", *options, "--num_processes", 2, "--main_process_port", free_port()]
    return run(*launcher, ROOT / "scripts/finetune.py", "recipe.yaml", *overrides, cwd=cwd)


@pytest.fixture
def project(tmp_path, checkpoints):
    """A folder with data and a recipe. Each row is 12 tokens long."""
    rows = [{"q": f"say {digit}", "a": "good"} for digit in range(8)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {
        "model": str(checkpoints[True]),
        "data": {"train": "rows.jsonl", "eval": "rows.jsonl", "prompt": "q", "completion": "a"},
        "training": {"output_dir": "out", "per_device_train_batch_size": 4, "learning_rate": 0.02, "logging_steps": 10},
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return tmp_path


def test_the_script_trains_a_model_that_plain_transformers_generates_from(project):
    config = ROOT / "configs/accelerate.yaml"
    status, output = launch("--config_file", config, overrides=["training.max_steps=40"], cwd=project)
    assert status == 0, output
    assert output.count("flashpipe plan") == 1 and "40/40" in output

    out = project / "out"
    lines = read_lines(out / "metrics.jsonl")
    assert [(line["step"], line["tokens"]) for line in lines] == [(step, 10 * 4 * 12) for step in (10, 20, 30, 40)]
    assert all(line["seconds"] > 0 and line["grad_norm"] > 0 and line["loss"] > 0 for line in lines)
    before, after = read_lines(out / "eval_metrics.jsonl")
    assert after["eval_loss"] < before["eval_loss"] / 10
    assert "flashpipe" in ModelCard.load(out / "README.md").data.tags
    assert not [path.name for path in out.glob("*.json") if str(project.parent) in path.read_text()]

    tokenizer, model = AutoTokenizer.from_pretrained(out), AutoModelForCausalLM.from_pretrained(out)
    generated = model.generate(tokenizer("say 3\n", return_tensors="pt").input_ids, max_new_tokens=9)
    assert tokenizer.decode(generated[0]) == "<s>say 3\ngood</s>"


def test_the_demo_shows_the_plan_and_answers_before_and_after(checkpoints, tmp_path):
    status, output = run(
        BIN / "flashpipe", "train", f"model={checkpoints[False]}", "training.max_steps=2", cwd=tmp_path
    )
    assert status == 0, output
    stages = "importing", "starting 2 processes", "checking", "reading the data", "profiling", "loading the weights"
    places = [output.index(f"flashpipe: {stage}") for stage in stages]
    assert places == sorted(places) and places[0] == 0
    assert output.index("| 1 ") < output.index("Before:") < output.index("After:")


def test_the_command_speaks_before_it_imports_the_package(tmp_path):
    code = "import sys, flashpipe_command; sys.modules['hf_flashpipe'] = None; flashpipe_command.main()"
    _, output = run(sys.executable, "-c", code, "train", cwd=tmp_path)
    assert output.startswith("flashpipe: importing") and "import of hf_flashpipe halted" in output


def test_the_doctor_passes_right_kernels_and_fails_wrong_ones(monkeypatch, capsys):
    assert cli.main(["doctor"]) == 0
    assert capsys.readouterr().out.count(" ok\n") == 8
    monkeypatch.setattr("hf_flashpipe.commands.doctor.flash_attention", functools.partial(flash_attention, scale=0.1))
    assert cli.main(["doctor"]) == 1
    assert capsys.readouterr().out.count(" FAILED\n") == 8


@pytest.mark.exhaustive
def test_a_launch_that_silently_gave_one_process_stops(project):
    status, output = launch("--cpu", cwd=project)
    assert status != 0 and "started only one" in output and "--config_file configs/accelerate.yaml" in output
    assert not (project / "out").exists()


@pytest.mark.exhaustive
def test_two_processes_print_one_message_and_no_traceback(project):
    tiny_config(num_hidden_layers=1).save_pretrained(project / "shallow")
    status, output = run(BIN / "flashpipe", "train", "recipe.yaml", "--num_processes", 2, "model=shallow", cwd=project)
    assert status == 1 and output.count("flashpipe: error: 2 stages were asked for") == 1 and "Traceback" not in output


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("flashpipe.num_stages=2", "num_stages is 2, but 1 process was started. Launch with --num_processes 2"),
        ("training.max_step=1", "Unknown key training.max_step. Did you mean training.max_steps?"),
        ("training.lr_scheduler_type=wobbly", "wobbly"),
        ("data.eval=absent.jsonl", "data.eval is absent.jsonl, but there is no such file"),
        ("data.prompt=question", "no such column. Set it to one of: 'q', 'a'"),
        ("model=skips-layers", "can't be cut into stages"),
        ("model=config-only", "tokenizer"),
        ("training.output_dir=rows.jsonl", "Can't create training.output_dir"),
    ],
)
def test_a_mistake_stops_the_run_before_any_weights_load(override, message, project, monkeypatch, capsys):
    OPTConfig(layerdrop=0.1).save_pretrained(project / "skips-layers")
    tiny_config().save_pretrained(project / "config-only")
    monkeypatch.chdir(project)
    monkeypatch.setattr("hf_flashpipe.pipeline.cutter.Cutter.load", lambda *_: pytest.fail("weights were loaded"))
    assert cli.main(["train", "recipe.yaml", override, "--num_processes", "1"]) == 1
    [error] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("flashpipe: error: ")]
    assert message in error
