"""Recognises a format by its columns, and reads its rows into examples.

An example holds `messages` with `tools`, a `prompt` with a `completion`, or `input_ids` with `labels`.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from hf_flashpipe.data.cells import as_list, as_structure, as_text, describe, plain_name
from hf_flashpipe.data.chats.conversations import Message, holds_messages, read_tools
from hf_flashpipe.data.columns import Row, absent_columns
from hf_flashpipe.data.marks import PREFERENCE_ADVICE, PREFERENCES
from hf_flashpipe.data.pairs import read_pair
from hf_flashpipe.data.rows import BadRow
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.limits import MAX_TURNS

NO_LABEL = -100
PLAIN_PAIRS, PREFERENCE = "prompt and completion", "preference pairs"
IN_MESSAGES = {name: f"{name} in messages" for name in (PLAIN_PAIRS, PREFERENCE)}  # where these two hold chats
CHATS = ("messages", "ShareGPT", "Alpaca", *IN_MESSAGES.values())

Example = dict[str, Any]


def _chat(row: Row, messages: list[Message]) -> Example:
    system, own = row.optional_text("system"), [turn["content"] for turn in messages if turn["role"] == "system"]
    if system.strip() and system.strip() not in map(str.strip, own):
        if messages and messages[0]["role"] == "system":  # most templates take only one
            messages = [messages[0] | {"content": f"{system}\n\n{own[0]}" if own[0] else system}, *messages[1:]]
        else:
            messages = [{"role": "system", "content": system}, *messages]
    tools, functions = (read_tools(row.get(key), row.column(key)) or [] for key in ("tools", "functions"))
    keywords = as_structure(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(keywords, dict):
        raise BadRow(f"has {describe(keywords)} in 'chat_template_kwargs'. Put an object there, or remove the row.")
    tools += [function for function in functions if function not in tools]
    return {"messages": messages, "tools": tools or None, "keywords": keywords}


def _read_messages(row: Row) -> Example:
    return _chat(row, row.messages("messages"))


def _read_alpaca(row: Row) -> Example:
    history = as_list(as_structure(row.get("history"), "history") or [], "history", list, "[question, answer] pairs")
    if any(len(pair) != 2 for pair in history):
        raise BadRow("has an entry in 'history' that is not a [question, answer] pair. Mend it, or remove the row.")
    question = "\n\n".join(part for part in (row.text("instruction"), row.optional_text("input")) if part.strip())
    if 2 * len(history) >= MAX_TURNS:
        raise BadRow(f"has a history that is above the limit of {MAX_TURNS:,} turns. Split it, or remove it.")
    pairs = [*history, (question, row.text("output"))]
    turns = [zip(("user", "assistant"), pair, strict=True) for pair in pairs]
    return _chat(row, [{"role": role, "content": as_text(text, "history")} for pair in turns for role, text in pair])


def _read_completion(row: Row) -> Example:
    if not holds_messages(row.get("prompt")):
        return {"prompt": row.text("prompt"), "completion": row.text("completion")}
    prompt = [turn | {"weight": 0} for turn in row.messages("prompt")]  # TRL's conversational form
    if holds_messages(row.get("completion")):
        return _chat(row, prompt + row.messages("completion"))
    return _chat(row, [*prompt, {"role": "assistant", "content": row.text("completion")}])


def _read_pair(row: Row) -> Example:
    chosen, rejected = read_pair(row, _chat)
    return chosen | {"rejected": rejected}


def _read_text(row: Row) -> Example:
    if holds_messages(text := row.text("text")):
        raise BadRow(f"has messages in {row.column('text')!r}. Name that column in data.messages.")
    return {"prompt": None, "completion": text}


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


# The first that fits is taken: public datasets often hold a rendered `text` beside the columns it was made of.
FORMATS = (
    Format("token ids", _read_token_ids, ("input_ids",), ("labels",)),
    Format(PLAIN_PAIRS, _read_completion, ("prompt", "completion"), ("label",)),
    Format("messages", _read_messages, ("messages",), ("system", "tools", "label")),
    Format("ShareGPT", _read_messages, ("messages",), ("system", "tools", "label"), {"messages": "conversations"}),
    Format("Alpaca", _read_alpaca, ("instruction", "output"), ("input", "system", "tools", "label")),
    Format("text", _read_text, ("text",)),
    Format(PREFERENCE, _read_pair, PREFERENCES, ("prompt", "messages", "system", "tools")),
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
    return [
        Schema(format_, {**{key: key for key in format_.required}, **format_.usual_columns, **named})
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
    if not named and set(PREFERENCES) <= set(map(plain_name, columns)):
        raise FlashPipeError(f"{source} has the columns {found}. {PREFERENCE_ADVICE}")
    nearest = max(_schemas(named), key=lambda schema: len(schema.columns) - len(_missing(schema, columns)))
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
