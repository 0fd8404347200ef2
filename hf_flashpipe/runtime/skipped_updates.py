"""An update whose gradient is not finite is skipped. A run that makes no other has diverged."""

import logging
from dataclasses import dataclass

from hf_flashpipe.errors import FlashPipeError

_logger = logging.getLogger(__name__)


@dataclass
class SkippedUpdates:
    limit: int = 3  # in a row
    step: int = 0
    in_a_row: int = 0
    _first_fault: str = ""

    def note(self, faulty: str | None, *, speaks: bool) -> None:
        """Once for each update. `faulty` names the first parameter whose gradient is not finite."""
        self.step = self.step + 1
        self.in_a_row = self.in_a_row + 1 if faulty else 0
        if not faulty:
            return
        if self.in_a_row == 1:
            self._first_fault = f"step {self.step}, in {faulty}"
        if self.in_a_row >= self.limit:
            raise FlashPipeError(
                f"The gradient has not been finite for {self.in_a_row} update(s) in a row, first at "
                f"{self._first_fault}. Lower the learning rate or check the data, and resume from a checkpoint before "
                "that step. To go on for longer, raise flashpipe.max_skipped_updates."
            )
        if speaks:
            _logger.warning("flashpipe: the gradient of %s is not finite, so update %d is skipped.", faulty, self.step)
