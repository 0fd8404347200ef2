"""Sampled tokens a second under `flashpipe launch` and under DDP, where each process has the whole model.

Each process has prompts and a seed of its own. The two take turns, and must draw the same tokens.
"""

import argparse
import contextlib
import io
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from benchmarks.measure import DEVICE, peak_process_bytes
from benchmarks.processes import run_on_processes
from hf_flashpipe import FlashPipePlugin
from hf_flashpipe.distributed.meetings import stand_by
from hf_flashpipe.distributed.ranks import gather_objects, own_rank
from hf_flashpipe.integrations.launch.takeover import take_over
from hf_flashpipe.reports.tables import format_table

_OURS, _DDP = "flashpipe", "DDP"


class _Run(NamedTuple):
    tokens_per_second: float
    peak_bytes: int
    samples: list[list[list[int]]]  # by process


def _sample(name: str, arguments: argparse.Namespace) -> _Run:
    if name == _OURS:
        take_over(FlashPipePlugin())
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(DEVICE)
    torch.manual_seed(own_rank())
    prompts = torch.randint(100, 10_000, (arguments.rows, arguments.prompt_tokens)).to(DEVICE)
    options = {"attention_mask": torch.ones_like(prompts), "do_sample": True, "pad_token_id": 0}
    options["attention_mask"][::2, : arguments.prompt_tokens // 4] = 0  # type: ignore[index]
    with contextlib.redirect_stdout(io.StringIO()):
        model.generate(prompts, max_new_tokens=2, **options)  # which cuts it, and warms up

    gather_objects(None)
    start = time.perf_counter()
    samples = model.generate(prompts, min_new_tokens=arguments.tokens, max_new_tokens=arguments.tokens, **options)
    by_rank = gather_objects((samples[:, arguments.prompt_tokens :].tolist(), peak_process_bytes()))
    speed = len(by_rank) * arguments.rows * arguments.tokens / (time.perf_counter() - start)
    if name == _OURS:
        stand_by()
    return _Run(speed, max(peak for _, peak in by_rank), [own for own, _ in by_rank])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--processes", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--rows", type=int, default=8, help="on each process")
    parser.add_argument("--prompt_tokens", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=64, help="new ones in each row")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each contender")
    arguments = parser.parse_args(argv)

    runs: dict[str, list[_Run]] = {_OURS: [], _DDP: []}
    for _ in range(arguments.rounds):
        for name, own in runs.items():
            own.append(run_on_processes(arguments.processes, _sample, name, arguments, on_gpus=DEVICE.type == "cuda"))
    speeds = {name: [run.tokens_per_second for run in own] for name, own in runs.items()}
    rows = [
        (
            name,
            f"{statistics.median(own):,.0f} ({min(own):,.0f}-{max(own):,.0f})",
            f"{statistics.median(speeds[_OURS]) / statistics.median(own):.2f}",
            f"{max(run.peak_bytes for run in runs[name]) / 1e9:.2f}",
        )
        for name, own in speeds.items()
    ]
    print(format_table(("contender", "tokens/s (range)", "ours / it", "peak GB"), rows))
    ours, stock = ([row for own in runs[name][0].samples for row in own] for name in (_OURS, _DDP))
    same = sum(one == other for one, other in zip(ours, stock, strict=True))
    print(f"{same} of {len(stock)} rows have DDP's tokens.")
    return int(DEVICE.type == "cpu" and same < len(stock))  # in bfloat16, rounding changes some draws


if __name__ == "__main__":
    sys.exit(main())
