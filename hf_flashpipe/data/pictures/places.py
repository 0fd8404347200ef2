"""Puts a row's pictures where they stand in its chat. A turn's text has a mark for each, and lists their numbers."""

from collections.abc import Iterator
from typing import Any

from hf_flashpipe.data.chats.conversations import Message
from hf_flashpipe.data.chats.examples import as_chat, turn_of
from hf_flashpipe.data.chats.parts import PICTURE_MARK, PICTURES
from hf_flashpipe.data.formats.cells import as_structure, plain_name
from hf_flashpipe.data.formats.columns import Row
from hf_flashpipe.data.formats.readers import Example
from hf_flashpipe.data.pictures.files import Folders, Picture
from hf_flashpipe.data.rows import BadRow
from hf_flashpipe.limits import MAX_PICTURES

_USUAL_COLUMNS = ("images", "image")
_WRITTEN_MARK = "<image>"  # as LLaVA's and ShareGPT's files have it


def place_pictures(example: Example, row: Row, column: str | None, folders: Folders) -> tuple[Example, list[Picture]]:
    """`column` is the recipe's name for that of the pictures. Plain prompts become chats in data that has one."""
    if column is not None and not row.has(column):
        raise BadRow(f"has no column {column!r}, which data.images names. Give it one, if only an empty list.")
    column = column or next(filter(row.has, _USUAL_COLUMNS), None)
    listed, given = _listed(row, column) if column else [], list[object]()
    sides = [example, *filter(None, [example.get("rejected")])]
    placed = []
    for side in sides:
        if column and isinstance(side.get("prompt"), str):
            chat = as_chat(row, [turn_of("user", side["prompt"]), turn_of("assistant", side["completion"])])
            side = {
                key: value for key, value in side.items() if key not in ("prompt", "completion", "separator")
            } | chat
        if "messages" in side:
            messages, given = _with_pictures(side["messages"], listed, column or _USUAL_COLUMNS[0])
            side = side | {"messages": messages}
        elif listed:
            raise BadRow(f"has pictures in {column!r}, but no question for them. Give it messages, or a prompt.")
        placed.append(side)
    if len(given) > MAX_PICTURES:
        raise BadRow(f"has {len(given):,} pictures, which is above the limit of {MAX_PICTURES:,}. Split it.")
    return placed[0] | ({"rejected": placed[1]} if placed[1:] else {}), list(map(folders.find, given))


def refuse_pictures(example: Example, row: Row, reason: str) -> None:
    for column, value in row.unread().items():
        if plain_name(column) in _USUAL_COLUMNS and value not in (None, "", "[]", []):
            raise BadRow(
                f"is a row whose {column!r} is not empty, but {reason}. Choose a vision model, or remove such rows. "
                "If that column means something else, list it in data.ignore_columns."
            )
    turns = [turn for side in (example, example.get("rejected") or {}) for turn in side.get("messages", ())]
    if any(PICTURE_MARK in turn["content"] for turn in turns):
        raise BadRow(f"has a message with a picture, but {reason}. Remove that part, or choose a vision model.")


def _listed(row: Row, column: str) -> list[Any]:
    value = row.get(column)
    value = as_structure(value, column) if isinstance(value, str) and value.lstrip().startswith("[") else value
    return [one for one in (value if isinstance(value, list) else [value]) if one not in (None, "", {})]


def _with_pictures(messages: list[Message], listed: list[Any], column: str) -> tuple[list[Message], list[object]]:
    """A part that holds no picture takes the column's next. With no such part, its pictures open the first question."""
    if listed and not any(None in turn.get(PICTURES, ()) for turn in messages):
        messages = _marked(messages, len(listed))
    waiting, given, placed = iter(listed), list[object](), []
    for turn in messages:
        own = [_next(waiting, column, len(listed)) if one is None else one for one in turn.get(PICTURES, ())]
        if turn["content"].count(PICTURE_MARK) != len(own) or (own and turn["role"] not in ("user", "tool")):
            raise BadRow(f"has a picture in a turn by the {turn['role']}. Move it to one by the user.")
        placed.append(turn | {PICTURES: list(range(len(given), len(given) + len(own)))} if own else turn)
        given += own
    if left := len(list(waiting)):
        raise BadRow(f"has {len(listed)} pictures in {column!r}, but places for {len(listed) - left}. Mark each one's.")
    return placed, given


def _marked(messages: list[Message], count: int) -> list[Message]:
    if any(PICTURES in turn for turn in messages):
        return messages
    texts = [turn["content"] if turn["role"] in ("user", "tool") else "" for turn in messages]
    if not any(_WRITTEN_MARK in text for text in texts):
        first = next((index for index, turn in enumerate(messages) if turn["role"] == "user"), 0)
        texts[first] = _WRITTEN_MARK * count + messages[first]["content"]
    return [
        turn | {"content": text.replace(_WRITTEN_MARK, PICTURE_MARK), PICTURES: [None] * text.count(_WRITTEN_MARK)}
        if _WRITTEN_MARK in text
        else turn
        for turn, text in zip(messages, texts, strict=True)
    ]


def _next(waiting: Iterator[object], column: str, count: int) -> object:
    if (picture := next(waiting, None)) is None:
        raise BadRow(f"has more places for pictures than the {count} in {column!r}. Give one for each.")
    return picture
