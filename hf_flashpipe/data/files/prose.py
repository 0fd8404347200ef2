"""Text and Markdown files: one running text, or a sample on each line."""

import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from hf_flashpipe.data.files.text_files import read_lines
from hf_flashpipe.data.rows import Line, Passage, Rows
from hf_flashpipe.limits import MAX_ROW_CHARACTERS

_LINES_LOOKED_AT = 2000  # past a book's title pages and contents
_PASSAGE_CHARACTERS = MAX_ROW_CHARACTERS // 4
_WRAPPING_WIDTHS = range(30, 161)
_LONGEST_WORD = 15  # for scripts that have no spaces
_FULL_LINE = 0.85  # of the width, as people also wrap by hand
_WRAPPED_SHARE = 1 / 3
_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f\u0964\u061f]\W*$")


def text_rows(path: Path, encoding: str | None, row_per_line: bool | None) -> Rows:
    """With None, the file's start decides."""
    lines: Iterable[str] = read_lines(path, encoding)
    if row_per_line is None:
        row_per_line = not is_wrapped(list(itertools.islice(read_lines(path, encoding), _LINES_LOOKED_AT)))
    return _samples(lines) if row_per_line else _passages(lines)


def is_wrapped(lines: Sequence[str]) -> bool:
    """Whether it has sentences, and many lines break inside one because the next word would not have fitted."""
    lines = [line.rstrip() for line in lines]
    breaks = [(line, following.lstrip()) for line, following in itertools.pairwise(lines) if line and following]
    lengths = sorted(len(line) for line in lines if line)
    if not breaks or not any(map(_SENTENCE_END.search, (line[-10:] for line in lines))):
        return False
    width = lengths[len(lengths) * 95 // 100]
    wrapped = sum(
        len(line) + 1 + len(following[:_LONGEST_WORD].split()[0]) >= _FULL_LINE * width
        and not _SENTENCE_END.search(line[-10:])
        and following[0].isalpha()
        and not following[0].isupper()
        for line, following in breaks
    )
    return width in _WRAPPING_WIDTHS and wrapped >= _WRAPPED_SHARE * len(breaks)


def _samples(lines: Iterable[str]) -> Rows:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield f"line {number}", {"text": Line(line.removesuffix("\n"))}


def _passages(lines: Iterable[str]) -> Rows:
    held, size, start = list[str](), 0, 1
    for number, line in enumerate(lines, 1):
        if held and line.strip() and size + len(line) > _PASSAGE_CHARACTERS:
            passage = Passage("".join(held))
            passage.is_last = False
            yield f"line {start}", {"text": passage}
            held, size, start = [], 0, number
        held.append(line)
        size += len(line)
    if text := "".join(held).rstrip():
        yield f"line {start}", {"text": Passage(text)}
