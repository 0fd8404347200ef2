"""CSV and TSV files. Every cell stays text, so `007`, `NA` and `null` are trained on as written."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_flashpipe.data.files.text_files import read_lines
from hf_flashpipe.data.formats.readers import COLUMN_KEYS
from hf_flashpipe.data.rows import TOO_LARGE, Rows, row_error
from hf_flashpipe.limits import MAX_ROW_CHARACTERS

_DELIMITERS = ",;\t|"
LINES_SEARCHED = 30  # for the header


@dataclass(frozen=True)
class _Header:
    lines_above: int
    delimiter: str
    names: list[str]

    @property
    def is_spaced(self) -> bool:
        """Typed as `prompt, completion`, so the space after a delimiter is no part of a cell."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


def table_rows(
    path: Path, encoding: str | None, usual_delimiter: str, quoted: bool | None, is_header: Callable[[list[str]], bool]
) -> Rows:
    """`is_header` says whether cells name the wanted columns, which tells the header from a title above it."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = read_lines(path, encoding)
    first_lines = list(itertools.islice(lines, LINES_SEARCHED))
    header = _find_header(first_lines, usual_delimiter, is_header)
    records = _records(itertools.chain(first_lines[header.lines_above :], lines), header, quoted, path)
    return under_header(records, path, is_header, _advice(header))


def under_header(
    records: Iterator[tuple[str, list[Any]]], path: Path, is_header: Callable[[list[str]], bool], advice: str
) -> Rows:
    """The first record names the others' cells. `advice` is for one that has more or fewer."""
    place, names = next(records, ("", []))
    names = names[: _filled_width(names)]
    for name, count in Counter(filter(str.strip, names)).items():
        if count > 1 and not is_header([other for other in names if other != name]):
            raise row_error(path, place, f"names the column {name!r} twice. Rename one.")

    known, width = _as_header(names), len(names)
    for place, cells in records:
        if len(cells) < width or _filled_width(cells) > width:
            problem = f"has {len(cells)} cells, but the header has {width} names."
            raise row_error(path, place, f"{problem} {advice}")
        cells = cells[:width]
        if cells == names or (width > 1 and _as_header(cells) == known):  # files that were joined keep their headers
            names = cells
        elif width > 1 and {str(cell).strip() for cell in cells} <= set(COLUMN_KEYS) and len(set(cells)) == width:
            raise row_error(path, place, "is a second header, with other names. Put its rows in a file of their own.")
        else:
            yield place, dict(zip(names, cells, strict=True))


def _as_header(cells: list[str]) -> list[str]:
    return sorted(str(cell).strip().casefold() for cell in cells)


def _find_header(lines: list[str], usual: str, is_header: Callable[[list[str]], bool]) -> _Header:
    """The widest line that names the wanted columns. Failing that the first line, whose names the error will list."""
    named: list[_Header] = []
    first: list[_Header] = []
    for delimiter in dict.fromkeys(usual + _DELIMITERS):
        table = [next(csv.reader([line], delimiter=delimiter), []) for line in lines]
        filled = [sum(bool(cell.strip()) for cell in cells) for cells in table]
        for index, cells in enumerate(table):
            if filled[index] and not any(filled[:index]):
                first.append(_Header(index, delimiter, cells))
            # Under a line as full as itself, or inside quotes, it is data that happens to hold such a name.
            under_a_row = index > 0 and filled[index - 1] >= max(2, filled[index])
            in_quotes = bool(named) and sum(line.count('"') for line in lines[:index]) % 2
            if not under_a_row and not in_quotes and is_header([cell.strip(' "') for cell in cells]):
                named.append(_Header(index, delimiter, cells))
    return max(named or first, key=lambda header: len(header.names), default=_Header(0, usual, []))


def _records(lines: Iterable[str], header: _Header, quoted: bool | None, path: Path) -> Iterator[tuple[str, list[str]]]:
    """Those that are not blank, each with the line on which it starts."""
    lines, copies = itertools.tee(lines)
    quoting: Any = csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL
    options = {"delimiter": header.delimiter, "skipinitialspace": header.is_spaced, "quoting": quoting}
    reader = csv.reader(lines, **options, strict=True)
    while True:
        place, before = f"line {header.lines_above + reader.line_num + 1}", reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = TOO_LARGE if "field limit" in str(error) else f"is not valid: {error}. {_advice(header)}"
            raise row_error(path, place, problem) from error
        if cells is None:
            return
        tabs = [line.count("\t") for line in itertools.islice(copies, reader.line_num - before) if line.strip()]
        # Many TSV files know no quoting, and a lone quote would swallow the rows up to the next.
        if quoted is None and header.delimiter == "\t" and len(tabs) > 1 and min(tabs) >= max(1, len(cells) - 1):
            problem = "opens a quote that takes in lines which look like rows. Set data.quoted to false if quotes are"
            raise row_error(path, place, f"{problem} plain text in this file, or else to true.")
        if _filled_width(cells):
            yield place, cells


def _filled_width(cells: list[str]) -> int:
    return next((width for width in range(len(cells), 0, -1) if str(cells[width - 1]).strip()), 0)


def _advice(header: _Header) -> str:
    return (
        f"Put a cell that holds {header.delimiter!r}, a quote or a line break in quotes, and double its own quotes. "
        "If quotes are plain text in this file, set data.quoted to false."
    )
