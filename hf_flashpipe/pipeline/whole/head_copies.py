"""Gives every process a copy of a script's head, which its handles then read in the place of the holder's."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from hf_flashpipe.distributed.handles.handle import slot_of
from hf_flashpipe.distributed.handles.shared import Shared
from hf_flashpipe.distributed.ranks import count_ranks
from hf_flashpipe.models.handles.quantized import scales_of


class HeadCopies:
    """Its methods must be called on all ranks, with the model settled."""

    def __init__(self) -> None:
        self._copied: dict[Shared, Any] = {}  # with the handle of each
        self._is_in_use = False

    @torch.inference_mode(False)
    def make(self, weights: Iterable[Any], device: torch.device) -> None:
        self._is_in_use = True
        for handle in (part for weight in weights for part in (weight, *scales_of(weight).values())):
            home: Any = slot_of(handle).home
            if home in self._copied or len(home.holders) == count_ranks():
                continue
            values = home.tensor.data if home.is_here else torch.empty(handle.shape, dtype=handle.dtype, device=device)
            dist.broadcast(values, home.holders[0])
            home.keep_copy(None if home.is_here else values)
            self._copied[home] = handle

    def drop(self, *, only_trained: bool = False) -> None:
        for home, handle in list(self._copied.items()):
            if handle.requires_grad or handle.grad is not None or not only_trained:
                home.keep_copy(None)
                del self._copied[home]

    def drop_if_unused(self) -> None:
        """Before each training step of the single pass, whose plan has no room for them."""
        if not self._is_in_use:
            self.drop()
        self._is_in_use = False
