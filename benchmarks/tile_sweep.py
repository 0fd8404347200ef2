"""Finds the fastest tiles for the card at hand, one kernel and one setting at a time."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from benchmarks.attention_cases import Case
from benchmarks.measure import DEVICE, median_seconds
from hf_flashpipe.kernels import triton_backend
from hf_flashpipe.kernels.scoring import Scoring
from hf_flashpipe.kernels.tiles import Tile, Tiles, active_table, write_table

_LEAST_GAIN = 0.98  # a change must beat the noise


def sweep_tiles(cases: Sequence[Case], path: Path, rounds: int) -> None:
    """Start from the table's entry, and keep each change that lowers the geometric mean of the cases' times."""
    if DEVICE.type != "cuda" and not triton_backend.INTERPRETED:
        raise SystemExit("A sweep needs a GPU. To rehearse one at toy sizes, set TRITON_INTERPRET=1.")
    architecture = triton_backend.describe_card(DEVICE).architecture
    by_size = active_table()[architecture]
    size = min(size for size in by_size if size >= cases[0].dim)
    best = by_size[size]
    for kernel in Tiles._fields:
        # The interpreter can't compute in bfloat16; tiles are the same for both half types.
        dtype = torch.float16 if triton_backend.INTERPRETED else torch.bfloat16
        own = [replace(case, dtype=dtype) for case in cases if (case.kind == "decode") == (kernel == "decode")]
        if not own:
            continue
        problems = [_Problem(case, kernel, best) for case in own]
        best_seconds = statistics.geometric_mean(problem.seconds(best, rounds) for problem in problems)
        for setting in Tile._fields:
            for tile in _variations(getattr(best, kernel), setting, architecture):
                tiles = best._replace(**{kernel: tile})
                seconds = statistics.geometric_mean(problem.seconds(tiles, rounds) for problem in problems)
                print(f"{kernel} {tile}: {seconds / best_seconds:.3f} of the best time so far", flush=True)
                if seconds < _LEAST_GAIN * best_seconds:
                    best, best_seconds = tiles, seconds
        write_table({architecture: {size: best}}, path)
    print(f"Wrote {path}. Use it with FLASHPIPE_TILES={path}.")


def _variations(tile: Tile, setting: str, architecture: str) -> Iterator[Tile]:
    values: dict[str, list[int]] = {
        "outer": [max(16, tile.outer // 2), min(128, tile.outer * 2)],
        "inner": [max(16, tile.inner // 2), min(128, tile.inner * 2)],
        "warps": [4, 8],
        "stages": [max(1, tile.stages - 1), tile.stages + 1],
        "tma": [False, True] if architecture in ("sm_90", "sm_100", "sm_120") else [],
    }
    for value in values[setting]:
        if value != getattr(tile, setting):
            yield Tile(**{**tile._asdict(), setting: value})


class _Problem:
    """One case, and the pass that `kernel` belongs to."""

    def __init__(self, case: Case, kernel: str, tiles: Tiles) -> None:
        query, key, value, output_grad = case.inputs()
        inputs, settings = (query, key, value), (case.mask(), Scoring(case.dim**-0.5))
        forward = functools.partial(triton_backend.forward, *inputs, *settings)
        self.run: Callable[[Tiles], Sequence[Tensor]] = forward
        if kernel.endswith("gradient"):
            self.run = functools.partial(triton_backend.backward, output_grad, *inputs, *forward(tiles), *settings)
        self.expected = self.run(tiles)

    def seconds(self, tiles: Tiles, rounds: int) -> float:
        """Infinite for tiles that don't fit the card. Tiles that change the result are a bug, and stop the sweep."""
        try:
            results = self.run(tiles)
        except OutOfResources:
            return math.inf
        torch.testing.assert_close(results, self.expected, rtol=0.03, atol=0.03)
        return median_seconds({"": functools.partial(self.run, tiles)}, rounds)[""]
