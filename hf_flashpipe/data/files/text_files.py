"""Text files as people save them: any Unicode encoding and any line ending."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from xopen import xopen

from hf_flashpipe.data.rows import TOO_LARGE, row_error
from hf_flashpipe.limits import MAX_ROW_CHARACTERS

COMPRESSED = (".gz", ".bz2", ".xz", ".zst")

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
# No decoder yields a lone surrogate, so one can stand for bad bytes until their line is known.
_UNDECODED = "\udcff"
codecs.register_error("flashpipe.mark", lambda error: (_UNDECODED, error.end))


def open_text(path: Path, encoding: str | None) -> TextIO:
    """A byte-order mark overrules `encoding`. Pass what is read to `check_decoded`."""
    with xopen(path, "rb", threads=0) as file:
        found = json.detect_encoding(file.read(4))
    encoding = found if found in _MARKED else encoding or found
    return xopen(path, "rt", threads=0, encoding=encoding, errors="flashpipe.mark")


def check_decoded(text: str, path: Path, first_line: int) -> None:
    if (position := text.find(_UNDECODED)) >= 0:
        line = first_line + text.count("\n", 0, position)
        raise row_error(
            path,
            f"line {line}",
            "has bytes that are not text in the file's encoding. Save the file as UTF-8, or name its encoding in "
            "data.encoding, such as cp1252 for Western European Excel.",
        )


def read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Never holds more than a row's limit, however long a line is."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise row_error(path, f"line {number}", TOO_LARGE)
            check_decoded(line, path, number)
            yield line.lstrip("\ufeff")  # files that were joined keep their marks
