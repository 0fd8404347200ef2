"""Plots held-out loss against steps and time, with and without a flush, for a small Llama that learns a text's bytes.

With more stages than cores, the time of a step is emulated on stages that sleep.
"""

import argparse
import contextlib
import io
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, get_linear_schedule_with_warmup

from benchmarks.measure import print_row
from benchmarks.processes import run_on_processes
from benchmarks.sleeping_stages import step_seconds
from hf_flashpipe import FlashPipeAccelerator, FlashPipePlugin
from hf_flashpipe.distributed.ranks import count_ranks, own_rank

_SIZES = {"vocab_size": 256, "hidden_size": 96, "intermediate_size": 256, "num_attention_heads": 3}
_LAYERS, _ROWS, _LENGTH, _HELD_OUT_ROWS, _EVALUATIONS = 4, 8, 96, 64, 8
_EMULATED_FORWARD_SECONDS = 0.04  # of a whole batch on one stage
_VARIANTS: dict[str, dict[str, Any]] = {
    "synchronous (1f1b)": {"schedule": "1f1b", "num_microbatches": 4},
    "stashing": {"schedule": "pipedream", "num_microbatches": 1},
    "vertical sync": {"schedule": "pipedream", "num_microbatches": 1, "vertical_sync": True},
    "2BW": {"schedule": "pipedream_2bw", "num_microbatches": 4},
}
_WIDTHS = (6, 18, 13, 8, 10)

Curve = list[tuple[int, float, float]]  # step, seconds and held-out loss


def _is_emulated(stages: int) -> bool:
    return stages > (os.cpu_count() or 1)


def _train(plugin: FlashPipePlugin, rows: torch.Tensor, steps: int, learning_rate: float) -> Curve:
    torch.manual_seed(0)
    accelerator = FlashPipeAccelerator(plugin)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", num_hidden_layers=_LAYERS, **_SIZES))
    with contextlib.redirect_stdout(io.StringIO()):
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), learning_rate))
    scheduler = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    held_out, rows = rows[:_HELD_OUT_ROWS], rows[_HELD_OUT_ROWS:]

    curve, seconds, start = [], 0.0, time.perf_counter()
    for step, chosen in enumerate(torch.randint(len(rows), (steps, _ROWS)), 1):
        accelerator.backward(model(input_ids=rows[chosen], labels=rows[chosen]).loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step % max(1, steps // _EVALUATIONS) == 0 or step == steps:
            accelerator.drain()
            seconds += time.perf_counter() - start
            with torch.no_grad():
                curve.append((step, seconds, model(input_ids=held_out, labels=held_out).loss.item()))
            start = time.perf_counter()
    return curve


def _train_each_variant(text: Path, steps: int, learning_rate: float) -> dict[str, Curve]:
    content, stages, curves = bytearray(text.read_bytes()), count_ranks(), {}
    rows = torch.frombuffer(content, dtype=torch.uint8)[: len(content) // _LENGTH * _LENGTH].view(-1, _LENGTH).long()
    for label, settings in _VARIANTS.items():
        plugin = FlashPipePlugin(partition="even", recompute="none", **settings)
        curve = _train(plugin, rows, steps, learning_rate)
        if _is_emulated(stages):
            count, forward = settings["num_microbatches"], _EMULATED_FORWARD_SECONDS
            each = step_seconds(plugin.schedule, count, forward / count, steps=8, vertical_sync=plugin.vertical_sync)
            curve = [(step, step * each, loss) for step, _, loss in curve]
        curves[label] = curve
        if own_rank() == 0:
            _, seconds, loss = curve[-1]
            clock = "emulated" if _is_emulated(stages) else "wall clock"
            print_row([stages, label, f"{loss:.3f}", f"{seconds:.1f}", clock], _WIDTHS)
    return curves


def _plot(runs: dict[int, dict[str, Curve]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.1 * len(runs)), layout="constrained")
    grid = figure.subplots(len(runs), 2, sharey=True, squeeze=False)
    for (by_step, by_time), (stages, curves) in zip(grid, runs.items(), strict=True):
        for (label, curve), style in zip(curves.items(), ("k-", "C0-o", "C3--s", "C2:^"), strict=True):
            steps, seconds, losses = zip(*curve, strict=True)
            by_step.plot(steps, losses, style, label=label, markersize=4)
            by_time.plot(seconds, losses, style, markersize=4)
        by_step.set(xlabel="steps", ylabel=f"held-out loss, {stages} stages")
        by_time.set(xlabel="seconds, emulated" if _is_emulated(stages) else "seconds, wall clock")
    grid[0][0].legend()
    figure.savefig(path, dpi=100)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="any text file; its start is held out")
    parser.add_argument("--plot", type=Path, default=Path("staleness.png"))
    parser.add_argument("--stages", type=int, nargs="+", default=[2, 4], choices=[2, 4])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--learning_rate", type=float, default=1e-3)
    arguments = parser.parse_args(argv)
    if not arguments.text.is_file() or arguments.text.stat().st_size < 2 * _HELD_OUT_ROWS * _LENGTH:
        parser.error(f"{arguments.text} must be a text file of at least {2 * _HELD_OUT_ROWS * _LENGTH} bytes")

    print_row(("stages", "schedule", "held-out loss", "seconds", "clock"), _WIDTHS)
    settings = arguments.text, arguments.steps, arguments.learning_rate
    runs = {stages: run_on_processes(stages, _train_each_variant, *settings) for stages in arguments.stages}
    _plot(runs, arguments.plot)


if __name__ == "__main__":
    main()
