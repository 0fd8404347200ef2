"""What every reader yields, and the limits and errors that they share."""

import contextlib
from collections.abc import Iterator
from typing import Any

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.limits import MAX_ROW_CHARACTERS

Rows = Iterator[tuple[str, Any]]  # where each row stands, such as "line 3", and the row

TOO_LARGE = f"is larger than the limit of {MAX_ROW_CHARACTERS:,} characters for one row. Split it, or remove it."


class Line(str):
    """Of a text file that has a sample on each."""


class Passage(str):
    """Of a file of running text. A very long file has several, and only the last ends the document."""

    is_last = True


class BadRow(Exception):
    """What is wrong with a row, worded to follow its place: "has nothing in 'answer'. Put text there." """


def row_error(source: object, place: str, problem: object) -> FlashPipeError:
    return FlashPipeError(f"{source}, {place}, {problem}")


@contextlib.contextmanager
def naming_the_row(source: object, place: str) -> Iterator[None]:
    try:
        yield
    except BadRow as problem:
        raise row_error(source, place, problem) from None
