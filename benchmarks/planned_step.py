"""Runs a plan on the real executor, with stages that sleep for their estimated times, and compares the idle share."""

import argparse
import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.measure import print_row
from benchmarks.processes import run_on_processes
from benchmarks.sleeping_stages import emulate
from hf_flashpipe.models.shape import shape_of
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.planner.estimate import Method, estimate_profile
from hf_flashpipe.planner.hardware import LINKS, Cluster, find_device
from hf_flashpipe.planner.job import Job
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.planner.search import search

_WIDTHS = (18, 9, 9, 10, 12, 13)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=str(Path(__file__).parents[1] / "configs/llama-3-8b.json"))
    parser.add_argument("--device", default="a100-40gb")
    parser.add_argument("--stages", type=int, default=8)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=4096, help="per row")
    parser.add_argument("--lora", type=int, metavar="RANK", help="on bfloat16 weights, in place of full fine-tuning")
    parser.add_argument("--schedules", nargs="+", default=["auto", "zero_bubble_v_half", "zero_bubble", "1f1b"])
    parser.add_argument("--slowdowns", type=float, nargs="+", default=[1, 3], help="of every sleep")
    arguments = parser.parse_args(argv)

    shape, stages = shape_of(Pretrained(arguments.model).empty_model(quantized=False)), arguments.stages
    device, workload = find_device(arguments.device), Workload(arguments.rows, arguments.tokens)
    method = Method(2 if arguments.lora else 4, lora_rank=arguments.lora, layer_kernels="liger")
    profile = estimate_profile(shape, method, device, workload)
    cluster = Cluster.uniform(profile, stages, device.memory_bytes, LINKS["pcie4"])
    print("Emulated. A slowdown makes less of what the processes lose by sharing this machine's cores.")
    print_row(("schedule", "slowdown", "planned s", "emulated s", "planned idle", "emulated idle"), _WIDTHS)
    for name in arguments.schedules:
        plan = search(Job(cluster, workload, num_stages=stages, schedule=name, chooses_slices=True))
        busy_seconds = (1 - plan.timeline.bubble) * plan.step_seconds
        deferrals = tuple(fit.most_deferred for fit in plan.fits)
        run = functools.partial(emulate, steps=1, deferrals=deferrals, slices=plan.predictor.slice_sizes)
        for slowdown in arguments.slowdowns:
            times = [replace(own.slowed(slowdown), update=own.update * slowdown) for own in plan.times]
            seconds = run_on_processes(stages, run, plan.schedule.name, plan.predictor.option.microbatches, times)
            steps = plan.step_seconds, seconds / slowdown
            idle = (f"{1 - busy_seconds / step:.1%}" for step in steps)
            print_row((plan.schedule.name, f"{slowdown:g}", *(f"{step:.2f}" for step in steps), *idle), _WIDTHS)


if __name__ == "__main__":
    main()
