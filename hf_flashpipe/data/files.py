"""Reads columns of text from a data file into a `datasets.Dataset`.

The loaders of `datasets` infer types, and so rewrite text: `007` becomes 7, a 4 beside a 2.5 becomes 4.0, and a date
becomes a timestamp. So rows are parsed here, and `datasets` stores and caches them.
"""

import codecs
import csv
import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import pyarrow.parquet
from datasets import Dataset
from datasets.exceptions import DatasetGenerationError

from hf_flashpipe.errors import FlashPipeError

Rows = Iterator[tuple[str, Any]]  # where each row stands, in words, and the row


def read_rows(path: Path, setting: str, columns: dict[str, str]) -> Dataset:
    """`setting` is the recipe key that named the file, and `columns` maps recipe keys to the columns they name."""
    if not path.is_file():
        raise FlashPipeError(f"{setting} is {path}, but there is no such file. Correct the path (from {Path.cwd()}).")
    if path.suffix.lower() not in _READERS:
        raise FlashPipeError(f"{setting} is {path}, of an unknown type. Use one of: {', '.join(_READERS)}.")
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        # The cache is keyed on these arguments, so the digest makes an edited file be read again.
        return Dataset.from_generator(_texts, gen_kwargs={"path": path, "columns": columns, "digest": digest})
    except (DatasetGenerationError, OSError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, FlashPipeError):
            raise cause from None
        fix = "Save it as UTF-8" if isinstance(cause, UnicodeError) else "Mend the file"
        raise FlashPipeError(f"Can't read {path} ({setting}): {cause}. {fix}.") from error


def _texts(path: Path, columns: dict[str, str], digest: str) -> Iterator[dict[str, str]]:
    count = 0
    for count, (place, row) in enumerate(_READERS[path.suffix.lower()](path), 1):
        if not isinstance(row, dict):
            raise FlashPipeError(f'{path}, {place}, is not an object. Write each row as {{"column": "text"}}.')
        for key, column in columns.items():
            if count == 1 and column not in row:
                found = ", ".join(map(repr, row))
                raise FlashPipeError(f"{key} is {column!r}, but {path} has no such column. Set it to one of: {found}.")
        yield {column: _as_text(row.get(column), f"{path}, {place},", column) for column in columns.values()}
    if not count:
        raise FlashPipeError(f"{path} has no rows. Add some, or name another file.")


def _as_text(cell: object, place: str, column: str) -> str:
    if isinstance(cell, str | int | float):
        return cell if isinstance(cell, str) else json.dumps(cell)
    found = "nothing" if cell is None else f"a {type(cell).__name__}"
    raise FlashPipeError(f"{place} has {found} in {column!r}. Put text there, or remove the row.")


def _open_text(path: Path) -> TextIO:
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.open(encoding="utf-16" if is_utf16 else "utf-8-sig")


def _json_rows(path: Path) -> Rows:
    """One array of objects, or an object per line, whatever the suffix."""
    with _open_text(path) as file:
        is_array = file.read(1024).lstrip().startswith("[")
        file.seek(0)
        if is_array:
            rows = _parse_json(file.read(), path, first_line=1)
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
            return
        for number, line in enumerate(file, 1):
            if line.strip():
                yield f"line {number}", _parse_json(line.rstrip(), path, first_line=number)


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise FlashPipeError(f"{path}, line {line}, is not valid JSON: {error.msg}. Mend that line.") from error


def _table_rows(path: Path, delimiter: str) -> Rows:
    csv.field_size_limit(2**31 - 1)  # the default of 128 KiB is shorter than some documents
    with _open_text(path) as file:
        reader = csv.reader(file, delimiter=delimiter, strict=True)
        filled = (cells for cells in reader if any(cell.strip() for cell in cells))
        try:
            header = next(filled, [])
            for cells in filled:
                if len(cells) != len(header):
                    raise csv.Error(f"it has {len(cells)} cells, but the header has {len(header)}")
                yield f"line {reader.line_num}", dict(zip(header, cells, strict=True))
        except csv.Error as error:
            raise FlashPipeError(
                f"{path}, line {reader.line_num}, is not valid: {error}. Start the file with its header, separate "
                f"cells by {delimiter!r}, and quote those that hold that or a quote."
            ) from error


def _parquet_rows(path: Path) -> Rows:
    rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024) for row in batch.to_pylist())
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


_READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _json_rows,
    ".json": _json_rows,
    ".csv": functools.partial(_table_rows, delimiter=","),
    ".tsv": functools.partial(_table_rows, delimiter="\t"),
    ".parquet": _parquet_rows,
}
