"""The pictures of a call of `generate`. transformers' loop sees text alone, and each pass gets its pictures here."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_flashpipe.models.pictures.batch import Pictures, Span
from hf_flashpipe.models.pictures.shown import Piece, Shown


class PromptPictures:
    def __init__(self, pictures: Pictures, shape: torch.Size) -> None:
        self._pictures = pictures
        self._rows, self._tokens = shape

    @classmethod
    def take_from(cls, model: PreTrainedModel, input_ids: Any, keywords: dict[str, Any]) -> "PromptPictures | None":
        """Takes their keywords out of `keywords`."""
        inputs = keywords | {"input_ids": input_ids}
        pictures = Pictures.take_from(model, inputs)
        for name in list(keywords):
            if name not in inputs or (name == "position_ids" and inputs[name] is not keywords[name]):
                del keywords[name]
        return cls(pictures, input_ids.shape) if pictures else None

    def shown_in(self, shape: torch.Size, cached: int) -> Shown | None:
        """For a pass of so many rows and tokens, after the `cached` ones. Beams and samples repeat a prompt's row."""
        (rows, tokens), pictures = shape, self._extended_to(cached + shape[1])
        pieces = [Piece(pictures, Span(row * self._rows // rows, cached, cached + tokens)) for row in range(rows)]
        return Shown.of(pieces, torch.zeros(shape, dtype=torch.long), torch.device("cpu"))

    def _extended_to(self, tokens: int) -> Pictures:
        """New tokens go on from the prompt's highest position, along all axes."""
        positions, lookahead, added = self._pictures.positions, self._pictures.lookahead, tokens - self._tokens
        if positions is not None:
            later: Tensor = positions[-3:].amax((0, 2))[:, None] + 1 + torch.arange(added)
            positions = torch.cat([positions[-3:], later.expand(3, -1, -1)], 2)
        if lookahead is not None:
            lookahead = torch.nn.functional.pad(lookahead, (0, added))
        return replace(self._pictures, positions=positions, lookahead=lookahead)
