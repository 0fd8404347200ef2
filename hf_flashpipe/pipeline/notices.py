"""Tells the user, once, that something gives the right result but slowly."""

import functools
import logging

from hf_flashpipe.distributed.handles.requests import this_rank

_logger = logging.getLogger(__name__)

_STEPS_IN_A_ROW = 2
_SHARE_OF_THE_WEIGHTS = 0.25


@functools.cache
def say_once(notice: str) -> None:
    if this_rank() == 0:
        _logger.warning("flashpipe: %s", notice)


class SlowReads:
    """Notices a script that reads many other stages' tensors in every step, as a penalty or an average does."""

    def __init__(self) -> None:
        self._reads = 0
        self._slow_steps = 0

    def note_step(self, reads_so_far: int, weights: int) -> None:
        is_slow = reads_so_far - self._reads > _SHARE_OF_THE_WEIGHTS * weights
        self._slow_steps = self._slow_steps + 1 if is_slow else 0
        self._reads = reads_so_far
        if self._slow_steps == _STEPS_IN_A_ROW:
            say_once("each step reads weights or gradients from the other stages. That is exact, but slow.")
