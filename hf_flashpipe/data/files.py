"""Opens a data file through `datasets`."""

import functools
from collections.abc import Callable
from pathlib import Path

import pandas
from datasets import Dataset, Features, Value
from datasets.exceptions import DatasetGenerationError

from hf_flashpipe.errors import FlashPipeError


def _read_table(path: str, separator: str) -> Dataset:
    """Every cell stays text: type inference would turn `007` into 7 and `NA` into nothing."""
    options = {"sep": separator, "keep_default_na": False, "index_col": False}
    columns = pandas.read_csv(path, nrows=0, **options).columns
    return Dataset.from_csv(path, features=Features(dict.fromkeys(columns, Value("string"))), **options)


_READERS: dict[str, Callable[[str], Dataset]] = {
    ".jsonl": Dataset.from_json,
    ".json": Dataset.from_json,
    ".csv": functools.partial(_read_table, separator=","),
    ".tsv": functools.partial(_read_table, separator="\t"),
    ".parquet": Dataset.from_parquet,
}


def read_rows(path: Path, setting: str, columns: dict[str, str]) -> Dataset:
    """`setting` is the recipe key that named the file, and `columns` maps recipe keys to the columns they name."""
    if not path.is_file():
        raise FlashPipeError(f"{setting} is {path}, but there is no such file. Correct the path (from {Path.cwd()}).")
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise FlashPipeError(f"{setting} is {path}, of an unknown type. Use one of: {', '.join(_READERS)}.")
    try:
        rows = reader(str(path))
    except (DatasetGenerationError, ValueError, TypeError, OSError, StopIteration) as error:
        cause = str(error.__cause__ or error).strip() or "it has no rows"
        raise FlashPipeError(f"Can't read {path} ({setting}): {cause.rstrip('.')}. Mend the file.") from error

    for key, column in columns.items():
        if column not in rows.column_names:
            raise FlashPipeError(
                f"{key} is {column!r}, but {path} has no such column. Set it to one of: {', '.join(rows.column_names)}."
            )
    return rows.select_columns(list(dict.fromkeys(columns.values())))
