"""What the library tells its user. It is shown by default; raise the logger's level to silence it."""

import logging


class _Printing(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), flush=True)  # a StreamHandler would miss a later redirection of stdout


_logger = logging.getLogger("hf_flashpipe.reports")
_logger.addHandler(_Printing())
_logger.setLevel(_logger.level or logging.INFO)
_logger.propagate = False
report = _logger.info
