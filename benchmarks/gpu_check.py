"""Everything that needs a GPU, within a time limit, into one results file.

It runs offline from the source tree, and needs pytest but not `datasets`.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from hf_flashpipe.doctor import describe_environment

_TESTS = (
    "tests/kernels/test_attention.py",
    "tests/kernels/test_loss.py",
    "tests/models/test_attention.py",
    "tests/runtime/test_embedding.py",
    "tests/training/test_one_card.py",
)
# The attention benchmark goes last: it compiles the most, and keeps its rows so far if it is cut off.
_BENCHMARKS = {
    "training_step": ["--toy", "--layers", "2", "--tokens", "128"],
    "attention": [
        *("--tokens", "96", "--document", "32", "--window", "40", "--heads", "4", "--key_heads", "2", "--rounds", "1"),
        *("--contenders", "eager", "sdpa", "sdpa-flash", "sdpa-cudnn", "flex", "flash-attn"),
    ],
}


def _run_together(commands: Sequence[Sequence[str]], deadline: float, scratch: Path) -> dict[str, Any]:
    """Run Python on each of `commands` at once. Any that outlasts the deadline is killed with its children."""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    start, logs, processes = time.monotonic(), [scratch / f"{index}.log" for index in range(len(commands))], []
    for command, log in zip(commands, logs, strict=True):
        with log.open("w") as file:
            options: dict[str, Any] = {"stdout": file, "stderr": file, "env": environment, "start_new_session": True}
            processes.append(subprocess.Popen([sys.executable, *command], **options))
    timed_out = False
    try:
        for process in processes:
            process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        timed_out = True
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return {
        "passed": all([process.wait() == 0 for process in processes]),  # noqa: C419 (every process must be reaped)
        "timed_out": timed_out,
        "seconds": round(time.monotonic() - start),
        "output": [line for log in logs for line in log.read_text().splitlines()],
    }


def _test_commands() -> list[list[str]]:
    """Most of the tests' time on a GPU is compilation, so they are dealt over the cores."""
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "--disable-warnings"]
    listing = subprocess.run([sys.executable, *pytest, "--collect-only", *_TESTS], capture_output=True, text=True)
    if listing.returncode:
        raise SystemExit(f"The tests could not be collected:\n{listing.stdout}{listing.stderr}")
    tests = [line for line in listing.stdout.splitlines() if "::" in line]
    workers = min(os.cpu_count() or 1, 12)
    return [[*pytest, *tests[worker::workers]] for worker in range(workers)]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-check.json"))
    parser.add_argument("--seconds", type=float, default=560, help="the time limit; the tests may take half of it")
    parser.add_argument("--rehearse", action="store_true", help="toy sizes, and Triton's interpreter without a GPU")
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available() and not arguments.rehearse:
        parser.error("no GPU was found. To try the command on a CPU, add --rehearse")

    start = time.monotonic()
    results: dict[str, Any] = {"environment": describe_environment(), "rehearsal": arguments.rehearse, "steps": {}}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        steps = {"tests": _test_commands()}
        for name, toy in _BENCHMARKS.items():
            sizes = toy if arguments.rehearse else []
            steps[name] = [["-m", f"benchmarks.{name}", "--json", str(scratch / f"{name}.json"), *sizes]]
        for name, commands in steps.items():
            step = _run_together(commands, start + arguments.seconds / (2 if name == "tests" else 1), scratch)
            if (rows := scratch / f"{name}.json").exists():
                step["rows"] = json.loads(rows.read_text())
            results["steps"][name] = step
            arguments.output.write_text(json.dumps(results, indent=1) + "\n", "utf-8")
            verdict = "passed" if step["passed"] else "RAN OUT OF TIME" if step["timed_out"] else "FAILED"
            print(*step["output"], f"== {name}: {verdict} in {step['seconds']} s\n", sep="\n", flush=True)
    print(f"Wrote {arguments.output}")
    return 0 if all(step["passed"] for step in results["steps"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())
