"""Each schedule's idle time beside theory, and GPipe's speed-ups beside the published ones. All are emulated."""

import argparse
from collections.abc import Sequence

import torch.distributed as dist

from benchmarks.measure import print_row
from benchmarks.processes import run_on_processes
from benchmarks.sleeping_stages import step_seconds
from hf_flashpipe.schedules.catalogue import DEFAULT_CHUNKS, SCHEDULES

# Huang et al., 2019, table 2: Transformer-48 with 32 micro-batches, over two stages with one.
_PUBLISHED_SPEED_UPS = {2: 1.8, 4: 3.4, 8: 6.3}
_GPIPE_MICROBATCHES = 32
_IDLE_WIDTHS, _SPEED_UP_WIDTHS = (6, 24, 13, 6, 6), (6, 9, 6, 8, 21)


def idle_in_theory(name: str, stages: int, microbatches: int) -> float:
    """The share of the time, if the forward and each half of the backward take equally long."""
    if name == "naive":
        return (stages - 1) / stages
    if not SCHEDULES[name].flushes:
        return 0
    if name == "zero_bubble_v_half":
        idle = 7 * stages - (9 if stages % 2 else 4)
        return idle / (12 * microbatches + idle)
    shrink = {"interleaved": DEFAULT_CHUNKS, "zero_bubble": 3, "zero_bubble_v": 6}.get(name, 1)
    return (stages - 1) / (shrink * microbatches + stages - 1)


def _idle_rows(microbatches: int, seconds: float) -> list[list[object]]:
    stages, rows = dist.get_world_size(), []
    for name, vertical_sync in [*((name, False) for name in SCHEDULES), ("pipedream", True)]:
        count = 1 if name in ("naive", "pipedream") else microbatches
        steps = microbatches if name == "pipedream" else 1
        idle = 1 - 3 * seconds * count / step_seconds(name, count, seconds, steps=steps, vertical_sync=vertical_sync)
        label = f"{name}, vertical sync" if vertical_sync else name
        rows.append([stages, label, count, f"{idle:.1%}", f"{idle_in_theory(name, stages, count):.1%}"])
    return rows


def _seconds_per_action() -> float:
    microbatches = 64
    return step_seconds("1f1b", microbatches, 0, steps=20) / (2 * microbatches)


def _gpipe_seconds(model_seconds: float, microbatches: int, recompute: bool) -> float:
    """`model_seconds` is the forward of the whole batch through the whole model."""
    each = model_seconds / dist.get_world_size() / microbatches
    return step_seconds("gpipe", microbatches, each, steps=1, recompute=recompute)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--microbatches", type=int, default=16)
    parser.add_argument("--ms", type=float, default=100, help="of one stage's forward; its backward takes twice that")
    arguments = parser.parse_args(argv)
    seconds = arguments.ms / 1000

    print("Emulated: the real executor and transport, on stages that sleep. PipeDream is in its steady state.")
    print_row(("stages", "schedule", "micro-batches", "idle", "theory"), _IDLE_WIDTHS)
    for stages in arguments.stages:
        for row in run_on_processes(stages, _idle_rows, arguments.microbatches, seconds):
            print_row(row, _IDLE_WIDTHS)
    each = run_on_processes(1, _seconds_per_action)
    print(f"\nWith stages that do nothing, and no transfers, an action takes {each * 1000:.3f} ms.")

    count, model_seconds = _GPIPE_MICROBATCHES, seconds * _GPIPE_MICROBATCHES
    print(f"\nEmulated: GPipe's speed-up with {count} micro-batches, over two stages with one.")
    print_row(("stages", "published", "theory", "ours", "ours, re-materialised"), _SPEED_UP_WIDTHS)
    baseline = run_on_processes(2, _gpipe_seconds, model_seconds, 1, False)
    for stages in arguments.stages:
        times = [run_on_processes(stages, _gpipe_seconds, model_seconds, count, again) for again in (False, True)]
        speed_ups = [stages * count / (count + stages - 1), *(baseline / time for time in times)]
        print_row(
            [stages, _PUBLISHED_SPEED_UPS.get(stages, "none"), *(f"{x:.2f}" for x in speed_ups)], _SPEED_UP_WIDTHS
        )


if __name__ == "__main__":
    main()
