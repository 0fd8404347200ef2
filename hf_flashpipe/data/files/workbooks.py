"""Excel workbooks. A cell gives the text of its value, and a formula that of its last result."""

import contextlib
import datetime
import itertools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from hf_flashpipe.data.files.tables import LINES_SEARCHED, under_header
from hf_flashpipe.data.rows import Rows
from hf_flashpipe.errors import FlashPipeError

_DIGITS = 15  # that Excel keeps of a number

_IsHeader = Callable[[list[str]], bool]


def workbook_rows(path: Path, asked: str | None, is_header: _IsHeader) -> Rows:
    with _filled_sheets(path) as sheets:
        if not sheets:
            return
        records = _records(sheets[_choose(path, sheets, asked, is_header)])
        start = list(itertools.islice(records, LINES_SEARCHED))
        place, names = start[top := _find_header(start, is_header) or 0]
        below = itertools.chain(start[top + 1 :], records)
        rows = ((row, cells + [""] * (len(names) - len(cells))) for row, cells in below)
        table = itertools.chain([(place, [name or "" for name in names])], rows)
        yield from under_header(table, path, is_header, "Give each column that holds something a name.")


def unread_sheets(path: Path, asked: str | None, is_header: _IsHeader) -> list[str]:
    with _filled_sheets(path) as sheets:
        chosen = _choose(path, sheets, asked, is_header) if sheets else None
        return [name for name in sheets if name != chosen]


@contextlib.contextmanager
def _filled_sheets(path: Path) -> Iterator[dict[str, Any]]:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of styles and charts that it leaves out
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
    with contextlib.closing(workbook):
        yield {sheet.title: sheet for sheet in workbook.worksheets if any(_records(sheet))}


def _choose(path: Path, sheets: dict[str, Any], asked: str | None, is_header: _IsHeader) -> str:
    """The one that has the wanted columns. Two might be training and test rows."""
    starts = {name: list(itertools.islice(_records(sheet), LINES_SEARCHED)) for name, sheet in sheets.items()}
    fitting = [name for name in sheets if _find_header(starts[name], is_header) is not None] or list(sheets)
    if asked not in sheets and (asked is not None or len(fitting) > 1):
        raise FlashPipeError(f"{path} has the sheets {', '.join(sheets)}. Set data.subset to one of them.")
    return asked or fitting[0]


def _find_header(records: list[tuple[str, list[Any]]], is_header: _IsHeader) -> int | None:
    """The widest row that names the wanted columns, as a title may hold one name."""
    found = [index for index, (_, cells) in enumerate(records) if is_header([cell or "" for cell in cells])]
    return max(found, key=lambda index: sum(map(bool, records[index][1])), default=None)


def _records(sheet: Any) -> Iterator[tuple[str, list[Any]]]:
    sheet.reset_dimensions()  # some programs state too few rows
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = list(map(_as_text, row))
        if any(cell is None or cell.strip() for cell in cells):
            yield f"row {number}", cells


def _as_text(cell: Any) -> str | None:
    """None for an error such as #N/A, which is no answer."""
    match cell.value:
        case _ if cell.data_type == "e":
            return None
        case None:
            return ""
        case str() as text:
            return unescape(text).replace("\r\n", "\n")
        case bool() as switch:
            return str(switch).upper()
        case float() as number:
            return f"{number:.{_DIGITS}g}"
        case datetime.datetime() as moment if moment.time() == datetime.time():
            return str(moment.date())
    return str(cell.value)
