"""A row's columns as a chat: its turns, with the system prompt, the tools and the template's keywords beside them."""

from typing import Any

from hf_flashpipe.data.chats.conversations import Message, read_system, read_tools
from hf_flashpipe.data.formats.cells import as_list, as_structure, as_text, describe
from hf_flashpipe.data.formats.columns import Row
from hf_flashpipe.data.rows import BadRow
from hf_flashpipe.limits import MAX_TURNS

SYSTEM_COLUMNS = ("system", "systemInstruction", "system_instruction")
_TOOL_COLUMNS = ("tools", "functions", "toolConfig.tools")


def as_chat(row: Row, messages: list[Message]) -> dict[str, Any]:
    system = read_system(next((row.get(key) for key in SYSTEM_COLUMNS if row.has(key)), None))
    own = [turn["content"] for turn in messages if turn["role"] == "system"]
    if system.strip() and system.strip() not in map(str.strip, own):
        if messages and messages[0]["role"] == "system":  # most templates take only one
            messages = [messages[0] | {"content": f"{system}\n\n{own[0]}" if own[0] else system}, *messages[1:]]
        else:
            messages = [turn_of("system", system), *messages]
    tools: list[dict[str, Any]] = []
    for key in _TOOL_COLUMNS:
        tools += [tool for tool in read_tools(row.get(key), row.column(key)) if tool not in tools]
    keywords = as_structure(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(keywords, dict):
        raise BadRow(f"has {describe(keywords)} in 'chat_template_kwargs'. Put an object there, or remove the row.")
    # Llama's template would describe an empty list of tools.
    return {"messages": messages, "tools": tools or None, "keywords": keywords}


def instruction_turns(row: Row) -> list[Message]:
    """Alpaca's: the history, and then the question."""
    history = as_list(as_structure(row.get("history"), "history") or [], "history", list, "[question, answer] pairs")
    if any(len(pair) != 2 for pair in history):
        raise BadRow("has an entry in 'history' that is not a [question, answer] pair. Mend it, or remove the row.")
    if 2 * len(history) >= MAX_TURNS:
        raise BadRow(f"has a history that is above the limit of {MAX_TURNS:,} turns. Split it, or remove it.")
    earlier = (zip(("user", "assistant"), pair, strict=True) for pair in history)
    question = "\n\n".join(part for part in (row.text("instruction"), row.optional_text("input")) if part.strip())
    return [
        *(turn_of(role, as_text(text, "history")) for pair in earlier for role, text in pair),
        turn_of("user", question),
    ]


def turn_of(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def as_context(turns: list[Message]) -> list[Message]:
    return [turn | {"weight": 0} for turn in turns]


def judging_last_answer(turns: list[Message]) -> list[Message]:
    """It begins after the user's last word, and so includes its calls."""
    roles = [turn["role"] for turn in turns]
    end = max((index for index, role in enumerate(roles) if role == "assistant"), default=0)
    start = max((index for index, role in enumerate(roles[:end]) if role == "user"), default=0)
    return as_context(turns[:start]) + turns[start:]
