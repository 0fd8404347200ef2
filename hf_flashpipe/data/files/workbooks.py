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


def workbook_rows(path: Path, sheet: str | None, is_header: Callable[[list[str]], bool]) -> Rows:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of styles and charts that it leaves out
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
    with contextlib.closing(workbook):
        filled = {one.title: one for one in workbook.worksheets if any(_records(one))}
        if sheet not in filled and (sheet is not None or len(filled) > 1):
            raise FlashPipeError(f"{path} has the sheets {', '.join(filled)}. Set data.subset to one of them.")
        if not filled:
            return
        records = _records(filled[sheet or next(iter(filled))])
        start = list(itertools.islice(records, LINES_SEARCHED))
        headers = [index for index, (_, cells) in enumerate(start) if is_header([cell or "" for cell in cells])]
        top = max(headers, key=lambda index: sum(map(bool, start[index][1])), default=0)  # a title may hold one name
        place, names = start[top]
        width = len(names)
        rows = ((at, cells + [""] * (width - len(cells))) for at, cells in itertools.chain(start[top + 1 :], records))
        table = itertools.chain([(place, [name or "" for name in names])], rows)
        yield from under_header(table, path, is_header, "Give each column that holds something a name.")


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
