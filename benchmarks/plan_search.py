"""The planner with no device: its speed, a table for Llama-3-8B, and its search under PipeDream's cost model."""

import argparse
import contextlib
import io
import json
import resource
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import print_row
from hf_flashpipe.commands.plan import run_plan
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.planner.cuts.partition import Partitioner
from hf_flashpipe.planner.plan import Plan
from hf_flashpipe.planner.profile import Profile
from hf_flashpipe.reports.plan_table import count_layers

_LLAMA = Path(__file__).parents[1] / "configs" / "llama-3-8b.json"
_LLAMA_405B = {"num_hidden_layers": 126, "hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128}
_MACHINES = (
    *((workers, "rtx-4090", "pcie4") for workers in (2, 4, 8)),
    (4, "a100-40gb", "pcie4"),
    (8, "a100-80gb", "nvlink"),
)


def _plan(config: Path, flags: str, folder: Path) -> Plan | str:
    """What `flashpipe plan` gives, or why nothing fits."""
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            run_plan([str(config), *flags.split(), "--json"])
    except FlashPipeError as error:
        return str(error)
    (folder / "plan.json").write_text(output.getvalue())
    return Plan.load(folder / "plan.json")


def print_speed(folder: Path) -> None:
    deep, large = folder / "126 layers of Llama-3-8B's.json", folder / "Llama-3-405B.json"
    deep.write_text(json.dumps(json.loads(_LLAMA.read_text()) | {"num_hidden_layers": 126}))
    large.write_text(json.dumps(json.loads(_LLAMA.read_text()) | _LLAMA_405B))
    few, many = "--workers 8 --device a100-40gb", "--workers 512 --workers_per_node 8 --device h100-80gb"
    widths = (27, 77, 11, 7)
    print_row(["model", "flags", "result", "seconds"], widths)
    for config, flags in ((_LLAMA, few), (deep, many), (large, f"{many} --lora"), (large, many)):
        for all_flags in (flags, f"{flags} --schedule auto"):
            start = time.perf_counter()
            plan = _plan(config, f"{all_flags} --max_length 4096", folder)
            result = "no fit" if isinstance(plan, str) else f"{len(plan.stages)} stages"
            print_row([config.stem, all_flags, result, f"{time.perf_counter() - start:.1f}"], widths)
    print(
        f"Peak resident memory, imports included: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB"
    )


def print_llama_table(folder: Path) -> None:
    header = [
        "Cards",
        "Tokens",
        "Training",
        "Fits",
        "Layers per stage x replicas",
        "Recomputed whole",
        "Selectively",
        "Step",
        "Even split over this",
    ]
    print_row(header, [0] * len(header))
    print_row(["---"] * len(header), [0] * len(header))
    for workers, device, link in _MACHINES:
        for tokens in (4096, 8192):
            for training, flag in (("full", ""), ("LoRA", "--lora")):
                flags = f"--workers {workers} --device {device} --link {link} --max_length {tokens} {flag}"
                row = [f"{workers} x {device}", f"{tokens:,}", training, *_describe(_plan(_LLAMA, flags, folder))]
                print_row(row, [0] * len(header))


def _describe(plan: Plan | str) -> list[str]:
    if isinstance(plan, str):
        return [f"no: {plan.split(' is ')[1].split(' on stage')[0]}", "", "", "", "", ""]
    assert plan.even_split and plan.step_seconds
    layers = "-".join(f"{count_layers(stage):g}" for stage in plan.stages)
    replicas = "-".join(dict.fromkeys(str(stage.replicas) for stage in plan.stages))
    if "-" in replicas:
        replicas = "-".join(str(stage.replicas) for stage in plan.stages)
    whole = "-".join(str(stage.recomputed_layers) for stage in plan.stages)
    selective = "-".join(str(stage.selective_layers) for stage in plan.stages)
    gain = f"{plan.even_split.step_seconds / plan.step_seconds:.2f}" + ", which doesn't fit" * (
        not plan.even_split.fits
    )
    return ["yes", f"{layers} x {replicas}", whole, selective, f"{plan.step_seconds:.1f} s", gain]


def pipedream_partitioner(profile: Profile, workers: int, bandwidth: float) -> Partitioner:
    """With the prices of PipeDream's optimizer (Narayanan et al., 2019)."""
    layers = profile.layers
    seconds = [(layer.forward_ms + layer.backward_ms) / 1000 for layer in layers]

    def pace(span: range, ranks: range) -> float:
        replicas, weights = len(ranks), sum(layers[index].parameter_bytes for index in span)
        busy = sum(seconds[span.start : span.stop]) + 4 * (replicas - 1) * weights / (bandwidth * replicas)
        ends = [end for end in (span.start, span.stop) if span.start and end < len(layers)]
        return max([busy, *(2 * layers[end - 1].output_bytes / bandwidth for end in ends)]) / replicas

    return Partitioner(pace, seconds, workers)


def print_pipedream_plans(profile: Profile) -> None:
    widths = (7, 8, 8, 16, 22)
    print_row(["workers", "bytes/s", "replicas", "slowest stage, s", "plain data parallel, s"], widths)
    for workers, bandwidth in ((2, 1e9), (4, 1e9), (8, 1e9), (16, 1e9), (16, 1e10)):
        partitioner = pipedream_partitioner(profile, workers, bandwidth)
        best, parallel = partitioner.best(), partitioner.pace(range(len(profile.layers)), range(workers))
        assert best is not None
        replicas = "-".join(map(str, best.replicas))
        print_row([workers, f"{bandwidth:.0e}", replicas, f"{best.slowest:.6f}", f"{parallel:.6f}"], widths)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("speed")
    commands.add_parser("llama")
    commands.add_parser("pipedream").add_argument("profile", type=Path, help="a profile file")
    arguments = parser.parse_args(argv)
    if arguments.command == "pipedream":
        print_pipedream_plans(Profile.load(arguments.profile))
        return
    with tempfile.TemporaryDirectory() as folder:
        (print_speed if arguments.command == "speed" else print_llama_table)(Path(folder))


if __name__ == "__main__":
    main()
