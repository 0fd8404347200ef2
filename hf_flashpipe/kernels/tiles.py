"""Tile sizes for the Triton kernels. They come from a table, so that no new length ever triggers tuning."""

import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from hf_flashpipe.errors import FlashPipeError

FORMAT_VERSION = 1
MAX_HEAD_DIM = 256
BUILT_IN_TABLE = Path(__file__).with_name("tiles.json")


class Tile(NamedTuple):
    """A program owns `outer` tokens and walks the other side `inner` tokens at a time."""

    outer: int
    inner: int
    warps: int
    stages: int
    tma: bool = False


class Tiles(NamedTuple):
    forward: Tile
    decode: Tile
    query_gradient: Tile
    key_value_gradient: Tile
    # A stored table may lack these.
    all_gradients: Tile | None = None  # the atomic backward's
    specialised_forward: Tile | None = None  # only `flashpipe tune` sets it, once it has seen that kernel run

    def by_kernel(self) -> dict[str, Tile]:
        return {kernel: tile for kernel, tile in self._asdict().items() if tile is not None}


Table = dict[str, dict[int, Tiles]]  # by architecture, then by the largest head size served

# Those in which Triton gives warps roles of their own. Hopper's pass wants four warps, and adds two groups to them.
SPECIALISED_TILES = {
    "sm_90": (Tile(128, 128, 4, 2, True), Tile(128, 64, 4, 3, True), Tile(128, 64, 4, 2, True)),
    "sm_100": (Tile(128, 128, 8, 2, True), Tile(128, 64, 8, 3, True), Tile(128, 128, 4, 2, True)),
}


def architecture_of(backend: str, arch: int | str) -> str:
    """The table's name for a Triton target. Unknown NVIDIA cards get the tiles that fit the least shared memory."""
    if backend == "hip":
        return "gfx942"
    return "sm_80" if arch == 80 else {8: "sm_86", 9: "sm_90", 10: "sm_100"}.get(int(arch) // 10, "sm_120")


def choose_tiles(architecture: str, head_dim: int, dtype: torch.dtype, tuned: Table | None = None) -> Tiles:
    """From FLASHPIPE_TILES, else `tuned`, else the built-in table."""
    if dtype == torch.float32:
        # Exact float32 products can't use the matrix units, and large tiles of them take minutes to compile.
        tile = Tile(32, 32, 8, 1) if head_dim <= 128 else Tile(16, 16, 4, 1)
        return Tiles(tile, tile._replace(outer=16, warps=4), tile, tile, tile)
    tables = _tables(tuned or {})
    tiles = _serving(head_dim, {size: own for table in tables for size, own in table.get(architecture, {}).items()})
    if tiles.all_gradients is None:
        return tiles._replace(all_gradients=_serving(head_dim, tables[0][architecture]).all_gradients)
    return tiles


def _serving(head_dim: int, by_size: dict[int, Tiles]) -> Tiles:
    return by_size[min(size for size in by_size if size >= head_dim)]


def smaller_tiles(tile: Tile) -> Iterator[Tile]:
    """Each needs less of the card than the last. A third stage goes first, as it buys the least."""
    for setting, least in (("stages", 2), ("inner", 32), ("outer", 64), ("stages", 1), ("inner", 16), ("outer", 16)):
        while (value := getattr(tile, setting)) > least:
            tile = Tile(**tile._asdict() | {setting: value - 1 if setting == "stages" else value // 2})
            yield tile


def active_table() -> Table:
    """The built-in table, overlaid with the file that FLASHPIPE_TILES names."""
    built_in, _, own = _tables({})
    return {name: {**by_size, **own.get(name, {})} for name, by_size in built_in.items()}


def _tables(tuned: Table) -> tuple[Table, Table, Table]:
    path = os.environ.get("FLASHPIPE_TILES")
    return _cached_table(BUILT_IN_TABLE), tuned, _cached_table(path) if path else {}


@functools.cache
def _cached_table(path: Path | str) -> Table:
    return read_table(Path(path))


def read_table(path: Path) -> Table:
    try:
        stored = json.loads(path.read_text("utf-8"))
        if stored["format_version"] != FORMAT_VERSION:
            raise ValueError(f"its format_version is {stored['format_version']}, not {FORMAT_VERSION}")
        table: Table = {}
        for entry in stored["entries"]:
            tiles = Tiles(**{kernel: Tile(*entry[kernel]) for kernel in Tiles._fields if kernel in entry})
            table.setdefault(entry["architecture"], {})[entry["head_dim"]] = tiles
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise FlashPipeError(
            f"Can't read the tile table {path}: {error!r}. Unset FLASHPIPE_TILES, or copy the tiles.json that "
            "`flashpipe tune` writes."
        ) from error
    return table


def write_table(table: Table, path: Path) -> None:
    entries = ",\n".join(
        "  " + json.dumps({"architecture": name, "head_dim": size, **tiles.by_kernel()})
        for name, by_size in table.items()
        for size, tiles in by_size.items()
    )
    path.write_text(f'{{"format_version": {FORMAT_VERSION}, "entries": [\n{entries}\n]}}\n', "utf-8")
