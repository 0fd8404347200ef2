"""A source's rows, and the reader for each kind of file.

The loaders of `datasets` infer types, and so rewrite text: `007` becomes 7, a 4 beside a 2.5 becomes 4.0, and a date
becomes a timestamp. Nor can they name a bad line. So files are parsed here, and `datasets` maps what is made of them.
"""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet

from hf_flashpipe.data.files.arrow_tables import arrow_rows
from hf_flashpipe.data.files.json_files import json_rows
from hf_flashpipe.data.files.prose import text_rows
from hf_flashpipe.data.files.tables import table_rows
from hf_flashpipe.data.files.text_files import COMPRESSED
from hf_flashpipe.data.files.workbooks import unread_sheets, workbook_rows
from hf_flashpipe.data.formats.readers import find_schema
from hf_flashpipe.data.rows import Rows
from hf_flashpipe.data.settings import SourceSettings
from hf_flashpipe.errors import FlashPipeError

ROWS_PER_READ = 256
TABLES = {".csv": ",", ".tsv": "\t"}
PROSE = (".txt", ".md", ".markdown")
TEXT = (".jsonl", ".ndjson", ".json", *TABLES, *PROSE)
WORKBOOK = ".xlsx"
KINDS = (*TEXT, WORKBOOK, ".parquet", ".arrow")


@dataclass(frozen=True)
class Source:
    settings: SourceSettings
    readers: Mapping[str, Callable[[], Rows]]  # by file, which is "" where there is just one thing to read
    identify: Callable[[], object]  # the result changes whenever the rows do. None if that can't be told
    paths: Sequence[Path] = ()
    passed_over: Sequence[str] = ()  # a folder's other files, and a workbook's other sheets
    is_on_hub: bool = False
    slices: Sequence[slice] = (slice(None),)

    @property
    def name(self) -> str:
        return self.settings.path

    def rows(self) -> Iterator[tuple[str, str, Any]]:
        """Each with its file and its place."""
        for taken in self.slices:
            yield from itertools.islice(self._all_rows(), taken.start, taken.stop)

    def _all_rows(self) -> Iterator[tuple[str, str, Any]]:
        for file, read in self.readers.items():
            with _reading(f"{file} in {self.name}" if file else self.name):
                yield from ((file, place, cells) for place, cells in read())


def of_files(settings: SourceSettings, files: Mapping[str, Path], passed_over: Sequence[str] = ()) -> Source:
    for path in files.values():
        if not kind_of(path):
            raise FlashPipeError(f"data.{settings.part} is {path}, of an unknown type. Use one of: {', '.join(KINDS)}.")
        if kind_of(path) == WORKBOOK:
            with _reading(str(path)):
                sheets = unread_sheets(path, settings.subset, functools.partial(_is_header, settings))
            passed_over = [*passed_over, *(f"the sheet {sheet} of {path.name}" for sheet in sheets)]

    def identify() -> object:
        with _reading(settings.path):
            return [(name, path.suffixes[-2:], _digest(path)) for name, path in files.items()]

    readers = {name: functools.partial(_file_rows, path, settings) for name, path in files.items()}
    return Source(settings, readers, identify, list(files.values()), passed_over)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_header(settings: SourceSettings, cells: list[str]) -> bool:
    return find_schema(cells, settings.named_columns) is not None


def _file_rows(path: Path, settings: SourceSettings) -> Rows:
    is_header = functools.partial(_is_header, settings)
    match kind := kind_of(path):
        case ".parquet":
            return arrow_rows(pyarrow.parquet.ParquetFile(path).iter_batches(ROWS_PER_READ))
        case ".arrow":
            return arrow_rows(datasets.Dataset.from_file(str(path)).with_format("arrow").iter(ROWS_PER_READ))
        case ".csv" | ".tsv":
            return table_rows(path, settings.encoding, TABLES[kind], settings.quoted, is_header)
        case ".xlsx":
            return workbook_rows(path, settings.subset, is_header)
        case ".txt":
            return text_rows(path, settings.encoding, settings.row_per_line)
        case ".md" | ".markdown":
            return text_rows(path, settings.encoding, bool(settings.row_per_line))
    return json_rows(path, settings.encoding)


def kind_of(path: Path) -> str | None:
    if path.suffix.lower() in COMPRESSED:
        return kind if (kind := path.with_suffix("").suffix.lower()) in TEXT else None
    return kind if (kind := path.suffix.lower()) in KINDS else None


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except FlashPipeError:
        raise
    except Exception as error:  # the decompressors, Arrow and openpyxl share no base class
        raise FlashPipeError(f"Can't read {name}: {error}. Check its rights, or mend it, or copy it again.") from error
