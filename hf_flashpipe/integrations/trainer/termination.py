"""Turns a signal to any rank into a decision of all."""

from collections import deque
from typing import Any

import torch
import torch.distributed as dist

from hf_flashpipe.distributed import signals
from hf_flashpipe.distributed.ranks import count_ranks


class VoteToStop:
    """The ranks vote after each step. A pipeline that doesn't flush counts the votes `lag` steps late, not to stall."""

    def __init__(self, lag: int, device: torch.device) -> None:
        self._lag = lag
        self._device = device
        self._votes = deque[tuple[Any, torch.Tensor]]()
        self._step: int | None = None

    def is_carried(self, step: int) -> bool:
        """Collective. Only the first call for a step votes."""
        if step == self._step:
            return False
        self._step = step
        vote = torch.tensor(signals.received(), device=self._device)
        self._votes.append((dist.all_reduce(vote, async_op=True) if count_ranks() > 1 else None, vote))
        return len(self._votes) > self._lag and self._count_oldest()

    def close(self) -> None:
        while self._votes:
            self._count_oldest()

    def _count_oldest(self) -> bool:
        work, vote = self._votes.popleft()
        if work is not None:
            work.wait()
        return bool(vote)
