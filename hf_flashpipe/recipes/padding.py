"""Rows as a padded batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hf_flashpipe.data.formats.readers import NO_LABEL
from hf_flashpipe.data.pictures.files import digest
from hf_flashpipe.data.pictures.processor import PictureProcessor
from hf_flashpipe.data.rows import naming_the_row
from hf_flashpipe.integrations.trainer.reference import PICTURE_DIGESTS


def pad_rows(rows: list[dict[str, list[int]]]) -> dict[str, Tensor]:
    """Padding is told by its place, not its id. So any id serves, and an end token that pads keeps its label."""

    def padded(lists: list[list[int]], value: int) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in lists], True, value)

    return {
        "input_ids": padded([row["input_ids"] for row in rows], 0),
        "attention_mask": padded([[1] * len(row["input_ids"]) for row in rows], 0),
        "labels": padded([row["labels"] for row in rows], NO_LABEL),
    }


@dataclass(frozen=True)
class WithPictures:
    """A collator that adds the rows' pixels to what `pad` gives. That may be two halves, which both show them."""

    pad: Callable[[list[Any]], dict[str, Tensor]]
    processor: PictureProcessor

    def __call__(self, rows: list[dict[str, Any]]) -> dict[str, Tensor]:
        batch = self.pad(rows)
        if not any(row["pictures"] for row in rows):
            return batch
        halves = len(batch["input_ids"]) // len(rows)
        with naming_the_row("The data", " or ".join(row["place"] for row in rows if row["pictures"])):
            batch |= self.processor.beside(batch["input_ids"], [row["pictures"] for row in rows] * halves)
        if halves > 1:
            batch[PICTURE_DIGESTS] = torch.tensor(
                [digest(row["pictures"]) if row["pictures"] else 0 for row in rows] * halves
            )
        return batch
