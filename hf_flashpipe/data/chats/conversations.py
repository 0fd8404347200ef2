"""Messages of any common dialect, in the one form that chat templates expect."""

import json
import re
from typing import Any

from hf_flashpipe.data.cells import as_list, as_structure, as_text, describe, look_up, plain_name
from hf_flashpipe.data.marks import WEIGHTS, is_wanted
from hf_flashpipe.data.rows import BadRow
from hf_flashpipe.limits import MAX_TURNS

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MESSAGES_AS_TEXT = re.compile(
    rf"""\s*\[\s*\{{(?=.*?["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["'])\s*["'](role|from|content|value)["']""",
    re.DOTALL | re.IGNORECASE,
)


def read_messages(value: object, column: str) -> list[Message]:
    value = as_structure(value, column)
    given = as_list([value] if isinstance(value, dict) else value, column, dict, 'messages like {"role", "content"}')
    if len(given) > MAX_TURNS:
        raise BadRow(f"has {len(given):,} turns, which is above the limit of {MAX_TURNS:,}. Split it, or remove it.")
    return list(map(_read_message, given))


def holds_messages(value: object) -> bool:
    """As a list, or as its text."""
    if isinstance(value, str):
        return bool(_MESSAGES_AS_TEXT.match(value))
    return isinstance(value, dict) or (isinstance(value, list) and bool(value) and isinstance(value[0], dict))


def read_tools(value: object, column: str) -> list[dict[str, Any]] | None:
    """No tools is None: Llama's template would describe an empty list."""
    value = as_structure(value, column)
    tools = as_list(value, column, dict, "tool schemas") if value else []
    return [
        tool if isinstance(tool.get("function"), dict) else {"type": "function", "function": tool} for tool in tools
    ] or None


def _read_message(given: dict[str, Any]) -> Message:
    """Keys that we don't know stay, as a template may: `reasoning_content`, `tool_call_id`."""
    named = ((plain_name(key), look_up(given, key)) for key in given)
    message = {key: value for key, value in named if value is not None}
    message |= {
        usual: message.pop(key) for key, usual in _SHAREGPT_KEYS.items() if key in message and usual not in message
    }
    written = message.get("role")
    role = plain_name(written) if isinstance(written, str) else None
    if role not in _ROLES:
        raise BadRow(f"has a message whose role is {describe(written)}. Use system, user, assistant or tool.")

    # ShareGPT holds a call as a turn's text, and OpenAI's first format under another key.
    holder = "tool_calls" if "tool_calls" in message else "content" if role == "function_call" else "function_call"
    calls = as_structure(message.pop(holder, None), "tool_calls")
    content = _read_content(message.get("content", "" if calls else None), _ROLES[role])
    message |= {"role": _ROLES[role], "content": content}
    if calls:
        calls = as_list([calls] if isinstance(calls, dict) else calls, "tool_calls", dict, "calls")
        message["tool_calls"] = [_read_call(call) for call in calls]
    weight = int(is_wanted(message, "has a message whose"))
    plain = {key: value for key, value in message.items() if key not in WEIGHTS}
    return plain if plain == message else plain | {"weight": weight}


def _read_content(content: object, role: str) -> str:
    """Text, a list of typed parts, or a tool's result as an object."""
    parts = content if isinstance(content, list) else []
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    if kinds and all(kind in _TEXT_PARTS for kind in kinds):
        return "".join(map(_read_part, parts))
    if role == "tool" and isinstance(content, dict | list):
        return json.dumps(content, ensure_ascii=False, default=str)
    for kind in kinds:
        if kind not in (*_TEXT_PARTS, None):
            raise BadRow(f"has a message with a part of type {kind!r}. Only text is trained on, so remove that part.")
    return as_text(content, "content")


def _read_part(part: dict[str, Any]) -> str:
    marks = {plain_name(key): value for key, value in part.items()}
    if not is_wanted(marks, "has a part of a message whose"):
        raise BadRow("has a weight on a part of a message, but only whole turns can have one. Move it to the turn.")
    return as_text(
        next((marks[key] for key in ("text", "value", "content") if marks.get(key) is not None), None), "text"
    )


def _read_call(call: dict[str, Any]) -> dict[str, Any]:
    """Templates write the arguments as JSON themselves, so arguments given as text would be quoted twice."""
    function = as_structure(look_up(call, "function"), "function") or call
    name = look_up(function, "name") if isinstance(function, dict) else None
    if not isinstance(name, str):
        raise BadRow('has a tool call with no name. Write it as {"function": {"name": ..., "arguments": ...}}.')
    arguments = as_structure(look_up(function, "arguments"), "arguments")
    if not isinstance(arguments, dict | None):
        raise BadRow(f"has {describe(arguments)} as the arguments of {name}. Give an object, or its JSON text.")
    identifier = {"id": call["id"]} if call.get("id") is not None else {}
    return {**identifier, "type": "function", "function": {"name": name, "arguments": arguments or {}}}
