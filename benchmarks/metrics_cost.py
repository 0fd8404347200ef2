"""The share of a step that entropy and token accuracy take, on two CPU processes."""

import argparse
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch

from benchmarks.processes import run_on_processes
from hf_flashpipe import FlashPipeAccelerator, FlashPipePlugin
from hf_flashpipe.distributed.ranks import gather_objects
from hf_flashpipe.kernels import loss
from hf_flashpipe.models.objectives.tokens import TokenObjective
from hf_flashpipe.planner.profile import Workload


def _shares(name: str, rows: int, tokens: int, steps: int) -> list[float]:
    """Every token is labelled, which is the worst case. Two whole steps would differ by more than this from noise."""
    accelerator, seconds, measure = FlashPipeAccelerator(FlashPipePlugin()), list[float](), loss._measure
    model = accelerator.prepare(accelerator.load_model(name, workload=Workload(rows, tokens)))
    ids = torch.randint(model.config.vocab_size, (rows, tokens), generator=torch.Generator().manual_seed(0))

    def timed(*arguments: Any) -> None:
        start = time.perf_counter()
        measure(*arguments)
        seconds.append(time.perf_counter() - start)

    shares = []
    with mock.patch.object(loss, "_measure", timed):
        for _ in range(steps):
            seconds.clear()
            objective, start = TokenObjective(), time.perf_counter()
            objective.measures = True
            model(input_ids=ids, labels=ids, objective=objective).loss.backward()
            shares.append(max(gather_objects(sum(seconds))) / (time.perf_counter() - start))
    return shares


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args(argv)
    shares = run_on_processes(2, _shares, arguments.model, arguments.rows, arguments.tokens, arguments.steps)
    print("The last stage spends", ", ".join(f"{share:.1%}" for share in shares), "of each step on the metrics.")


if __name__ == "__main__":
    main()
