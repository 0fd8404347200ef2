"""What an image processor gives, as a list of pictures. A tile or a crop that the tower sees alone counts as one."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from hf_flashpipe.errors import FlashPipeError

PIXEL_VALUES = "pixel_values"
GRID = "image_grid_thw"
PIXEL_ARGUMENTS = (PIXEL_VALUES, GRID, "pixel_attention_mask", "image_sizes", "image_position_ids", "spatial_shapes")


@dataclass(frozen=True)
class Pixels:
    """Of one batch. Each tensor has its pictures one after another, along the first dimension."""

    tensors: Mapping[str, Tensor]
    by_row: bool  # whether the model takes them as (rows, pictures, ...)

    @classmethod
    def of(cls, given: Mapping[str, Tensor], *, by_row: bool) -> Self:
        if by_row:  # such a model pads a row with blank pictures, and skips those
            is_real = given[PIXEL_VALUES].flatten(2).any(2)
            given = {name: tensor[is_real.to(tensor.device)] for name, tensor in given.items()}
        pixels = cls(given, by_row)
        for name, sizes in pixels._sizes.items():
            if sum(sizes) != len(given[name]):
                raise FlashPipeError(
                    f"{name} has {len(given[name])} entries, but the batch's {len(pixels)} pictures need {sum(sizes)}. "
                    "Pass on all that the processor gave for these rows."
                )
        return pixels

    def __len__(self) -> int:
        return len(self.tensors.get(GRID, self.tensors[PIXEL_VALUES]))

    def areas(self) -> list[int]:
        """In any unit."""
        for name in (GRID, "spatial_shapes", "image_sizes"):
            if name in self.tensors:
                return self.tensors[name].prod(1).tolist()
        if (positions := self.tensors.get("image_position_ids")) is not None:
            return (positions[..., 0] >= 0).sum(1).tolist()
        return [1] * len(self)

    def arguments(self, pictures: Sequence[int], device: torch.device) -> dict[str, Tensor]:
        """The model's keywords for one row that shows these."""
        parts = {name: tensor.split(self._sizes[name]) for name, tensor in self.tensors.items()}
        joined = {name: torch.cat([own[index] for index in pictures]).to(device) for name, own in parts.items()}
        return {name: tensor[None] if self.by_row else tensor for name, tensor in joined.items()}

    def on_host(self) -> "Pixels":
        return Pixels({name: tensor.detach().cpu() for name, tensor in self.tensors.items()}, self.by_row)

    @functools.cached_property
    def _sizes(self) -> dict[str, list[int]]:
        """Beside a grid, the pixels have an entry for each patch."""
        ones = dict.fromkeys(self.tensors, [1] * len(self))
        return ones | {PIXEL_VALUES: self.areas()} if GRID in self.tensors else ones
