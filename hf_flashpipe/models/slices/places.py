"""Where a slice stands in its rows, and which keys it sees."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from hf_flashpipe.kernels.earlier_keys import AllKeys, KeysInWindow, Reach
from hf_flashpipe.kernels.mask import Mask, build_mask
from hf_flashpipe.kernels.slice_attention import SliceMask
from hf_flashpipe.planner.slices import keeps_a_window
from hf_flashpipe.runtime.layers.context import Context


@dataclass(frozen=True, eq=False)
class Slice:
    """Some columns of rows that are too long for one micro-batch."""

    start: int
    stop: int
    document_start: int  # the earliest of the documents in its first column
    documents: Tensor  # (rows, all their tokens), never descending. The slices of a chain share these two
    real: Tensor | None  # false for padding

    @property
    def is_last(self) -> bool:
        return self.stop == self.documents.shape[1]

    def mask_for(
        self, layer: nn.Module, window: int | None, context: Context, later_keys: Tensor | None = None
    ) -> SliceMask:
        tokens = self.documents.shape[1]
        if layer not in context.carried:
            if window and keeps_a_window(window, tokens):
                context.carried[layer] = KeysInWindow(window, context.has_backward)
            else:
                context.carried[layer] = AllKeys(tokens)
        first_key = max(self.document_start, self.start - (window or tokens) + 1)
        build = functools.partial(self._mask, first_key, window, context, later_keys)
        return SliceMask(context.carried[layer], Reach(first_key, self.start, self.stop), build)

    def _mask(self, first_key: int, window: int | None, context: Context, later_keys: Tensor | None) -> Mask:
        """The layers share it until another slice runs."""
        owner, mask = context.carried.get(window, (None, None))
        if owner is not self:
            seen = slice(first_key, self.stop)
            positions = torch.arange(self.start - first_key, self.stop - first_key, device=self.documents.device)
            mask = build_mask(
                positions.expand(len(self.documents), -1),
                self.stop - first_key,
                causal=True,
                window=window,
                documents=self.documents[:, seen],
                real_keys=None if self.real is None else self.real[:, seen],
                later_keys=later_keys,
            )
            context.carried[window] = self, mask
        return mask


def cut_rows(documents: Tensor, real: Tensor, sizes: Sequence[int], device: torch.device) -> list[Slice]:
    """The tensors are as a `Slice` has them, but on the host. `sizes` are the slices' columns."""
    bounds = [0, *accumulate(sizes)]
    starts = torch.searchsorted(documents.contiguous(), documents[:, bounds[:-1]]).amin(0).tolist()
    shared = documents.to(device), None if real.all() else real.to(device)
    return [Slice(*ends, start, *shared) for ends, start in zip(pairwise(bounds), starts, strict=True)]
