"""A vision tower and its projector as a chunk, so that they are profiled like any other part."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.models.pictures.examples import features_of, random_pixels
from hf_flashpipe.planner.costs import Recomputation


class TowerChunk:
    """Its micro-batch is one random picture, of about so many tokens if the model takes any size."""

    head = None

    def __init__(self, backbone: nn.Module, tokens: int, device: torch.device) -> None:
        self._backbone = backbone
        side = max(1, round(tokens**0.5))
        self.picture = random_pixels(backbone, [(side, side)]).arguments([0], device)

    def parameters(self) -> Sequence[Tensor]:
        return list(self._backbone.parameters())

    def head_parameters(self) -> Sequence[Tensor]:
        return []

    def empty_input(self, picture: dict[str, Tensor]) -> Tensor:
        raise NotImplementedError("It is the first chunk.")

    @torch.no_grad()
    def empty_output(self, picture: dict[str, Tensor]) -> Tensor:
        return self.forward(picture, None, Recomputation())

    def forward(self, picture: dict[str, Tensor], activation: None, recomputation: Recomputation) -> Tensor:
        return features_of(self._backbone, picture)

    def compile_layers(self, *_: Any, **__: Any) -> None:
        """A tower is never compiled."""
