"""A micro-batch with a row for each document, for layers that mix tokens in a way of their own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_LEAST_FILLED = 0.75  # of a row, which bounds the padding's share of time and memory


class Rows(NamedTuple):
    """Documents of like length, padded on the right."""

    tokens: Tensor  # (rows, longest): places in the micro-batch. Padding repeats the document's last
    filled: Tensor  # (rows, longest)

    def of(self, packed: Tensor) -> Tensor:
        return packed[0, self.tokens]


class Unpacking(NamedTuple):
    groups: list[Rows]
    places: Tensor  # of each token among the groups' flattened rows

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Unpacking":
        members: list[list[int]] = []
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            if not members or lengths[index] < _LEAST_FILLED * lengths[members[-1][0]]:
                members.append([])
            members[-1].append(index)
        sizes, groups = torch.tensor(lengths)[:, None], []
        for group in members:
            columns, starts = torch.arange(lengths[group[0]]), (sizes.cumsum(0) - sizes)[group]
            groups.append(Rows(starts + columns.minimum(sizes[group] - 1), columns < sizes[group]))
        tokens, filled = (torch.cat([part.flatten() for part in parts]) for parts in zip(*groups, strict=True))
        places = filled.nonzero()[:, 0][tokens[filled].argsort()]
        return cls([Rows(rows.tokens.to(device), rows.filled.to(device)) for rows in groups], places.to(device))

    def pack(self, outputs: Sequence[Tensor]) -> Tensor:
        return torch.cat([output.flatten(0, 1) for output in outputs])[None, self.places]
