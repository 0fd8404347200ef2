"""Training rows that are read and tokenised as the run needs them."""

import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import datasets
import numpy as np
import torch

from hf_flashpipe.data.encoding import FEATURES, Encoder
from hf_flashpipe.data.examples import read_examples
from hf_flashpipe.data.files.source import Source
from hf_flashpipe.data.mixing import mix
from hf_flashpipe.data.notes import CUT, describe
from hf_flashpipe.errors import FlashPipeError

SAMPLED_ROWS = 1000  # of each source, which are checked and summarised before the run
_SHUFFLED_ROWS = 10_000
_MOST_BAD_ROWS = 100  # in a row


class Stream(torch.utils.data.IterableDataset[dict[str, Any]]):
    """Endless, and the same each time and on every rank. So a run resumes exactly, by passing over what it has had.

    A bad row gets a warning and is left out, as it may come days into a run.
    """

    def __init__(self, sources: Sequence[Source], encoder: Encoder, known_notes: set[str], warns: bool) -> None:
        self._sources = sources
        self._encoder = encoder
        self._told = set(known_notes)
        self._warns = warns
        self._bad_rows = 0
        # Of each source, the rows that were read, cut and left out. A loader's worker may be the one that counts.
        self._counts = torch.zeros(len(sources), 3, dtype=torch.int64).share_memory_()

    def describe(self) -> list[str]:
        """A sentence for each source, as far as it has been read. That is ahead of the training, for the shuffle."""
        return [
            f"{read:,} rows were read, of which {cut:,} were cut at data.max_length and {left_out:,} left out."
            for read, cut, left_out in self._counts.tolist()
        ]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        seed, weights = self._encoder.settings.seed, [source.settings.weight for source in self._sources]
        for epoch in itertools.count():
            streams = [
                datasets.IterableDataset.from_generator(_Unhashed(self._rows, number), FEATURES)
                for number in range(len(self._sources))
            ]
            yield from mix(streams, weights, seed + epoch).shuffle(seed + epoch, buffer_size=_SHUFFLED_ROWS)

    def _rows(self, number: int) -> Iterator[dict[str, Any]]:
        source, limit = self._sources[number], self._encoder.lengths.limit
        counts, totals = np.zeros(3, np.int64), self._counts[number].numpy()

        def count(*, is_cut: bool = False, is_left_out: bool = False) -> None:
            counts[:] += 1, is_cut, is_left_out
            np.maximum(totals, counts, out=totals)  # so that a row counts once, however often the stream starts again

        def pass_over(error: FlashPipeError) -> None:
            self._bad_rows += 1
            if self._bad_rows > _MOST_BAD_ROWS:
                raise error
            count(is_left_out=True)
            self._warn(str(error), f"A row is left out: {error}")

        examples = read_examples(source, self._encoder.picture_fault, pass_over)
        for row in self._encoder.encode(source.name, examples, pass_over):
            self._bad_rows = 0
            is_cut = bool(row["trained"]) and row["uncut_length"] > row["length"]
            count(is_cut=is_cut, is_left_out=not row["trained"])
            for note in row["notes"] + [CUT] * is_cut:
                if (outcome := describe(note, limit)) is not None:
                    self._warn(note, f"{source.name}, from {row['place']} on: {outcome}.")
            if row["trained"]:
                yield row

    def _warn(self, subject: str, sentence: str) -> None:
        if self._warns and subject not in self._told:
            self._told.add(subject)
            warnings.warn(sentence, stacklevel=1)


class _Unhashed(functools.partial[Any]):
    """`datasets` would pickle the tokenizer and the sources, to name a cache that a stream doesn't have."""

    def __reduce__(self) -> Any:
        return str, ()

    def __deepcopy__(self, _: object) -> "_Unhashed":
        return self
