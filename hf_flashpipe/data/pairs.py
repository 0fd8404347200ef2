"""Reads a row of preference data into its two examples."""

import itertools
from collections.abc import Callable
from typing import Any

from hf_flashpipe.data.chats.conversations import Message, holds_messages
from hf_flashpipe.data.columns import Row
from hf_flashpipe.data.rows import BadRow

_SIDES = ("chosen", "rejected")


def read_pair(row: Row, as_chat: Callable[[Row, list[Message]], dict[str, Any]]) -> list[dict[str, Any]]:
    """The prompt has a column of its own, or is what both sides start with."""
    key = "messages" if row.get("prompt") is None else "prompt"
    if not any(holds_messages(row.get(column)) for column in (key, *_SIDES)):
        if row.get("prompt") is not None:
            return [{"prompt": row.text("prompt"), "completion": row.text(side)} for side in _SIDES]
        texts = [row.text(side) for side in _SIDES]
        if (end := texts[0].rfind(" ", 0, _shared_length(*texts))) <= 0:
            raise BadRow("has no prompt, and its answers don't start with one. Name its column in data.prompt.")
        return [{"prompt": text[:end], "separator": "", "completion": text[end:]} for text in texts]

    sides = [
        row.messages(side) if holds_messages(row.get(side)) else [_turn("assistant", row.text(side))] for side in _SIDES
    ]
    prompt: list[Message] = []
    if not all(sides):
        raise BadRow("has an answer with no message. Add one, or remove the row.")
    if sides[0][0]["role"] == "assistant":  # else each side is a whole chat, whose prompt the other column repeats
        prompt = row.messages(key) if holds_messages(row.get(key)) else [_turn("user", row.text("prompt"))]
    shared = min(_shared_length(*sides), min(map(len, sides)) - 1)
    context = [turn | {"weight": 0} for turn in prompt + sides[0][:shared]]
    return [as_chat(row, context + side[shared:]) for side in sides]


def _turn(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def _shared_length(*sides: Any) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*sides, strict=False)))
