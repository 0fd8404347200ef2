"""The attention problems that are timed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hf_flashpipe.kernels.mask import Mask, boundaries_of, build_mask
from hf_flashpipe.kernels.tuning.timing import DEVICE

KINDS = ("dense", "packed", "window", "decode")


@dataclass(frozen=True)
class Case:
    """One causal row. The heads are Llama-3-8B's unless given."""

    kind: str
    tokens: int
    document: int = 256
    window: int = 512
    heads: int = 32
    key_heads: int = 8
    dim: int = 128
    dtype: torch.dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32

    @property
    def queries(self) -> int:
        return 1 if self.kind == "decode" else self.tokens

    def inputs(self) -> list[Tensor]:
        """Query, key, value and the output's gradient, stored token by token as in a model."""
        sizes = [(self.queries, self.heads), *[(self.tokens, self.key_heads)] * 2, (self.queries, self.heads)]
        return [torch.randn(1, *size, self.dim, device=DEVICE, dtype=self.dtype).transpose(1, 2) for size in sizes]

    @property
    def lengths(self) -> list[int] | None:
        """Of its documents, if it is causal documents and no more."""
        packed = [min(self.document, self.tokens - start) for start in range(0, self.tokens, self.document)]
        return {"dense": [self.tokens], "packed": packed}.get(self.kind)

    def mask(self) -> Mask:
        positions = torch.arange(self.tokens, device=DEVICE)[None]
        mask = build_mask(
            positions[:, -self.queries :],
            self.tokens,
            causal=True,
            window=self.window if self.kind == "window" else None,
            documents=positions // self.document if self.kind == "packed" else None,
        )
        return mask if self.lengths is None else mask._replace(boundaries=boundaries_of(self.lengths))
