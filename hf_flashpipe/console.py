"""What the library tells its user. It is shown by default; raise the logger's level to silence it."""

import logging
import sys


class _Printing(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        file = sys.stderr if hasattr(record, "is_progress") else sys.stdout  # looked up now, as it may be redirected
        print(self.format(record), file=file, flush=True)


_logger = logging.getLogger("hf_flashpipe.reports")
_logger.addHandler(_Printing())
_logger.setLevel(_logger.level or logging.INFO)
_logger.propagate = False
report = _logger.info


def progress(activity: str) -> None:
    """Says what the coming wait is for, where progress bars go."""
    _logger.info("flashpipe: %s", activity, extra={"is_progress": True})


def shows_progress() -> bool:
    return _logger.isEnabledFor(logging.INFO)
