"""The pictures that one micro-batch shows."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from hf_flashpipe.models.pictures.batch import Pictures, Span


class Piece(NamedTuple):
    """Tokens of a micro-batch, and where they stood in their batch."""

    pictures: Pictures | None  # the batch's
    columns: Span


class Merge(NamedTuple):
    """One call of the model's forward that merges pictures, on so many of the micro-batch's flattened tokens."""

    tokens: int
    arguments: Mapping[str, Tensor]  # empty on a stage that has no pixels
    repeats_picture: bool = False  # a lone one of a single token, on which Mistral 3's forward fails


@dataclass(frozen=True)
class Shown:
    count: int  # of the pictures
    merges: tuple[Merge, ...]
    positions: Tensor | None  # these two as in `Pictures`, but for the micro-batch and on its device
    lookahead: Tensor | None

    @classmethod
    def of(cls, pieces: Sequence[Piece], text_positions: Tensor, device: torch.device) -> Self | None:
        """`pieces` fill the (rows, tokens) of `text_positions` in order. None if they are plain text."""
        if not (batches := [piece.pictures for piece in pieces if piece.pictures]):
            return None
        count, merges = 0, []
        for _, run in itertools.groupby(pieces, lambda piece: id(piece.pictures)):  # batches are padded differently
            own = list(run)
            pictures, tokens = own[0].pictures, sum(stop - start for _, (_, start, stop) in own)
            indices = [index for piece in own for index in pictures.inside(piece.columns)] if pictures else []
            pixels = pictures.pixels if pictures and indices else None
            repeats = bool(pictures and sum(pictures.spans[n].stop - pictures.spans[n].start for n in indices) == 1)
            merges.append(Merge(tokens, pixels.arguments(indices * (1 + repeats), device) if pixels else {}, repeats))
            count += len(indices)
        positions = lookahead = None
        if axes := max(0 if batch.positions is None else len(batch.positions) for batch in batches):
            positions = _gathered("positions", pieces, text_positions.expand(axes, -1, -1)).to(device)
        if (ahead := _gathered("lookahead", pieces, torch.zeros_like(text_positions))).any():
            lookahead = ahead.to(device)
        return cls(count, tuple(merges), positions, lookahead)

    def to(self, device: torch.device) -> "Shown":
        merges = (merge._replace(arguments=send_to_device(merge.arguments, device)) for merge in self.merges)
        positions, lookahead = (None if one is None else one.to(device) for one in (self.positions, self.lookahead))
        return Shown(self.count, tuple(merges), positions, lookahead)

    def without_pixels(self) -> "Shown":
        return replace(self, merges=())


def keeping_pictures_whole(sizes: Sequence[int], pieces: Sequence[Piece]) -> tuple[int, ...]:
    """The sizes of the slices, with each cut that would split a picture moved to before it.

    The pieces fill one row, or several that are cut at the same columns.
    """
    continues = torch.cat(
        [
            pictures.continuing(columns) if pictures else torch.zeros(columns.stop - columns.start, dtype=torch.bool)
            for pictures, columns in pieces
        ]
    )
    continues = continues.view(-1, sum(sizes)).any(0)
    latest_start = torch.arange(len(continues)).masked_fill(continues, 0).cummax(0).values.tolist()
    bounds = [0]
    for bound in itertools.accumulate(sizes[:-1]):
        # A recurrent layer takes a slice of one token for a step of decoding.
        if (moved := latest_start[bound]) == bound or moved > bounds[-1] + 1:
            bounds.append(moved)
    return tuple(stop - start for start, stop in itertools.pairwise([*bounds, len(continues)]))


def _gathered(column: str, pieces: Sequence[Piece], default: Tensor) -> Tensor:
    """A column of `Pictures` for these tokens. `default` has its shape, and stands in where a batch lacks it."""
    flat, done = default.flatten(-2).clone(), 0
    for pictures, (row, start, stop) in pieces:
        if (values := getattr(pictures, column, None)) is not None:
            flat[..., done : done + stop - start] = values[..., row, start:stop]
        done += stop - start
    return flat.view(default.shape)
