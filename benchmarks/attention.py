"""flashpipe attention beside its peers, in one run. With --sweep, find this card's best tiles instead."""

import argparse
import functools
import json
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.attention_contenders import CONTENDERS, OWN_KERNELS, PEERS, Attention, Case
from benchmarks.measure import peak_bytes, print_row
from hf_flashpipe import FlashPipeError
from hf_flashpipe.commands.doctor import describe_environment
from hf_flashpipe.kernels.reference import output_and_gradients
from hf_flashpipe.kernels.tiles import write_table
from hf_flashpipe.kernels.tuning.cases import KINDS
from hf_flashpipe.kernels.tuning.timing import DEVICE, median_seconds

_HEADER = ("case", "tokens", "pass", "contender", "ms", "TFLOP/s", "peak MiB", "its time / ours")
_WIDTHS = (6, 6, 16, 11, 9, 8, 8, 15)
_OVER_SDPA, _OVER_THE_BEST_PEER = 1.0, 1.2
_H100_TFLOPS = 550

Row = dict[str, Any]


def compare(case: Case, contenders: Sequence[str], rounds: int) -> Iterator[Row]:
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
            except (RuntimeError, ImportError, TypeError, FlashPipeError) as error:  # an older peer lacks an option
                yield {**row, "contender": contender, "skipped": str(error).strip().splitlines()[0][:70]}
                continue
            if not difference < 0.03:
                raise AssertionError(f"{contender} and flashpipe differ by {difference:.2g} on {case}")
            works[contender] = work

        seconds = median_seconds(works, rounds)
        for contender, work in works.items():
            yield {
                **row,
                "contender": contender,
                "ms": seconds[contender] * 1e3,
                "tflops": pass_flops / seconds[contender] / 1e12,
                "peak_mib": peak_bytes(work) / 2**20,
                "time_over_ours": seconds[contender] / seconds["flashpipe"],
            }


def judge(case: Case, rows: Sequence[Row], card: str) -> Iterator[Row]:
    """A row for each target that the rows of this case can show."""

    def figures(name: str, figure: str, contenders: Collection[str]) -> list[float]:
        return [row[figure] for row in rows if row["pass"] == name and row["contender"] in contenders and figure in row]

    def verdict(subject: str, measured: float, target: float) -> Row:
        place = {"case": case.kind, "tokens": case.tokens, "subject": subject}
        return {**place, "measured": measured, "target": target, "meets_target": measured >= target}

    if case.kind == "dense" and (ratios := figures("forward+backward", "time_over_ours", ["sdpa"])):
        yield verdict("forward+backward, over stock sdpa's speed", ratios[0], _OVER_SDPA)
    if case.kind == "packed" and (ratios := figures("forward+backward", "time_over_ours", PEERS)):
        yield verdict("forward+backward, over the best peer's speed", min(ratios), _OVER_THE_BEST_PEER)
    if case.kind == "dense" and "H100" in card and (rates := figures("forward", "tflops", OWN_KERNELS)):
        yield verdict("TFLOP/s of our own forward", max(rates), _H100_TFLOPS)


def _forward(attention: Attention, inputs: list[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        return [attention(*inputs[:3])]


def _relative_difference(result: Tensor, expected: Tensor) -> float:
    return float((result.float() - expected.float()).norm() / expected.float().norm())


def _print(row: Row) -> None:
    figures: list[object] = ["", "", "", f"not run: {row.get('skipped')}"]
    if "ms" in row:
        figures = [f"{row['ms']:.3f}", f"{row['tflops']:.4g}", f"{row['peak_mib']:.0f}", f"{row['time_over_ours']:.2f}"]
    print_row([row["case"], row["tokens"], row["pass"], row["contender"], *figures], _WIDTHS)


def _write(path: Path | None, rows: Sequence[Row]) -> None:
    if path:
        path.write_text(json.dumps(rows, indent=1), "utf-8")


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
    rows, verdicts = list[Row](), list[Row]()
    for case in cases:
        first = len(rows)
        for row in compare(case, arguments.contenders, arguments.rounds):
            _print(row)
            rows.append(row)
            _write(arguments.json, rows + verdicts)
        verdicts += judge(case, rows[first:], torch.cuda.get_device_name()) if on_gpu else []
        _write(arguments.json, rows + verdicts)
    for one in verdicts:
        outcome = f"{one['measured']:.3g}, which {'meets' if one['meets_target'] else 'MISSES'} {one['target']}"
        print(f"{one['case']}, {one['tokens']:,} tokens, {one['subject']}: {outcome}")


if __name__ == "__main__":
    main()
