"""Recognises a format by its columns, and reads its rows into examples.

An example holds `messages` with `tools`, a `prompt` with a `completion`, or `input_ids` with `labels`.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from hf_flashpipe.data.chats.conversations import holds_messages
from hf_flashpipe.data.chats.examples import as_chat, instruction_turns, turn_of
from hf_flashpipe.data.formats.cells import as_list
from hf_flashpipe.data.formats.columns import Row, absent_columns
from hf_flashpipe.data.formats.marks import PREFERENCES, better_answer, preference_advice
from hf_flashpipe.data.formats.pairs import join_turns, read_pair
from hf_flashpipe.data.rows import BadRow, Line, Passage
from hf_flashpipe.errors import FlashPipeError

NO_LABEL = -100
PLAIN_PAIRS, PREFERENCE, TEXT = "prompt and completion", "preference pairs", "text"
LINES, RUNNING_TEXT = "text, a row for each line", "running text"  # of a text file
IN_MESSAGES = {name: f"{name} in messages" for name in (PLAIN_PAIRS, PREFERENCE)}  # where these two hold chats
CHATS = ("messages", "ShareGPT", "Gemini", "Alpaca", *IN_MESSAGES.values())

Example = dict[str, Any]


def _read_messages(row: Row) -> Example:
    return as_chat(row, row.messages("messages"))


def _read_alpaca(row: Row) -> Example:
    return as_chat(row, [*instruction_turns(row), turn_of("assistant", row.text("output"))])


def _read_completion(row: Row) -> Example:
    is_chat = "system" in row.columns or "tools" in row.columns
    if not (is_chat or holds_messages(row.get("prompt")) or holds_messages(row.get("completion"))):
        return {"prompt": row.text("prompt"), "completion": row.text("completion")}
    return as_chat(row, *join_turns(row, "prompt", ["completion"]))


def _read_pair(row: Row) -> Example:
    chosen, rejected = read_pair(row)
    return chosen | {"rejected": rejected}


def _read_ranked(row: Row) -> Example:
    """Alpaca's first form of a pair, whose output lists the better answer and then the worse."""
    if len(as_list(row.get("output"), row.column("output"), str, "two answers, the better first,")) != 2:
        raise BadRow(f"has no two answers in {row.column('output')!r}. Put the better there, and then the worse.")
    row.columns = {**row.columns, **{side: f"{row.column('output')}.{n}" for n, side in enumerate(PREFERENCES)}}
    return _read_pair(row)


def _read_text(row: Row) -> Example:
    if holds_messages(text := row.text("text")):
        raise BadRow(f"has messages in {row.column('text')!r}. Name that column in data.messages.")
    example: Example = {"prompt": None, "completion": text}
    if isinstance(text, Passage):
        return example | {"format": RUNNING_TEXT, "goes_on": not text.is_last}
    return example | ({"format": LINES} if isinstance(text, Line) else {})


def _read_token_ids(row: Row) -> Example:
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
    read: Callable[[Row], Example]
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    usual_columns: Mapping[str, str] = field(default_factory=dict)  # where they differ from the keys


_BESIDE_PAIRS = ("prompt", "messages", "instruction", "input", "system", "tools")
_OPENAI_PAIRS = {
    "chosen": "preferred_output",
    "rejected": "non_preferred_output",
    "messages": "input.messages",
    "tools": "input.tools",
}
_RANKED = dict.fromkeys(PREFERENCES, "output")

# The first that fits is taken: public datasets often hold a rendered `text` beside the columns it was made of.
FORMATS = (
    Format("token ids", _read_token_ids, ("input_ids",), ("labels",)),
    Format(PLAIN_PAIRS, _read_completion, ("prompt", "completion"), ("system", "tools", "label")),
    Format("messages", _read_messages, ("messages",), ("system", "tools", "label")),
    Format("ShareGPT", _read_messages, ("messages",), ("system", "tools", "label"), {"messages": "conversations"}),
    Format("Gemini", _read_messages, ("messages",), ("system", "tools", "label"), {"messages": "contents"}),
    Format("Alpaca", _read_alpaca, ("instruction", "output"), ("input", "system", "tools", "label")),
    Format(TEXT, _read_text, ("text",)),
    Format(PREFERENCE, _read_pair, PREFERENCES, _BESIDE_PAIRS),
    Format(PREFERENCE, _read_pair, PREFERENCES, _BESIDE_PAIRS, _OPENAI_PAIRS),
    Format(PREFERENCE, _read_ranked, ("instruction", "output"), (*PREFERENCES, "input", "system", "tools"), _RANKED),
)
COLUMN_KEYS = tuple(dict.fromkeys(key for format_ in FORMATS for key in format_.required + format_.optional))


@dataclass(frozen=True)
class Schema:
    """A format, and the columns that a source must have for it."""

    format: Format
    columns: dict[str, str]


def formats_taking(keys: Collection[str]) -> list[Format]:
    """Preference pairs are read only where their columns are named."""
    formats = [format_ for format_ in FORMATS if format_.name != PREFERENCE or not set(PREFERENCES).isdisjoint(keys)]
    return [format_ for format_ in formats if set(keys) <= {*format_.required, *format_.optional}]


def _schemas(named: Mapping[str, str]) -> list[Schema]:
    """The objective names `chosen` and `rejected` even if the user hasn't."""
    own = {key: column for key, column in named.items() if not (key in PREFERENCES and key == column)}
    return [
        Schema(format_, {**{key: key for key in format_.required}, **format_.usual_columns, **own})
        for format_ in formats_taking(named)
    ]


def _missing(schema: Schema, columns: Collection[str]) -> dict[str, list[str]]:
    return {key: absent for key, column in schema.columns.items() if (absent := absent_columns(column, columns))}


def find_schema(columns: Collection[str], named: Mapping[str, str]) -> Schema | None:
    """`named` maps recipe keys to the columns that the recipe gives them."""
    return next((schema for schema in _schemas(named) if not _missing(schema, columns)), None)


def require_schema(source: str, columns: Collection[str], named: Mapping[str, str]) -> Schema:
    if schema := find_schema(columns, named):
        return schema
    found = ", ".join(map(repr, columns))
    if not named and better_answer(columns):
        raise FlashPipeError(f"{source} has the columns {found}. {preference_advice(columns)}")
    schemas = _schemas(named)[: 1 if PREFERENCES[0] in named else None]
    nearest = max(schemas, key=lambda schema: len(schema.columns) - len(_missing(schema, columns)))
    missing = _missing(nearest, columns)
    if named or len(missing) < len(nearest.columns):
        key = next((key for key in missing if key in named), next(iter(missing)))
        lacking = "such column" if missing[key] == [nearest.columns[key]] else f"column {missing[key][0]!r}"
        raise FlashPipeError(
            f"data.{key} is {nearest.columns[key]!r}, but {source} has no {lacking}. Set it to one of: {found}."
        )
    raise FlashPipeError(
        f"The columns of {source} ({found}) are of no known format. Name them in the recipe: data.prompt and "
        "data.completion, data.instruction and data.output for a chat, data.messages, or data.text."
    )
