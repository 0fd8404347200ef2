"""Frozen dataclasses as JSON files. A bad file is refused with the field named."""

import json
import operator
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.validation import Record, checked

Stored = TypeVar("Stored")

FORMAT_VERSION = 1
# The metadata of a field that is left out while it is 0, so that releases without it can read the file.
IF_USED = {"exclude_if": operator.not_}


def to_json(record: Record) -> str:
    content = TypeAdapter(type(record)).dump_python(record, by_alias=True)
    return json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n"


def read_record(kind: type[Stored], path: Path, noun: str) -> Stored:
    """A file without `format_version`, as one that a person wrote may be, has version 1."""
    try:
        stored = json.loads(path.read_bytes(), parse_float=_whole_if_it_is)
        version = stored.pop("format_version", 1) if isinstance(stored, dict) else FORMAT_VERSION
        if version == FORMAT_VERSION:
            return checked(kind, stored, "", show=json.dumps)
    except (OSError, ValueError) as error:
        cause = str(error) if isinstance(error, FlashPipeError) else f"{error}."
        raise FlashPipeError(f"{path} is not a {noun} file: {cause} See docs/plan-files.md for the keys.") from error
    raise FlashPipeError(
        f"{path} has format_version {version}, but this release reads {FORMAT_VERSION}. Upgrade hf_flashpipe."
    )


def _whole_if_it_is(text: str) -> float:
    """People write a number of bytes as 24e9."""
    return int(number) if (number := float(text)).is_integer() else number
