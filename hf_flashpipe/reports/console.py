"""What the library tells its user. It is shown by default; raise the logger's level to silence it."""

import logging
from collections.abc import Iterable, Sequence

from tabulate import tabulate


class _Printing(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), flush=True)  # a StreamHandler would miss a later redirection of stdout


_logger = logging.getLogger("hf_flashpipe.reports")
_logger.addHandler(_Printing())
_logger.setLevel(_logger.level or logging.INFO)
_logger.propagate = False
report = _logger.info


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """It reads the same in a terminal and in Markdown."""
    return tabulate(rows, header, tablefmt="github", disable_numparse=True)
