"""The Slurm example, with both of its machines on this one."""

import os
import re
import signal
import subprocess
import time

import pytest
import yaml
from safetensors.torch import load_file

from tests.commands.test_train import BIN, ROOT, run
from tests.ranks import LOOPBACK, free_port
from tests.recipes.runs import read_lines, recipe_in, run_on

pytestmark = pytest.mark.exhaustive

# Each machine gets a token cache of its own: only the output folder is shared.
SRUN = """#!/usr/bin/env bash
[ "$2" = --cpus-per-task=3 ] || exit 9
shift 2
trap 'kill $(jobs -p)' TERM
for node in 0 1; do
    SLURM_NODEID=$node HF_DATASETS_CACHE=$(dirname "$0")/cache-$node "$@" &
    launchers+=($!)
done
wait "${launchers[0]}" && wait "${launchers[1]}"
"""


@pytest.fixture
def recipe(checkpoints, tmp_path, monkeypatch):
    """Inside a job of two machines."""
    for name, script in {"srun": SRUN, "scontrol": "#!/bin/sh\necho 127.0.0.1\necho second\n"}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_NODELIST": "both", "SLURM_NNODES": 2, "SLURM_GPUS_ON_NODE": 1, "SLURM_CPUS_PER_TASK": 3}
    job |= {"MASTER_PORT": free_port(), "OMP_NUM_THREADS": 1, "PATH": f"{tmp_path}:{BIN}:{os.environ['PATH']}"}
    for name, value in (job | LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""}).items():
        monkeypatch.setenv(name, str(value))
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe_in(tmp_path, checkpoints[True]).content))
    return tmp_path / "recipe.yaml"


def test_the_signal_before_the_time_limit_saves_a_checkpoint(recipe, tmp_path):
    script, metrics = ROOT / "configs/slurm.sh", tmp_path / "out/metrics.jsonl"
    [name] = re.findall(r"^#SBATCH --signal=B:(\w+)@\d+$", script.read_text(), re.MULTILINE)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen([script, recipe, "training.max_steps=100000"], cwd=ROOT, **options) as job:
        try:
            deadline = time.monotonic() + 180
            while job.poll() is None and time.monotonic() < deadline and not (metrics.exists() and metrics.read_text()):
                time.sleep(0.1)
            job.send_signal(signal.Signals[f"SIG{name}"])
            output, _ = job.communicate(timeout=60)
        except subprocess.TimeoutExpired:
            os.killpg(job.pid, signal.SIGTERM)
            raise
    [checkpoint] = (tmp_path / "out").glob("checkpoint-*")
    assert job.returncode != 0 and f"Resume from {checkpoint.name}" in output
    assert "death signal" not in output  # a launcher that was signalled would have given the save 30 s at most


def test_two_launches_with_machine_ranks_0_and_1_give_the_result_of_one(
    recipe, ranks, checkpoints, tmp_path, monkeypatch
):
    two = tmp_path / "two"
    status, output = run("configs/slurm.sh", recipe, f"training.output_dir={two}", cwd=ROOT)
    assert status == 0, output
    assert all(list((tmp_path / f"cache-{node}").rglob("*.arrow")) for node in (0, 1))

    monkeypatch.undo()
    one = run_on(ranks(2), tmp_path, checkpoints[True])
    losses = [[(line["loss"], line["grad_norm"]) for line in read_lines(out / "metrics.jsonl")] for out in (one, two)]
    assert losses[0] == losses[1] and len(losses[0]) == 4
    for shard in ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"):
        ours, expected = load_file(two / shard), load_file(one / shard)
        assert ours.keys() == expected.keys() and all(ours[name].equal(expected[name]) for name in expected)
