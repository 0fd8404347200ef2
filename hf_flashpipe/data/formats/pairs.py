"""Reads a row of preference data into its two examples. They have one prompt, which holds neither answer."""

import itertools
from collections.abc import Sequence
from typing import Any

from hf_flashpipe.data.chats.conversations import Message, holds_messages
from hf_flashpipe.data.chats.examples import SYSTEM_COLUMNS, as_chat, as_context, instruction_turns, turn_of
from hf_flashpipe.data.formats.columns import Row
from hf_flashpipe.data.formats.marks import PREFERENCES, PROMPT_COLUMNS
from hf_flashpipe.data.rows import BadRow

_NAME_IT = "Name its column in data.prompt."


def read_pair(row: Row) -> list[dict[str, Any]]:
    """The prompt has a column of its own, or is what both sides start with."""
    named = [key for key in ("instruction", "prompt", "messages") if key in row.columns]
    key = next((key for key in (*named, *PROMPT_COLUMNS) if row.get(key) not in (None, "", [])), None)
    key = "instruction" if key == "input" and row.has("instruction") else key
    has_messages = any(holds_messages(row.get(column)) for column in (key, *PREFERENCES) if column)
    has_system = any(row.has(column) for column in (*SYSTEM_COLUMNS, "tools"))
    if has_messages or key == "instruction" or (key and has_system):
        return [as_chat(row, turns) for turns in join_turns(row, key, PREFERENCES)]

    texts = [row.text(side) for side in PREFERENCES]
    if key is not None:
        prompt = row.text(key)
        if all(_repeats(text, prompt) for text in texts):
            return _split_at(len(prompt), texts)
        return [{"prompt": prompt, "completion": text} for text in texts]
    if (end := texts[0].rfind(" ", 0, _shared_length(texts))) <= 0:
        raise BadRow(f"has no prompt, and its answers don't start with one. {_NAME_IT}")
    for column, value in row.unread().items():
        if _is_prose(value) and value.strip() not in texts[0][:end]:
            raise BadRow(
                f"has text in {column!r}, which would not be used. If that is the prompt, set data.prompt to "
                f"{column!r}. If not, list it in data.ignore_columns."
            )
    return _split_at(end, texts)


def join_turns(row: Row, prompt_key: str | None, answer_keys: Sequence[str]) -> list[list[Message]]:
    """Each answer after the prompt, which it may repeat. All that the answers share is context too."""
    prompt = _turns(row, prompt_key, "user") if prompt_key else []
    answers = [_turns(row, key, "assistant") for key in answer_keys]
    if not all(answers):
        raise BadRow("has an answer with no message. Add one, or remove the row.")
    if prompt and any(_said(prompt[-1:]) == _said(answer[-1:]) for answer in answers):
        prompt = prompt[:-1]  # the column is a whole chat
    column = row.column(prompt_key or "prompt")
    if any(answer[0]["role"] != "assistant" for answer in answers):
        prompt = _not_repeated(prompt, answers, column)
    elif len(answers) > 1 and all(turn["role"] == "system" for turn in prompt):
        raise BadRow(f"has no prompt. {_NAME_IT}")
    elif len(answers) > 1 and prompt[-1]["role"] == "assistant":
        raise BadRow(
            f"has an answer at the end of {column!r} that is neither the chosen nor the rejected one. Remove that turn."
        )
    shared = min(_shared_length(answers), min(map(len, answers)) - 1) if len(answers) > 1 else 0
    return [as_context(prompt + answer[:shared]) + answer[shared:] for answer in answers]


def _not_repeated(prompt: list[Message], answers: list[list[Message]], column: str) -> list[Message]:
    """What answers that are whole chats lack of the prompt."""
    lacking = [turn for turn in prompt if not all(_is_in(turn, answer) for answer in answers)]
    if all(turn["role"] == "system" for turn in lacking):
        return lacking
    if prompt[-1]["role"] == "user":
        raise BadRow(
            f"has one question in {column!r}, and another in its answer. Make them agree, or list that column in "
            "data.ignore_columns."
        )
    return prompt  # which they continue


def _repeats(text: str, prompt: str) -> bool:
    """An answer of 24 doesn't repeat a prompt of 2."""
    return len(text) > len(prompt) and text.startswith(prompt) and not (prompt[-1] + text[len(prompt)]).isalnum()


def _turns(row: Row, key: str, role: str) -> list[Message]:
    if holds_messages(row.get(key)):
        return row.messages(key)
    return instruction_turns(row) if key == "instruction" else [turn_of(role, row.text(key))]


def _said(turns: list[Message]) -> list[tuple[Any, ...]]:
    return [(turn["role"], turn["content"].strip(), turn.get("tool_calls")) for turn in turns]


def _is_in(turn: Message, chat: list[Message]) -> bool:
    return any(turn["role"] == other["role"] and turn["content"].strip() in other["content"] for other in chat)


def _is_prose(value: Any) -> bool:
    """And not an id or a tag."""
    return isinstance(value, str) and (len(value.split()) > 1 or not value.isascii())


def _split_at(end: int, texts: list[str]) -> list[dict[str, Any]]:
    return [{"prompt": text[:end], "separator": "", "completion": text[end:]} for text in texts]


def _shared_length(sides: Sequence[Any]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*sides, strict=False)))
