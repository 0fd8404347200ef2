"""The Slurm example, with both of its machines on this one."""

import os

import yaml
from safetensors.torch import load_file

from tests.ranks import free_port
from tests.test_commands import BIN, ROOT, run
from tests.training.runs import read_lines, recipe_in, run_on

# Each machine gets a token cache of its own: only the output folder is shared.
SRUN = """#!/usr/bin/env bash
shift
trap 'kill $(jobs -p)' TERM
for node in 0 1; do
    SLURM_NODEID=$node HF_DATASETS_CACHE=$(dirname "$0")/cache-$node "$@" &
    launchers+=($!)
done
wait "${launchers[0]}" && wait "${launchers[1]}"
"""


def test_two_launches_with_machine_ranks_0_and_1_give_the_result_of_one(ranks, checkpoints, tmp_path, monkeypatch):
    for name, script in {"srun": SRUN, "scontrol": "#!/bin/sh\necho 127.0.0.1\necho second\n"}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_NODELIST": "both", "SLURM_NNODES": 2, "SLURM_GPUS_ON_NODE": 1, "MASTER_PORT": free_port()}
    for name, value in (job | {"OMP_NUM_THREADS": 1, "PATH": f"{tmp_path}:{BIN}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, str(value))
    recipe, two = tmp_path / "recipe.yaml", tmp_path / "two"
    recipe.write_text(yaml.safe_dump(recipe_in(tmp_path, checkpoints[True]).content))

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
