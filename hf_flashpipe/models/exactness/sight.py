"""Gives a tiny copy a batch with pictures, and finds what those reach."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hf_flashpipe.models.batches import NO_LABEL
from hf_flashpipe.models.boundaries import ADDITIONS
from hf_flashpipe.models.exactness.parts import watching
from hf_flashpipe.models.families import Family, Sight
from hf_flashpipe.models.pictures.batch import TOKEN_TYPES
from hf_flashpipe.models.pictures.examples import features_of, random_pixels
from hf_flashpipe.models.pictures.pixels import PIXEL_VALUES

_SIZES = ((2, 2), (1, 2), (3, 1))
_PICTURES_BY_ROW = ((), (0, 1), (2,), ())


def with_pictures(tiny: Any, family: Family, text: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Sight]:
    """The rows of `text` with no, one and two pictures in them. Whether their tokens see both ways is left open."""
    backbone, device = tiny.get_submodule(family.backbone), text["input_ids"].device
    pixels, given = random_pixels(backbone, _SIZES), dict[str, Any]()
    with watching(tiny, list(family.non_text_modules)) as calls, torch.no_grad():
        counts = [len(features_of(backbone, pixels.arguments([index], device))) for index in range(len(pixels))]
        batch = _rows(text, counts, tiny.config.image_token_id) | pixels.arguments(range(len(pixels)), device)
        if pixels.by_row:
            batch[PIXEL_VALUES] = _padded_by_row(batch[PIXEL_VALUES][0])
        for name in inspect.signature(type(backbone).forward).parameters.keys() & TOKEN_TYPES:
            batch[name] = (batch["input_ids"] == tiny.config.image_token_id).long()
        decoder = tiny.get_submodule(family.decoder)
        with decoder.register_forward_pre_hook(lambda _, __, keywords: given.update(keywords), with_kwargs=True):
            tiny(**batch, use_cache=False)
    modules = tuple(name for name in family.non_text_modules if name in dict(calls))
    return batch, Sight(modules, pixels.by_row, additions=len(given.get(ADDITIONS) or ()))


def _rows(text: Mapping[str, Tensor], counts: list[int], token: int) -> dict[str, Tensor]:
    """Each picture follows a token of text."""
    rows = []
    for ids, mask, pictures in zip(text["input_ids"], text["attention_mask"], _PICTURES_BY_ROW, strict=True):
        words = ids[mask.bool()].tolist()
        opening = [
            one for word, index in zip(words, pictures, strict=False) for one in (word, *[token] * counts[index])
        ]
        rows.append(ids.new_tensor(opening + words[len(pictures) :]))
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
    real = ids >= 0
    return {
        "input_ids": ids * real,
        "attention_mask": real.long(),
        "labels": ids.masked_fill(~real | (ids == token), NO_LABEL),
    }


def _padded_by_row(tiles: Tensor) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence([tiles[list(own)] for own in _PICTURES_BY_ROW], batch_first=True)
