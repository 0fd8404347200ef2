"""Training rows that are read and tokenised as the run needs them."""

import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import datasets
import torch

from hf_flashpipe.data.encoding import FEATURES, Encoder
from hf_flashpipe.data.examples import read_examples
from hf_flashpipe.data.files.source import Source
from hf_flashpipe.data.mixing import mix
from hf_flashpipe.data.notes import describe
from hf_flashpipe.errors import FlashPipeError

SAMPLED_ROWS = 1000  # of each source, which are checked and summarised before the run
_SHUFFLED_ROWS = 10_000
_MOST_BAD_ROWS = 100  # in a row


class Stream(torch.utils.data.IterableDataset[dict[str, Any]]):
    """Endless, and the same each time and on every rank. So a run resumes exactly, by passing over what it has had.

    A bad row gets a warning and is left out, as it may come days into a run.
    """

    def __init__(self, sources: Sequence[Source], encoder: Encoder, known_notes: set[str], warns: bool) -> None:
        self._sources, self._encoder, self._told, self._warns = sources, encoder, set(known_notes), warns
        self._bad_rows = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        seed, weights = self._encoder.settings.seed, [source.settings.weight for source in self._sources]
        for epoch in itertools.count():
            streams = [
                datasets.IterableDataset.from_generator(_Unhashed(self._rows, source), FEATURES)
                for source in self._sources
            ]
            yield from mix(streams, weights, seed + epoch).shuffle(seed + epoch, buffer_size=_SHUFFLED_ROWS)

    def _rows(self, source: Source) -> Iterator[dict[str, Any]]:
        for row in self._encoder.encode(source.name, read_examples(source, self._pass_over), self._pass_over):
            self._bad_rows = 0
            for note in row["notes"]:
                if (outcome := describe(note, self._encoder.settings.max_length)) is not None:
                    self._warn(note, f"{source.name}, from {row['place']} on: {outcome}.")
            if row["trained"]:
                yield row

    def _pass_over(self, error: FlashPipeError) -> None:
        self._bad_rows += 1
        if self._bad_rows > _MOST_BAD_ROWS:
            raise error
        self._warn(str(error), f"A row is left out: {error}")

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
