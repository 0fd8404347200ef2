"""One GRPO script under `flashpipe launch` and under DDP: its rewards, its speed and its memory."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from hf_flashpipe.reports.tables import format_table

_SCRIPT = Path(__file__).with_name("grpo_script.py")
_LAUNCHERS = {
    "flashpipe": ("flashpipe", "launch", "--num_processes"),
    "DDP": ("torchrun", "--standalone", "--nproc-per-node"),
}
_STEPS_IN_A_MEAN = 5


def _run(name: str, arguments: argparse.Namespace, folder: Path) -> dict[str, Any]:
    program, *flags = _LAUNCHERS[name]
    command = [Path(sys.executable).with_name(program), *flags, arguments.processes, _SCRIPT]
    command += [arguments.model, arguments.steps, folder / name]
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return dict(json.loads((folder / name / "run.json").read_text()))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--processes", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--out", type=Path, help="a folder to keep both results in")
    arguments = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        runs = {name: _run(name, arguments, arguments.out or Path(folder)) for name in _LAUNCHERS}

    rewards = {name: [entry["reward"] for entry in run["log"]] for name, run in runs.items()}
    means = [
        (f"{start + 1}-{start + len(parts[0])}", *(f"{statistics.fmean(part):.3f}" for part in parts))
        for start in range(0, arguments.steps, _STEPS_IN_A_MEAN)
        if (parts := [own[start : start + _STEPS_IN_A_MEAN] for own in rewards.values()])
    ]
    print(format_table(("steps", *(f"reward, {name}" for name in runs)), means), end="\n\n")
    seconds = {name: statistics.median(entry["step_time"] for entry in run["log"]) for name, run in runs.items()}
    rows = [
        (name, f"{own:.2f}", f"{own / seconds['flashpipe']:.2f}", f"{runs[name]['peak_bytes'] / 1e9:.2f}")
        for name, own in seconds.items()
    ]
    print(format_table(("contender", "median seconds a step", "our speed / its", "peak GB"), rows))
    same = next((step for step, pair in enumerate(zip(*rewards.values(), strict=True)) if pair[0] != pair[1]), None)
    print(f"The rewards are equal in the first {arguments.steps if same is None else same} of {arguments.steps} steps.")
    return int(same == 0)


if __name__ == "__main__":
    sys.exit(main())
