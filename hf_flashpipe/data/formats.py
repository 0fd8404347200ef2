"""Recognises a format by its columns, and reads its rows into examples.

An example holds `messages` with `tools`, a `prompt` with a `completion`, or `input_ids` with `labels`.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hf_flashpipe.data.cells import as_list, as_structure, as_text, look_up, plain_name
from hf_flashpipe.data.conversations import Message, read_messages, read_tools
from hf_flashpipe.data.rows import BadRow
from hf_flashpipe.errors import FlashPipeError

NO_LABEL = -100

Example = dict[str, Any]


@dataclass(frozen=True)
class _Row:
    """A row's cells, by the recipe keys that name their columns."""

    cells: Mapping[str, Any]
    columns: Mapping[str, str]

    def column(self, key: str) -> str:
        return self.columns.get(key, key)

    def get(self, key: str) -> Any:
        return look_up(self.cells, self.column(key))

    def text(self, key: str) -> str:
        return as_text(self.get(key), self.column(key))

    def optional_text(self, key: str) -> str:
        return "" if self.get(key) is None else self.text(key)

    def messages(self, key: str) -> list[Message]:
        return read_messages(self.get(key), self.column(key))

    def numbers(self, key: str) -> list[int]:
        return as_list(self.get(key), self.column(key), int, "whole numbers")


def _chat(row: _Row, messages: list[Message]) -> Example:
    if (system := row.optional_text("system")).strip() and not any(turn["role"] == "system" for turn in messages):
        messages = [{"role": "system", "content": system}, *messages]
    return {"messages": messages, "tools": read_tools(row.get("tools"), row.column("tools"))}


def _read_messages(row: _Row) -> Example:
    return _chat(row, row.messages("messages"))


def _read_alpaca(row: _Row) -> Example:
    history = as_list(as_structure(row.get("history"), "history") or [], "history", list, "[question, answer] pairs")
    if any(len(pair) != 2 for pair in history):
        raise BadRow("has an entry in 'history' that is not a [question, answer] pair. Mend it, or remove the row.")
    question = "\n\n".join(part for part in (row.text("instruction"), row.optional_text("input")) if part.strip())
    pairs = [*history, (question, row.text("output"))]
    turns = [zip(("user", "assistant"), pair, strict=True) for pair in pairs]
    return _chat(row, [{"role": role, "content": as_text(text, "history")} for pair in turns for role, text in pair])


def _read_completion(row: _Row) -> Example:
    prompt = row.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):  # TRL's conversational form
        return _chat(row, [turn | {"weight": 0} for turn in row.messages("prompt")] + row.messages("completion"))
    return {"prompt": row.text("prompt"), "completion": row.text("completion")}


def _read_text(row: _Row) -> Example:
    return {"prompt": None, "completion": row.text("text")}


def _read_token_ids(row: _Row) -> Example:
    ids = row.numbers("input_ids")

    def per_token(key: str, default: list[int]) -> list[int]:
        values = default if row.get(key) is None else row.numbers(key)
        if len(values) != len(ids):
            raise BadRow(f"has {len(ids)} ids but {len(values)} values in {row.column(key)!r}. Give one for each id.")
        return values

    ones = [1] * len(ids)
    if row.get("seq_lengths") is not None or per_token("position_ids", ones)[1:].count(0):
        raise BadRow("is packed. Give each document a row of its own: a pipeline packs them itself.")
    masks = zip(per_token("completion_mask", ones), per_token("assistant_masks", ones), strict=True)
    labels = [label if all(mask) else NO_LABEL for label, mask in zip(per_token("labels", ids), masks, strict=True)]
    real = [index for index, flag in enumerate(per_token("attention_mask", ones)) if flag]
    return {"input_ids": [ids[index] for index in real], "labels": [labels[index] for index in real]}


@dataclass(frozen=True)
class Format:
    name: str
    read: Callable[[_Row], Example]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    usual_columns: Mapping[str, str] = field(default_factory=dict)  # where they differ from the keys


# The first that fits is taken: public datasets often hold a rendered `text` beside the columns it was made of.
FORMATS = (
    Format("token ids", _read_token_ids, ("input_ids",), ("labels",)),
    Format("prompt and completion", _read_completion, ("prompt", "completion")),
    Format("messages", _read_messages, ("messages",), ("system", "tools")),
    Format("ShareGPT", _read_messages, ("messages",), ("system", "tools"), {"messages": "conversations"}),
    Format("Alpaca", _read_alpaca, ("instruction", "output"), ("input", "system", "tools")),
    Format("text", _read_text, ("text",)),
)
COLUMN_KEYS = tuple(dict.fromkeys(key for format_ in FORMATS for key in format_.required + format_.optional))


@dataclass(frozen=True)
class Schema:
    """A format, and the columns that a source must have for it."""

    format: Format
    columns: dict[str, str]

    def read(self, cells: object) -> Example:
        return self.format.read(_Row(as_row(cells), self.columns))


def as_row(cells: object) -> dict[str, Any]:
    if not isinstance(cells, dict):
        raise BadRow('is not an object. Write each row as {"column": "text"}.')
    return cells


def formats_taking(keys: Collection[str]) -> list[Format]:
    return [format_ for format_ in FORMATS if set(keys) <= {*format_.required, *format_.optional}]


def _schemas(named: Mapping[str, str]) -> list[Schema]:
    return [
        Schema(format_, {**{key: key for key in format_.required}, **format_.usual_columns, **named})
        for format_ in formats_taking(named)
    ]


def _missing(schema: Schema, columns: Iterable[str]) -> list[str]:
    present = set(map(plain_name, columns))
    return [key for key, column in schema.columns.items() if plain_name(column) not in present]


def find_schema(columns: Collection[str], named: Mapping[str, str]) -> Schema | None:
    """`named` maps recipe keys to the columns that the recipe gives them."""
    return next((schema for schema in _schemas(named) if not _missing(schema, columns)), None)


def require_schema(source: str, columns: Collection[str], named: Mapping[str, str]) -> Schema:
    if schema := find_schema(columns, named):
        return schema
    found = ", ".join(map(repr, columns))
    nearest = max(_schemas(named), key=lambda schema: len(schema.columns) - len(_missing(schema, columns)))
    missing = _missing(nearest, columns)
    if named or len(missing) < len(nearest.columns):
        key = next((key for key in missing if key in named), missing[0])
        raise FlashPipeError(
            f"data.{key} is {nearest.columns[key]!r}, but {source} has no such column. Set it to one of: {found}."
        )
    raise FlashPipeError(
        f"The columns of {source} ({found}) are of no known format. Name them in the recipe: data.prompt and "
        "data.completion, data.instruction and data.output for a chat, data.messages, or data.text."
    )
