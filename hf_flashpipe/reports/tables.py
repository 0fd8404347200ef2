"""Tables of plain text."""

from collections.abc import Iterable, Sequence

from tabulate import tabulate


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """It reads the same in a terminal and in Markdown."""
    return tabulate(rows, header, tablefmt="github", disable_numparse=True)
