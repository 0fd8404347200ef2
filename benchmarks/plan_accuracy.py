"""The planner's predicted step time and peak tensor memory beside those of real steps, on two CPU processes."""

import argparse
import contextlib
import gc
import io
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import peak_bytes, print_row
from benchmarks.processes import run_on_processes
from hf_flashpipe import FlashPipeAccelerator, FlashPipePlugin
from hf_flashpipe.distributed.ranks import gather_objects, own_rank
from hf_flashpipe.models.families import Family
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.planning.plans import layer_counts
from hf_flashpipe.planner.profile import Workload

_OTHER_PLANS: dict[str, dict[str, Any]] = {
    "even, selective": {"partition": "even", "recompute": "selective"},
    "even, every layer recomputed": {"partition": "even", "recompute": "layer"},
    "gpipe, stages recomputed": {"schedule": "gpipe", "recompute": "stage"},
    "naive": {"schedule": "naive", "num_microbatches": 2},
    "interleaved": {"schedule": "interleaved"},
    "zero_bubble": {"schedule": "zero_bubble"},
    "zero_bubble_v": {"schedule": "zero_bubble_v"},
    "data parallel": {"num_stages": 1, "replicas": "auto"},
}
_TIMES, _SIZES = ("predicted s", "measured s", "spread", "error"), ("predicted MiB", "measured MiB", "error")
COLUMNS = ("plan", "layers", "micro-batches", *_TIMES, *_SIZES)
WIDTHS = (28, 11, 13, 11, 10, 6, 6, 13, 13, 6)


class Run:
    """Making one takes two steps, the second with the optimizer's state in place, and notes their peak."""

    def __init__(self, name: str, workload: Workload, settings: dict[str, Any]) -> None:
        self.accelerator = FlashPipeAccelerator(FlashPipePlugin(**settings))
        self.accelerator.cutter.workload = workload
        self.seconds: list[float] = []

        def start() -> None:
            self._load(name)
            shape = workload.documents, workload.document_length
            self._rows = torch.randint(self.model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
            self.step()
            self.step()

        gc.collect()
        self.peaks = gather_objects(peak_bytes(start))
        self.seconds.clear()

    def step(self) -> None:
        self.accelerator.wait_for_everyone()
        start = time.perf_counter()
        self.accelerator.backward(self.model(input_ids=self._rows, labels=self._rows).loss)
        self.accelerator.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.seconds.append(max(gather_objects(time.perf_counter() - start)))

    def _load(self, name: str) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            model = self.accelerator.load_model(name)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)  # as the Trainer's is
        self.model, self.optimizer = self.accelerator.prepare(model, optimizer)
        pipeline = Pipeline.of(self.model)
        assert pipeline is not None
        self.plan, self.placement = pipeline.plan, pipeline.settings.placement
        family = Family.of(model)
        self.counts = layer_counts(self.plan, len(family.layers), family.modules, bool(family.halves))

    def report(self, label: str) -> tuple[float, float]:
        """Print a row, and return the errors of the time and of the worse rank's memory."""
        plan, seconds = self.plan, statistics.median(self.seconds)
        predicted = [plan.stages[self.placement.chunks_of(rank)[0]].peak_bytes or 0 for rank in range(len(self.peaks))]
        time_error = (plan.step_seconds or 0) / seconds - 1
        memory_error = max((ours / real - 1 for ours, real in zip(predicted, self.peaks, strict=True)), key=abs)
        spread = (max(self.seconds) - min(self.seconds)) / seconds
        times = f"{plan.step_seconds:.2f}", f"{seconds:.2f}", f"{spread:.1%}", f"{time_error:+.1%}"
        sizes = (", ".join(f"{size / 2**20:.0f}" for size in row) for row in (predicted, self.peaks))
        if own_rank() == 0:
            cut = "-".join(f"{count:g}" for count in self.counts)
            print_row([label, cut, plan.num_microbatches, *times, *sizes, f"{memory_error:+.1%}"], WIDTHS)
        return abs(time_error), abs(memory_error)


def run_in_turns(runs: dict[str, Run], steps: int) -> list[tuple[float, float]]:
    """Print a row for each, and return their errors."""
    for _ in range(steps):
        for run in runs.values():
            run.step()
    return [run.report(label) for label, run in runs.items()]


def profile_afresh(name: str, workload: Workload, cache: Path) -> None:
    """Just before the steps, as a run does, but apart from them, so that no peak includes the profiler's own."""
    os.environ["FLASHPIPE_CACHE"] = str(cache)
    accelerator = FlashPipeAccelerator(FlashPipePlugin())
    gc.collect()
    with contextlib.redirect_stdout(io.StringIO()):
        accelerator.load_model(name, workload=workload)


def batch_parser(description: str | None, *, rows: int, tokens: int, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=rows)
    parser.add_argument("--tokens", type=int, default=tokens, help="per row")
    parser.add_argument("--steps", type=int, default=steps, help="that are timed, per plan")
    return parser


def _compare(name: str, workload: Workload, steps: int, cache: str) -> None:
    profile_afresh(name, workload, Path(cache, "chosen"))
    cuts = {"chosen": Run(name, workload, {})}
    (first, last), microbatches = cuts["chosen"].counts, cuts["chosen"].plan.num_microbatches
    for label, move in (("one layer later", -1), ("one layer earlier", 1)):
        if first + move and last - move:
            cuts[label] = Run(
                name, workload, {"partition": [first + move, last - move], "num_microbatches": microbatches}
            )
    errors = run_in_turns(cuts, steps)
    chosen, *neighbours = (run.seconds for run in cuts.values())
    cuts.clear()
    for label, settings in _OTHER_PLANS.items():
        profile_afresh(name, workload, Path(cache, label))
        errors += run_in_turns({label: Run(name, workload, settings)}, steps)

    if own_rank() == 0:
        time_errors, memory_errors = zip(*errors, strict=True)
        typical = statistics.median(chosen)
        print(f"Median error of the step time: {statistics.median(time_errors):.1%}")
        print(f"Largest error of the peak memory: {max(memory_errors):.1%}")
        print(
            f"The best neighbouring cut takes {min(map(statistics.median, neighbours)) / typical - 1:+.1%} longer than "
            f"the chosen one, whose steps spread over {(max(chosen) - min(chosen)) / typical:.1%}."
        )


def main(argv: Sequence[str] | None = None) -> None:
    arguments = batch_parser(__doc__, rows=4, tokens=96, steps=5).parse_args(argv)
    print_row(COLUMNS, WIDTHS)
    with tempfile.TemporaryDirectory() as cache:
        workload = Workload(arguments.rows, arguments.tokens)
        run_on_processes(2, _compare, arguments.model, workload, arguments.steps, cache)


if __name__ == "__main__":
    main()
