"""What both backends need to know beyond the tensors and the mask."""

from typing import NamedTuple

from torch import Tensor


class Scoring(NamedTuple):
    """How a query-key product becomes a weight."""

    scale: float  # positive
    softcap: float | None = None
    dropout_p: float = 0.0
    seed: Tensor | None = None  # one int64, with dropout: the backward draws the same numbers from it
