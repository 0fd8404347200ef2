"""The pictures of one batch, and all that they change about its tokens."""

import inspect
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import Family
from hf_flashpipe.models.pictures.pixels import GRID, PIXEL_ARGUMENTS, PIXEL_VALUES, Pixels

TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # 0 for text and 1 for a picture
PICTURE_ARGUMENTS = (*PIXEL_ARGUMENTS, *TOKEN_TYPES)

_OTHER_MEDIA = {"video": re.compile("video|second_per_grid"), "sound": re.compile("audio|input_features|input_values")}


class Span(NamedTuple):
    """Some columns of a row."""

    row: int
    start: int
    stop: int


@dataclass(frozen=True)
class Pictures:
    """Every rank has all of it but the pixels. The other tensors are on the host."""

    spans: tuple[Span, ...]  # from each picture's first token to its last
    pixels: Pixels | None
    positions: Tensor | None  # (axes, rows, tokens), where the model counts in a picture's height and width too
    lookahead: Tensor | None  # (rows, tokens): how many later tokens each sees, being in one picture with them

    @classmethod
    def take_from(cls, model: PreTrainedModel, inputs: dict[str, Any]) -> Self | None:
        """Takes their keywords out of `inputs`, and leaves position_ids of (rows, tokens) at most."""
        refuse_other_media(inputs)
        family, token, input_ids = Family.of(model), picture_token(model), inputs.get("input_ids")
        if family.sight is None or token is None:
            if inputs.get(PIXEL_VALUES) is not None:
                reason = family.picture_fault or f"{type(model).__name__} has no vision tower"
                raise FlashPipeError(f"The batch holds {PIXEL_VALUES}, but {reason}. Train it on text alone.")
            return None
        if not isinstance(input_ids, Tensor) or input_ids.ndim != 2:  # which the caller refuses
            return None
        popped = {name: inputs.pop(name, None) for name in PICTURE_ARGUMENTS}
        given = {name: torch.as_tensor(value) for name, value in popped.items() if value is not None}
        input_ids, types = input_ids.cpu(), _take_token_types(given, input_ids.shape)
        pixels = None
        if PIXEL_VALUES in given and given[PIXEL_VALUES].numel():
            pixels = Pixels.of(given, by_row=family.sight.takes_pictures_by_row)
        spans = _find_spans(input_ids == token, pixels) if pixels else ()
        positions = _take_positions(model, inputs, given.get(GRID), types)
        lookahead = _count_ahead(types == 1) if family.sight.both_ways and types is not None and types.any() else None
        is_plain = not spans and positions is None and lookahead is None
        return None if is_plain else cls(spans, pixels or None, positions, lookahead)

    def without_pixels(self) -> Self:
        return replace(self, pixels=None)

    def inside(self, columns: Span) -> list[int]:
        """The pictures that start there."""
        row, start, stop = columns
        return [index for index, span in enumerate(self.spans) if span.row == row and start <= span.start < stop]

    def continuing(self, columns: Span) -> Tensor:
        """For each of these tokens, whether a slice that began there would split a picture."""
        row, start, stop = columns
        found = torch.zeros(stop, dtype=torch.bool)
        for span in self.spans:
            if span.row == row:
                found[span.start + 1 : span.stop] = True
        if self.lookahead is not None:
            found[1:] |= self.lookahead[row, : stop - 1] > 0
        return found[start:]


def picture_token(model: PreTrainedModel) -> int | None:
    """The placeholder that a picture's features replace."""
    return model.config.image_token_id if Family.of(model).sight else None


def count_pictures(config: PreTrainedConfig, inputs: Mapping[str, Any]) -> tuple[int, int]:
    """And their tokens, for a plan. That may come before the model is checked."""
    given = {name: inputs[name] for name in PIXEL_ARGUMENTS if isinstance(inputs.get(name), Tensor)}
    if PIXEL_VALUES not in given or (token := getattr(config, "image_token_id", None)) is None:
        return 0, 0
    pixels = given[PIXEL_VALUES]
    count = int(pixels.flatten(2).any(2).sum()) if pixels.ndim == 5 else len(given.get(GRID, pixels))
    return count, int((inputs["input_ids"] == token).sum())


def refuse_other_media(inputs: Mapping[str, Any]) -> None:
    for (medium, pattern), (name, value) in itertools.product(_OTHER_MEDIA.items(), inputs.items()):
        if value is not None and pattern.search(name):
            raise FlashPipeError(f"A pipeline takes text and pictures, but no {medium} ({name}). Leave that out.")


def _take_token_types(given: dict[str, Tensor], shape: torch.Size) -> Tensor | None:
    found = {name: given.pop(name).cpu() for name in TOKEN_TYPES if name in given}
    for name, types in found.items():
        if types.shape != shape:
            raise FlashPipeError(
                f"{name} has the shape {tuple(types.shape)} and input_ids {tuple(shape)}. Both must be (rows, tokens)."
            )
        if (types > 1).any():
            raise FlashPipeError(f"{name} marks video or sound, but a pipeline takes text and pictures. Leave it out.")
    return next(iter(found.values()), None)


def _take_positions(model: Any, inputs: dict[str, Any], grid: Tensor | None, types: Tensor | None) -> Tensor | None:
    """As the backbone works them out, which needs no weights. With four axes, the first is the text's own."""
    if (given := inputs.get("position_ids")) is not None:
        if given.ndim != 3:
            return None
        inputs["position_ids"] = given[0] if len(given) == 4 else None
        return given.cpu().expand(-1, *inputs["input_ids"].shape)
    find = getattr(model.get_submodule(Family.of(model).backbone), "get_rope_index", None)
    if find is None or grid is None or not len(grid):
        return None
    mask, names = inputs.get("attention_mask"), inspect.signature(find).parameters
    if types is None and TOKEN_TYPES[0] in names:
        raise FlashPipeError(f"The batch has pictures, but no {TOKEN_TYPES[0]}. Pass on all that the processor gave.")
    known = {GRID: grid.cpu(), TOKEN_TYPES[0]: types, "attention_mask": None if mask is None else mask.cpu()}
    return find(inputs["input_ids"].cpu(), **{name: value for name, value in known.items() if name in names})[0]


def _count_ahead(is_picture: Tensor) -> Tensor:
    columns = torch.arange(is_picture.shape[1])
    next_text = columns.where(~is_picture, len(columns)).flip(1).cummin(1).values.flip(1)
    return (next_text - columns - 1).clamp(min=0)


def _find_spans(is_placeholder: Tensor, pixels: Pixels) -> tuple[Span, ...]:
    """A model fills its placeholder tokens with the pictures' features in order, across the rows."""
    places = is_placeholder.nonzero()
    for counts in _likely_counts(is_placeholder, pixels):
        if min(counts) > 0 and sum(counts) == len(places):
            ends = [(own[0].tolist(), own[-1].tolist()) for own in places.split(counts)]
            if all(first[0] == last[0] for first, last in ends):
                return tuple(Span(row, start, last + 1) for (row, start), (_, last) in ends)
    raise FlashPipeError(
        f"The batch's {len(pixels)} pictures or tiles don't match its {len(places)} picture tokens. Give input_ids "
        "and pixel_values from one call of the processor, and don't truncate a row inside a picture."
    )


def _likely_counts(is_placeholder: Tensor, pixels: Pixels) -> Iterator[Sequence[int]]:
    """Of each picture's tokens: a run of them, unless pictures touch or have breaks inside."""
    apart = torch.nn.functional.pad(is_placeholder, (0, 1)).flatten()
    values, lengths = apart.unique_consecutive(return_counts=True)
    if len(runs := lengths[values].tolist()) == len(pixels):
        yield runs
    for areas in (pixels.areas(), [1] * len(pixels)):
        yield [sum(runs) * area // max(1, sum(areas)) for area in areas]
