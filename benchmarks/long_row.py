"""One long row on two stages, with default settings and with `slice_tokens: none`: speed, and the planner's errors."""

import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.measure import print_row
from benchmarks.plan_accuracy import COLUMNS, WIDTHS, Run, batch_parser, profile_afresh, run_in_turns
from benchmarks.processes import run_on_processes
from hf_flashpipe.distributed.ranks import own_rank
from hf_flashpipe.planner.profile import Workload

_TARGET = 1.6
_OTHER_PLANS: dict[str, dict[str, Any]] = {
    "1,024 tokens, selective": {"slice_tokens": 1024, "recompute": "selective"},
    "512, every layer recomputed": {"slice_tokens": 512, "recompute": "layer"},
    "512, stages recomputed": {"slice_tokens": 512, "recompute": "stage"},
    "512, zero_bubble_v": {"slice_tokens": 512, "schedule": "zero_bubble_v"},
}


def _compare(name: str, workload: Workload, steps: int, others: dict[str, Any], cache: str) -> None:
    profile_afresh(name, workload, Path(cache))
    runs = {"default": Run(name, workload, {}), "slice_tokens: none": Run(name, workload, {"slice_tokens": "none"})}
    run_in_turns(runs, steps)
    ratios = [whole / sliced for sliced, whole in zip(*(run.seconds for run in runs.values()), strict=True)]
    slice_tokens = runs["default"].plan.slice_tokens
    runs.clear()
    for label, settings in others.items():
        run_in_turns({label: Run(name, workload, settings)}, steps)
    if own_rank() == 0:
        print(
            f"With slice_tokens {slice_tokens}, a step is {statistics.median(ratios):.2f} times as fast "
            f"({min(ratios):.2f} to {max(ratios):.2f}). The target is {_TARGET}."
        )


def main(argv: Sequence[str] | None = None) -> None:
    parser = batch_parser(__doc__, rows=1, tokens=4096, steps=3)
    parser.add_argument("--others", action="store_true", help="also check the predictions for other plans with slices")
    arguments = parser.parse_args(argv)
    print_row(COLUMNS, WIDTHS)
    with tempfile.TemporaryDirectory() as cache:
        workload = Workload(arguments.rows, arguments.tokens)
        others = _OTHER_PLANS if arguments.others else {}
        run_on_processes(2, _compare, arguments.model, workload, arguments.steps, others, cache)


if __name__ == "__main__":
    main()
