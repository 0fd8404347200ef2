"""Rows of Parquet files and of datasets, as the same values that a JSON file would give."""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow

from hf_flashpipe.data.rows import Rows


def arrow_rows(batches: Iterable[pyarrow.Table | pyarrow.RecordBatch]) -> Rows:
    number = 0
    for batch in batches:
        nested = [field for field in batch.schema if _needs_restoring(field.type)]
        for row in batch.to_pylist():
            number += 1
            yield f"row {number}", row | {field.name: _restore(row[field.name], field.type) for field in nested}


def _needs_restoring(kind: Any) -> bool:
    if _is_list(kind):
        return _needs_restoring(kind.value_type)
    return isinstance(kind, pyarrow.StructType | pyarrow.JsonType)


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType)


def _restore(value: Any, kind: Any) -> Any:
    """Arrow gives each object every key of its column, so one tool's call would gain the other tools' arguments."""
    if value is None:
        return None
    if isinstance(kind, pyarrow.JsonType):
        return json.loads(value)
    if isinstance(kind, pyarrow.StructType):
        return {field.name: _restore(value[field.name], field.type) for field in kind if value[field.name] is not None}
    return [_restore(item, kind.value_type) for item in value] if _is_list(kind) else value
