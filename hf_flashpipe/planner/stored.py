"""Frozen dataclasses as JSON files. A bad file is refused with the field named."""

import json
import math
import types
import typing
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

from hf_flashpipe.errors import FlashPipeError, refuse_unknown_keys

Record = TypeVar("Record")

FORMAT_VERSION = 1
# The metadata of a field that is left out at its default, so that releases without it can read the file.
IF_USED = {"written": "if used"}
_EXPECTED = {int: "a whole number, 0 or more", float: "a number, 0 or more", str: "text", bool: "true or false"}


def to_json(record: Any) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **_plain(record)}, indent=2) + "\n"


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if not is_dataclass(value):
        return value
    items = ((field, getattr(value, field.name)) for field in fields(value))
    return {field.name: _plain(item) for field, item in items if field.metadata != IF_USED or item != field.default}


def read_record(kind: type[Record], path: Path, noun: str) -> Record:
    """A file without `format_version`, as one that a person wrote may be, has version 1."""
    try:
        stored = json.loads(path.read_text("utf-8-sig"))
        version = stored.pop("format_version", 1) if isinstance(stored, dict) else FORMAT_VERSION
        if version == FORMAT_VERSION:
            return _convert(kind, stored, "")
    except (OSError, ValueError) as error:
        cause = str(error).rstrip(".")
        stop = "" if cause.endswith("?") else "."
        raise FlashPipeError(f"{path} is not a {noun} file: {cause}{stop} See docs/planner.md for the keys.") from error
    raise FlashPipeError(
        f"{path} has format_version {version}, but this release reads {FORMAT_VERSION}. Upgrade hf_flashpipe."
    )


def _convert(kind: Any, value: Any, where: str) -> Any:
    def require(holds: bool, expected: str) -> None:
        if not holds:
            raise FlashPipeError(f"{where or 'its content'} is {json.dumps(value)[:40]}, but must be {expected}")

    if isinstance(kind, types.UnionType):  # always with None
        return None if value is None else _convert(typing.get_args(kind)[0], value, where)
    if typing.get_origin(kind) is tuple:
        require(isinstance(value, list), "a list")
        return tuple(_convert(typing.get_args(kind)[0], item, f"{where}[{index}]") for index, item in enumerate(value))
    if is_dataclass(kind):
        require(isinstance(value, dict), "an object")
        return _build(kind, value, where)
    if kind in (int, float):
        is_amount = type(value) in (int, float) and 0 <= value < math.inf
        require(is_amount and (kind is float or value == int(value)), _EXPECTED[kind])
        return kind(value)
    require(isinstance(value, kind), _EXPECTED[kind])
    return value


def _build(kind: Any, values: dict[str, Any], where: str) -> Any:
    hints, prefix = typing.get_type_hints(kind), f"{where}." if where else ""
    refuse_unknown_keys(values, hints, where)
    for field in fields(kind):
        if field.default is MISSING and field.name not in values:
            raise FlashPipeError(f"it lacks '{prefix}{field.name}'")
    converted = {name: _convert(hints[name], value, prefix + name) for name, value in values.items()}
    try:
        return kind(**converted)
    except FlashPipeError as error:  # a record's own checks start with the field's name
        raise FlashPipeError(f"{prefix}{error}") from error


def require_positive(record: object, *names: str) -> None:
    for name in names:
        if (value := getattr(record, name)) is not None and not 0 < value < math.inf:
            raise FlashPipeError(f"{name} is {value}, but must be above 0.")
