"""Everything that needs a GPU, most valuable first, within a time limit, into one results file.

It runs offline from the source tree, and needs pytest but not `datasets`. A missed target is only reported.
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

from hf_flashpipe.commands.doctor import describe_environment

_PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "--disable-warnings"]
_KERNEL_TESTS = (
    "tests/kernels/test_attention.py",
    "tests/kernels/test_candidates.py",
    "tests/kernels/test_loss.py",
    "tests/kernels/test_slice_attention.py",
    "tests/models/test_attention.py",
    "tests/runtime/layers/test_fused_lora.py",
    "tests/runtime/layers/test_embedding.py",
    "tests/distributed/test_gpus.py",
)
_PROBE_SECONDS = 40
_REHEARSED_SHARE = 6  # the interpreter is slow, so a rehearsal runs one test in so many
# The share of the time limit by which each step must end. What one leaves over, the next has.
_DEADLINES = {
    "kernels": 0.22,
    "nccl": 0.28,
    "schedules": 0.38,
    "model": 0.43,
    "recipe": 0.56,
    "long_row": 0.69,
    "speed": 0.83,
    "attention": 0.94,
    "specialised": 1,
}


def _run_together(
    commands: Sequence[Sequence[str]], deadline: float, scratch: Path, **variables: str
) -> dict[str, Any]:
    """Run Python on each of `commands` at once. Any that outlasts the deadline is killed with its children."""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", **variables}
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


def _kernel_tests(rehearse: bool) -> list[list[str]]:
    """Most of their time on a GPU is compilation, so they are dealt over the cores."""
    command = [sys.executable, *_PYTEST, "--collect-only", *_KERNEL_TESTS]
    listing = subprocess.run(command, capture_output=True, text=True)
    if listing.returncode:
        raise SystemExit(f"The tests could not be collected:\n{listing.stdout}{listing.stderr}")
    tests = [line for line in listing.stdout.splitlines() if "::" in line][:: _REHEARSED_SHARE if rehearse else 1]
    workers = min(os.cpu_count() or 1, 12)
    return [[*_PYTEST, *tests[worker::workers]] for worker in range(workers)]


class _Check:
    def __init__(self, output: Path, seconds: float, rehearse: bool, scratch: Path) -> None:
        self.output, self.seconds, self.rehearse, self.scratch = output, seconds, rehearse, scratch
        self.start, self.steps = time.monotonic(), dict[str, dict[str, Any]]()
        self.results = {"environment": describe_environment(), "rehearsal": rehearse, "steps": self.steps}

    def run(self) -> bool:
        model = str(self.scratch / "model")
        self._step("kernels", _kernel_tests(self.rehearse))
        shares = self._step("nccl", [["-m", "benchmarks.shared_card"]], needed=False)
        backend = self.results["backend"] = "nccl" if shares else "gloo"
        print(f"Ranks that share the card are joined by {backend}." + " NCCL itself goes untested." * (not shares))
        self._step("schedules", [[*_PYTEST, "tests/pipeline/test_one_card.py"]], ONE_CARD_BACKEND=backend)
        self._step("model", [["-m", "benchmarks.random_llama", model, *["--toy"] * self.rehearse]])
        toy = "data.max_length=64 training.per_device_train_batch_size=4"
        self._benchmark("recipe", ["lora_recipe", model, "--backend", backend], toy)
        long_row = ["data.max_length=32768", "training.per_device_train_batch_size=1"]
        self._benchmark("long_row", ["lora_recipe", model, "--backend", backend, *long_row], "data.max_length=1024")
        self._benchmark("speed", ["lora_speed", model], "--tokens 64")
        attention = ["attention", "--tokens", "8192", "--cases", "dense"]
        contenders = ["sdpa", "sdpa-flash", "sdpa-cudnn", "varlen", "flex", "flash-attn", "split", "atomic"]
        toy = "--tokens 128 --document 32 --heads 4 --key_heads 2 --rounds 1"
        interpreter = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
        self._benchmark("attention", [*attention, "packed", "--contenders", *contenders], toy, **interpreter)
        # Last, as warps that wait for each other could hang the card.
        self._benchmark("specialised", [*attention, "--contenders", "split", "specialised"], toy, **interpreter)
        return all(step["passed"] for step in self.steps.values() if step["needed"])

    def _benchmark(self, name: str, command: Sequence[str], toy: str, **variables: Any) -> None:
        module, *options = command
        rows = ["--json", str(self.scratch / f"{name}.json")]
        self._step(name, [["-m", f"benchmarks.{module}", *options, *rows, *toy.split() * self.rehearse]], **variables)

    def _step(self, name: str, commands: Sequence[Sequence[str]], needed: bool = True, **variables: str) -> bool:
        deadline = self.start + _DEADLINES[name] * self.seconds
        if not needed:  # it may hang, and must not use up what earlier steps have left
            deadline = min(deadline, time.monotonic() + _PROBE_SECONDS)
        step = self.steps[name] = {"needed": needed, **_run_together(commands, deadline, self.scratch, **variables)}
        if (rows := self.scratch / f"{name}.json").exists():  # also those of a benchmark that was cut off
            step["rows"] = json.loads(rows.read_text())
        self.output.write_text(json.dumps(self.results, indent=1) + "\n", "utf-8")

        verdict = "passed" if step["passed"] else "RAN OUT OF TIME" if step["timed_out"] else "FAILED"
        missed = sum(row.get("meets_target") is False for row in step.get("rows", ())) * (not self.rehearse)
        summary = f"== {name}: {verdict if needed or step['passed'] else 'unavailable'} in {step['seconds']} s"
        print(*step["output"], summary + f", {missed} TARGET(S) MISSED" * bool(missed), "", sep="\n", flush=True)
        return bool(step["passed"])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-check.json"))
    parser.add_argument("--seconds", type=float, default=570, help="the time limit")
    parser.add_argument("--rehearse", action="store_true", help="toy sizes, and Triton's interpreter without a GPU")
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available() and not arguments.rehearse:
        parser.error("no GPU was found. To try the command on a CPU, add --rehearse")

    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        passed = _Check(arguments.output, arguments.seconds, arguments.rehearse, Path(folder)).run()
    print(f"Wrote {arguments.output}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
