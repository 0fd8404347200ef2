"""The values of a row, found and read as their author meant them."""

import ast
import contextlib
import datetime
import decimal
import functools
import json
import math
from collections.abc import Mapping
from typing import Any

from hf_flashpipe.data.files.json_files import WrittenNumber
from hf_flashpipe.data.rows import BadRow


@functools.lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """`Input IDs ` and `input_ids` are the same column."""
    return "_".join(name.casefold().replace("-", " ").split())


def find_key(row: Mapping[str, Any], name: str) -> str | None:
    """`name` as the row spells it."""
    if name in row:
        return name
    wanted = plain_name(name)
    keys = [key for key in row if plain_name(key) == wanted]
    if len(keys) > 1:
        raise BadRow(f"has both {keys[0]!r} and {keys[1]!r}. Name the one that is meant exactly, or remove one.")
    return keys[0] if keys else None


def look_up(row: Mapping[str, Any], name: str) -> Any:
    """The value under `name`, however that is spelled, or None."""
    value = None if (key := find_key(row, name)) is None else row[key]
    return None if isinstance(value, float) and math.isnan(value) else value  # pandas writes NaN for nothing


def as_text(value: object, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, WrittenNumber):
        return value.text
    if isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, decimal.Decimal | datetime.date):
        return str(value)
    raise BadRow(f"has {describe(value)} in {name!r}. Put text there, or remove the row.")


def as_structure(value: Any, name: str) -> Any:
    """A list or an object, which a table's cell or an API's log holds as JSON text. Blank text is None."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(value)))  # pandas writes a cell as Python would
        raise BadRow(f"has text in {name!r} that is not valid JSON ({error}). Mend it, or remove the row.") from error


def as_list(value: object, name: str, of: type, items: str) -> list[Any]:
    """`items` says in words what the list holds."""
    value = as_structure(value, name)
    if not isinstance(value, list):
        raise BadRow(f"has {describe(value)} in {name!r}. Put a list of {items} there, or remove the row.")
    for item in value:
        if not isinstance(item, of):
            raise BadRow(f"has {item!r:.40} in the list {name!r}. Put only {items} there, or remove the row.")
    return value


def describe(value: object) -> str:
    kinds = {type(None): "nothing", dict: "an object", list: "a list"}
    return kinds.get(type(value)) or f"{value!r:.40}"
