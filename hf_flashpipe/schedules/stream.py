"""Without a flush, all batches form one stream of micro-batches under 1F1B. This cuts it into calls of the model.

Call t ends on every stage with the last backward of batch t - max(lags). So the user's `optimizer.step()` applies the
same batch's gradient everywhere, although the stages get there at different times.
"""

import math
from collections.abc import Sequence
from itertools import accumulate

from hf_flashpipe.schedules.placement import Placement
from hf_flashpipe.schedules.program import Window


class Stream:
    """Micro-batches are numbered from `first`, which stays small so that equal calls give equal windows."""

    def __init__(self, placement: Placement, lags: Sequence[int]) -> None:
        self.placement, self.lags = placement, lags
        self.first = 0
        self.sizes: list[int] = []  # the micro-batches of each unfinished batch, oldest first
        self._forwarded = self._backwarded = [0] * placement.stages

    def admit(self, microbatches: int) -> None:
        self.sizes.append(microbatches)

    def advance(self, *, draining: bool = False) -> Window:
        """The next call's work. If it `updates`, the oldest batch is finished, and the numbering moves on."""
        ends = [self.first + total for total in accumulate(self.sizes)]
        updates = draining or len(ends) > max(self.lags)
        forwarded, backwarded = [], []
        for stage, lag in enumerate(self.lags):
            lookahead = self.placement.warmup(stage) * self.placement.replicas[stage]
            # Later batches than this need a weight version that doesn't exist yet.
            limit = ends[: lag + 1][-1]
            # Even the start-up runs the oldest batch's forwards on every stage, so that there is a loss to return.
            forwarded.append(min(limit, max(ends[0], (ends[0] if updates else self.first) + lookahead)))
            backwarded.append(ends[0] if updates else max(self.first, ends[0] - 1 - lookahead))
        window = Window(
            tuple(map(range, self._forwarded, forwarded)), tuple(map(range, self._backwarded, backwarded)), updates
        )

        shift = 0
        if updates:
            del self.sizes[0]
            self.first = ends[0] % math.lcm(*self.placement.replicas)  # keeps every replica's turn
            shift = ends[0] - self.first
        self._forwarded, self._backwarded = ([index - shift for index in done] for done in (forwarded, backwarded))
        return window
