"""Finds the fastest tiles for the card at hand, one kernel and one setting at a time."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources, PTXASError

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.backends.interface import Scoring
from hf_flashpipe.kernels.tiles import SPECIALISED_TILES, Table, Tile, Tiles, active_table, choose_tiles, smaller_tiles
from hf_flashpipe.kernels.triton import backend as triton_backend
from hf_flashpipe.kernels.tuning.cases import Case
from hf_flashpipe.kernels.tuning.timing import DEVICE, LEAST_GAIN, median_seconds


def sweep_tiles(cases: Sequence[Case], rounds: int) -> Table:
    """One entry, for the cases' head size."""
    if DEVICE.type != "cuda" and not triton_backend.INTERPRETED:
        raise FlashPipeError("A sweep needs a GPU. To rehearse one at toy sizes, set TRITON_INTERPRET=1.")
    architecture = triton_backend.describe_card(DEVICE).architecture
    size = min(size for size in active_table()[architecture] if size >= cases[0].dim)
    # The interpreter can't compute in bfloat16; tiles are the same for both half types.
    dtype = torch.float16 if triton_backend.INTERPRETED else torch.bfloat16
    cases = [replace(case, dtype=dtype) for case in cases]
    found = choose_tiles(architecture, size, dtype)._replace(specialised_forward=None).by_kernel()
    for kernel, tile in found.items():
        problems = [_Problem(case, kernel) for case in cases if (case.kind == "decode") == (kernel == "decode")]
        found[kernel] = _fastest(problems, tile, architecture, rounds) if problems else tile
    whole_rows = [_Problem(case, "specialised_forward") for case in cases if case.kind == "dense"]
    specialised = _fastest_specialised(whole_rows, architecture, rounds) if whole_rows else None
    return {architecture: {size: Tiles(**found, specialised_forward=specialised)}}


def _fastest_specialised(problems: Sequence["_Problem"], architecture: str, rounds: int) -> Tile | None:
    """Triton's passes for this are young, so a tile that fails to compile, or is wrong, is only passed over."""
    seconds = {}
    for tile in SPECIALISED_TILES.get(architecture, ()):
        try:
            seconds[tile] = statistics.geometric_mean(problem.seconds(tile, rounds) for problem in problems)
        except (RuntimeError, AssertionError) as error:
            print(f"specialised_forward: {tile} is left out: {str(error).strip().splitlines()[0]}", flush=True)
    best = min((tile for tile in seconds if seconds[tile] < math.inf), key=seconds.__getitem__, default=None)
    print(f"specialised_forward: {best or 'none for this card'}", flush=True)
    return best


def _fastest(problems: Sequence["_Problem"], start: Tile, architecture: str, rounds: int) -> Tile:
    """From the largest that fits, keep each change that lowers the geometric mean of the problems' times."""

    @functools.cache
    def seconds(tile: Tile) -> float:
        return statistics.geometric_mean(problem.seconds(tile, rounds) for problem in problems)

    best = first = next(tile for tile in (start, *smaller_tiles(start)) if seconds(tile) < math.inf)
    for setting in Tile._fields:
        for tile in _variations(best, setting, architecture):
            best = tile if seconds(tile) < LEAST_GAIN * seconds(best) else best
    print(f"{problems[0].kernel}: {best} takes {seconds(best) / seconds(first):.2f} of the table's time", flush=True)
    return best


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

    def __init__(self, case: Case, kernel: str) -> None:
        query, key, value, output_grad = case.inputs()
        inputs, settings = (query, key, value), (case.mask(), Scoring(case.dim**-0.5))
        forward = functools.partial(triton_backend.forward, *inputs, *settings)
        self.kernel = kernel
        self.run: Callable[..., Sequence[Tensor]] = forward
        if "gradient" in kernel:
            backward = triton_backend.atomic_backward if kernel == "all_gradients" else triton_backend.split_backward
            self.run = functools.partial(backward, [output_grad, *inputs, *forward()], *settings)
        self.expected = self.run()
        if kernel == "specialised_forward":
            self.run = functools.partial(triton_backend.specialised_forward, *inputs, *settings)

    def seconds(self, tile: Tile, rounds: int) -> float:
        """Infinite for a tile that doesn't fit the card. One that changes the result is a bug, and stops the sweep."""
        work = functools.partial(self.run, {self.kernel: tile})
        try:
            results = work()
        except (OutOfResources, PTXASError):  # the second for too many registers
            return math.inf
        torch.testing.assert_close(results, self.expected, rtol=0.03, atol=0.03)
        return median_seconds({"": work}, rounds)[""]
