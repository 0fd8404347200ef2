"""Counts the bytes that the forward kernel loads and stores, by running it in Triton's interpreter."""

import argparse
import os
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch

from hf_flashpipe.kernels.backends.interface import Scoring
from hf_flashpipe.kernels.tiles import choose_tiles
from hf_flashpipe.kernels.tuning.cases import Case


def count_bytes(case: Case, architecture: str) -> int:
    """Every request counts, also those that a GPU would serve from its L2 cache."""
    from triton.runtime.interpreter import InterpreterBuilder

    from hf_flashpipe.kernels.triton import backend as triton_backend

    moved = []

    def counting(method: Callable[..., Any], mask_index: int) -> Callable[..., Any]:
        def counted(builder: Any, pointers: Any, *rest: Any, **options: Any) -> Any:
            elements = np.broadcast_to(rest[mask_index].data, pointers.data.shape).astype(bool).sum()
            moved.append(int(elements) * pointers.get_element_ty().primitive_bitwidth // 8)
            return method(builder, pointers, *rest, **options)

        return counted

    query, key, value, _ = case.inputs()
    with mock.patch.multiple(
        InterpreterBuilder,
        create_masked_load=counting(InterpreterBuilder.create_masked_load, 0),
        create_masked_store=counting(InterpreterBuilder.create_masked_store, 1),
    ):
        tiles = choose_tiles(architecture, case.dim, case.dtype)
        triton_backend.forward(query, key, value, case.mask(), Scoring(case.dim**-0.5), tiles.by_kernel())
    return sum(moved)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    tokens = parser.parse_args(argv).tokens
    if os.environ.get("TRITON_INTERPRET") != "1":
        parser.error("set TRITON_INTERPRET=1")

    # Unfused attention writes and reads the scores, then the weights, and touches query, key, value and output once.
    print(f"unfused, by formula: {(4 * tokens**2 + 4 * tokens * Case.dim) * 2 / 2**20:.1f} MiB")
    for kind in ("dense", "window", "packed"):
        case = Case(kind, tokens, heads=1, key_heads=1, dtype=torch.float16)
        print(f"flashpipe, {kind}, counted: {count_bytes(case, 'sm_80') / 2**20:.1f} MiB", flush=True)


if __name__ == "__main__":
    main()
