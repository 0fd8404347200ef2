"""Holds rows out, and makes one dataset of several sources."""

from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np
from datasets import Dataset

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.limits import MAX_MIXED_ROWS


def column(tokens: Dataset, name: str) -> np.ndarray:
    return tokens.select_columns(name).with_format("arrow")[:][name].to_numpy()


def rows_where(tokens: Dataset, chosen: np.ndarray) -> Dataset:
    return tokens if chosen.all() else tokens.select(chosen.nonzero()[0], keep_in_memory=True)


def hold_out(source: str, tokens: Dataset, fraction: float, seed: int, *, by_window: bool) -> tuple[Dataset, Dataset]:
    """The rest, and the fraction. All that was made of one row of the source stays on one side, unless `by_window`."""
    origins = np.arange(len(tokens)) if by_window else column(tokens, "row")
    numbers = np.unique(origins)
    if (count := max(1, round(fraction * len(numbers)))) >= len(numbers):
        fix = "Lower it" if len(numbers) > 1 else "Lower data.max_length" if by_window else "Leave it out"
        raise FlashPipeError(f"data.eval_fraction would take all {len(numbers)} rows of {source}. {fix}, or add rows.")
    is_held = np.isin(origins, np.random.RandomState(seed).permutation(numbers)[:count])  # the same in every numpy
    return rows_where(tokens, ~is_held), rows_where(tokens, is_held)


def mix(sources: Sequence[Any], weights: Sequence[float | None], seed: int) -> Any:
    """Datasets or streams. With weights, rows are drawn by those until each source has been through once."""
    if len(sources) == 1:
        return sources[0]
    if not (given := [weight for weight in weights if weight]):
        if isinstance(sources[0], Dataset):
            return datasets.concatenate_datasets(list(sources))
        return datasets.interleave_datasets(list(sources), stopping_strategy="all_exhausted_without_replacement")
    shares = [weight / sum(given) for weight in given]
    sizes = [len(source) / share for source, share in zip(sources, shares, strict=True) if isinstance(source, Dataset)]
    if max(sizes, default=0) > MAX_MIXED_ROWS:
        raise FlashPipeError(
            f"The weights in data.train make an epoch of {max(sizes):,.0f} rows, which is above the limit of "
            f"{MAX_MIXED_ROWS:,}. Give the large source fewer `rows`, or set data.streaming."
        )
    return datasets.interleave_datasets(list(sources), shares, seed, stopping_strategy="all_exhausted")
