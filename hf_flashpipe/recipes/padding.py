"""Rows as a padded batch."""

import torch
from torch import Tensor

from hf_flashpipe.data.formats.readers import NO_LABEL


def pad_rows(rows: list[dict[str, list[int]]]) -> dict[str, Tensor]:
    """Padding is told by its place, not its id. So any id serves, and an end token that pads keeps its label."""

    def padded(lists: list[list[int]], value: int) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in lists], True, value)

    return {
        "input_ids": padded([row["input_ids"] for row in rows], 0),
        "attention_mask": padded([[1] * len(row["input_ids"]) for row in rows], 0),
        "labels": padded([row["labels"] for row in rows], NO_LABEL),
    }
