"""flashpipe attention beside its peers, in one run. With --sweep, find this card's best tiles instead."""

import argparse
import functools
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.attention_contenders import CONTENDERS, Attention, Case
from benchmarks.measure import peak_bytes, print_row
from hf_flashpipe.commands.doctor import describe_environment
from hf_flashpipe.kernels.reference import output_and_gradients
from hf_flashpipe.kernels.tiles import write_table
from hf_flashpipe.kernels.tuning.cases import KINDS
from hf_flashpipe.kernels.tuning.timing import DEVICE, median_seconds

_HEADER = ("case", "tokens", "pass", "contender", "ms", "TFLOP/s", "peak MiB", "its time / ours", "target")
_WIDTHS = (6, 6, 16, 10, 9, 8, 8, 15, 6)
# On an H100, by case, pass and contender.
_TARGETS = {
    ("dense", "forward", "sdpa-flash"): 1.3,
    ("dense", "forward+backward", "sdpa-flash"): 1.1,
    ("packed", "forward", "flex"): 1.1,
    ("packed", "forward+backward", "flex"): 1.1,
}


def compare(case: Case, contenders: Sequence[str], rounds: int) -> Iterator[dict[str, Any]]:
    """A row per pass and contender. One that can't run, or gets another result, has the reason instead of figures."""
    inputs, flops = case.inputs(), case.forward_flops()
    passes: dict[str, tuple[Callable[..., list[Tensor]], float]] = {"forward": (_forward, flops)}
    if case.kind != "decode":
        passes["forward+backward"] = (output_and_gradients, 3.5 * flops)

    for name, (run, pass_flops) in passes.items():
        row = {"case": case.kind, "tokens": case.tokens, "pass": name}
        works = {"flashpipe": functools.partial(run, CONTENDERS["flashpipe"](case), inputs)}
        expected = works["flashpipe"]()
        for contender in (contender for contender in contenders if contender != "flashpipe"):
            try:
                with warnings.catch_warnings(action="ignore"):
                    work = functools.partial(run, CONTENDERS[contender](case), inputs)
                    difference = max(map(_relative_difference, work(), expected))
            except (RuntimeError, ImportError) as error:
                yield {**row, "contender": contender, "skipped": str(error).strip().splitlines()[0][:70]}
                continue
            if not difference < 0.03:
                raise AssertionError(f"{contender} and flashpipe differ by {difference:.2g} on {case}")
            works[contender] = work

        seconds = median_seconds(works, rounds)
        for contender, work in works.items():
            ratio, target = seconds[contender] / seconds["flashpipe"], _TARGETS.get((case.kind, name, contender))
            yield {
                **row,
                "contender": contender,
                "ms": seconds[contender] * 1e3,
                "tflops": pass_flops / seconds[contender] / 1e12,
                "peak_mib": peak_bytes(work) / 2**20,
                "time_over_ours": ratio,
                **({"target": target, "meets_target": ratio >= target} if target and DEVICE.type == "cuda" else {}),
            }


def _forward(attention: Attention, inputs: list[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        return [attention(*inputs[:3])]


def _relative_difference(result: Tensor, expected: Tensor) -> float:
    return float((result.float() - expected.float()).norm() / expected.float().norm())


def _print(row: dict[str, Any]) -> None:
    figures: list[object] = ["", "", "", f"not run: {row.get('skipped')}"]
    if "ms" in row:
        figures = [f"{row['ms']:.3f}", f"{row['tflops']:.4g}", f"{row['peak_mib']:.0f}", f"{row['time_over_ours']:.2f}"]
    print_row([row["case"], row["tokens"], row["pass"], row["contender"], *figures, row.get("target", "")], _WIDTHS)


def main(argv: Sequence[str] | None = None) -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 8192, 32768] if on_gpu else [4096])
    parser.add_argument("--cases", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=[*CONTENDERS] if on_gpu else ["sdpa"])
    for option in ("document", "window", "heads", "key_heads", "dim"):
        parser.add_argument(f"--{option}", type=int, default=getattr(Case, option))
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender takes; the median counts")
    parser.add_argument("--json", type=Path, help="also write the rows here, after each one")
    parser.add_argument("--sweep", type=Path, metavar="TABLE", help="write the tile table to give FLASHPIPE_TILES")
    arguments = parser.parse_args(argv)
    shape = {option: getattr(arguments, option) for option in ("document", "window", "heads", "key_heads", "dim")}
    cases = [Case(kind, tokens, **shape) for kind in arguments.cases for tokens in arguments.tokens]

    print(", ".join(f"{name} {value}" for name, value in describe_environment().items()))
    if arguments.sweep:
        from hf_flashpipe.kernels.tuning.tile_sweep import sweep_tiles  # needs triton

        write_table(sweep_tiles(cases, arguments.rounds), arguments.sweep)
        print(f"Wrote {arguments.sweep}. Use it with FLASHPIPE_TILES={arguments.sweep}.")
        return
    print_row(_HEADER, _WIDTHS)
    print_row(["-" * width for width in _WIDTHS], _WIDTHS)
    rows = []
    for case in cases:
        for row in compare(case, arguments.contenders, arguments.rounds):
            _print(row)
            rows.append(row)
            if arguments.json:
                arguments.json.write_text(json.dumps(rows, indent=1), "utf-8")


if __name__ == "__main__":
    main()
