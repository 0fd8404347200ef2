"""Tile sizes for the Triton kernels. A fixed table, so that no new length ever triggers tuning."""

from typing import NamedTuple

import torch

MAX_HEAD_DIM = 256


class Tile(NamedTuple):
    """A program owns `outer` tokens and walks the other side `inner` tokens at a time."""

    outer: int
    inner: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    forward: Tile
    query_gradient: Tile
    key_value_gradient: Tile


# Keyed by the largest head size served. All fit the 99 KiB of shared memory that consumer cards have.
_HALF = {
    64: Tiles(Tile(128, 64, 8, 3), Tile(128, 32, 8, 3), Tile(128, 32, 8, 3)),
    128: Tiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 2), Tile(128, 32, 8, 2)),
    256: Tiles(Tile(64, 32, 8, 2), Tile(32, 32, 8, 1), Tile(32, 32, 8, 1)),
}
# Exact float32 products can't use the matrix units, and large tiles of them take minutes to compile.
_SINGLE = {
    128: Tiles(Tile(32, 32, 4, 1), Tile(32, 32, 8, 1), Tile(32, 32, 8, 1)),
    256: Tiles(Tile(16, 16, 4, 1), Tile(16, 16, 4, 1), Tile(16, 16, 4, 1)),
}


def choose_tiles(head_dim: int, dtype: torch.dtype) -> Tiles:
    table = _SINGLE if dtype == torch.float32 else _HALF
    return table[min(size for size in table if size >= head_dim)]
