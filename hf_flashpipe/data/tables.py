"""CSV and TSV files. Every cell stays text, so `007`, `NA` and `null` are trained on as written."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hf_flashpipe.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Rows, row_error
from hf_flashpipe.data.text_files import read_lines

_DELIMITERS = ",;\t|"
_LINES_SEARCHED = 30  # for the header


@dataclass(frozen=True)
class _Header:
    lines_above: int
    delimiter: str
    names: list[str]

    @property
    def is_spaced(self) -> bool:
        """Typed as `prompt, completion`, so the space after a delimiter is no part of a cell."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])


def table_rows(path: Path, encoding: str | None, is_header: Callable[[list[str]], bool]) -> Rows:
    """`is_header` says whether cells name the wanted columns, which tells the header from a title above it."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = read_lines(path, encoding)
    first_lines = list(itertools.islice(lines, _LINES_SEARCHED))
    header = _find_header(first_lines, "\t" if path.suffix.lower() == ".tsv" else ",", is_header)
    records = _records(itertools.chain(first_lines[header.lines_above :], lines), header, path)
    place, names = next(records, ("", []))
    for name in filter(str.strip, names):
        if names.count(name) > 1 and not is_header([other for other in names if other != name]):
            raise row_error(path, place, f"names the column {name!r} twice. Rename one.")

    width = _filled_width(names)
    for place, cells in records:
        if len(cells) < width or _filled_width(cells) > len(names):
            raise row_error(path, place, f"has {len(cells)} cells, but the header has {width}. {_advice(header)}")
        if cells != names:  # files that were joined keep their headers
            yield place, dict(zip(names[:width], cells, strict=False))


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


def _records(lines: Iterable[str], header: _Header, path: Path) -> Iterator[tuple[str, list[str]]]:
    """Those that are not blank, each with the line on which it starts."""
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
    while True:
        place = f"line {header.lines_above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = TOO_LARGE if "field limit" in str(error) else f"is not valid: {error}. {_advice(header)}"
            raise row_error(path, place, problem) from error
        if cells is None:
            return
        if _filled_width(cells):
            yield place, cells


def _filled_width(cells: list[str]) -> int:
    return next((width for width in range(len(cells), 0, -1) if cells[width - 1].strip()), 0)


def _advice(header: _Header) -> str:
    return f"Put a cell that holds {header.delimiter!r}, a quote or a line break in quotes, and double its own quotes."
