"""Random pictures in the form that a model's processor would give them, made from its config alone."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.models.pictures.pixels import GRID, PIXEL_VALUES, Pixels

Size = tuple[int, int]  # in tokens, for a model that takes pictures of any size

_COLOURS = 3


def random_pixels(backbone: nn.Module, sizes: Sequence[Size]) -> Pixels:
    """The form goes by the keywords that `backbone` takes. An unknown one fails when it is run."""
    config: Any = backbone.config
    names, tower = inspect.signature(type(backbone).forward).parameters, config.vision_config
    patch, merge = first_side(tower.patch_size), patches_per_side(config)
    grids = torch.tensor(sizes) * merge
    if GRID in names:
        width = _COLOURS * getattr(tower, "temporal_patch_size", 1) * patch**2
        tensors = {
            PIXEL_VALUES: torch.rand(int(grids.prod(1).sum()), width),
            GRID: nn.functional.pad(grids, (1, 0), value=1),
        }
    elif "image_position_ids" in names:
        # Gemma 4 without a tower takes its patches merged already.
        tensors = (
            _patches(grids, patch) if hasattr(tower, "num_hidden_layers") else _patches(grids // merge, patch * merge)
        )
    elif "spatial_shapes" in names:
        patches = _patches(grids, patch)
        tensors = {
            "spatial_shapes": grids,
            "pixel_attention_mask": patches.pop("image_position_ids")[..., 0] >= 0,
        } | patches
    elif tower.model_type == "pixtral":
        tensors = {PIXEL_VALUES: torch.rand(len(sizes), _COLOURS, *grids.amax(0) * patch), "image_sizes": grids * patch}
    else:
        side = first_side(tower.image_size)
        tiles = {PIXEL_VALUES: torch.rand(len(sizes), _COLOURS, side, side)}
        return Pixels(tiles, by_row="pixel_attention_mask" in names)
    return Pixels(tensors, by_row=False)


def features_of(backbone: Any, arguments: dict[str, Tensor]) -> Tensor:
    """The tower's and the projector's result, with a row for each token."""
    found = backbone.get_image_features(**arguments, return_dict=True).pooler_output
    return torch.cat([part.flatten(end_dim=-2) for part in ([found] if isinstance(found, Tensor) else found)])


def patches_per_side(config: Any) -> int:
    """Of the square of patches that becomes one token."""
    tower = config.vision_config
    if tokens := getattr(config, "mm_tokens_per_image", None):
        return int(first_side(tower.image_size) // first_side(tower.patch_size) / tokens**0.5)
    names = ("spatial_merge_size", "pooling_kernel_size", "scale_factor", "downsample_factor")
    found = next(filter(None, (getattr(owner, name, None) for name in names for owner in (config, tower))), None)
    return found or round(1 / getattr(config, "downsample_ratio", 1))


def first_side(size: int | Sequence[int]) -> int:
    return size if isinstance(size, int) else size[0]


def _patches(grids: Tensor, side: int) -> dict[str, Tensor]:
    """Each picture as a list of patches, padded to the longest, with the column and the row of each."""
    places = [
        torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1) for rows, columns in grids.tolist()
    ]
    positions = nn.utils.rnn.pad_sequence(places, batch_first=True, padding_value=-1)
    return {PIXEL_VALUES: torch.rand(*positions.shape[:2], _COLOURS * side**2), "image_position_ids": positions}
