"""Messages of any common dialect, in the one form that chat templates expect."""

import json
from typing import Any

from hf_flashpipe.data.cells import as_list, as_structure, as_text, describe, look_up, plain_name
from hf_flashpipe.data.rows import BadRow

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}


def read_messages(value: object, column: str) -> list[Message]:
    return [_read_message(message) for message in as_list(value, column, dict, 'messages like {"role", "content"}')]


def read_tools(value: object, column: str) -> list[dict[str, Any]] | None:
    """No tools is None: Llama's template would describe an empty list."""
    value = as_structure(value, column)
    tools = as_list(value, column, dict, "tool schemas") if value else []
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def _read_message(given: dict[str, Any]) -> Message:
    """Keys that we don't know stay, as a template may: `reasoning_content`, `tool_call_id`."""
    named = ((plain_name(key), look_up(given, key)) for key in given)
    message = {_SHAREGPT_KEYS.get(key, key): value for key, value in named if value is not None}
    written = message.get("role")
    role = plain_name(written) if isinstance(written, str) else None
    if role not in _ROLES:
        raise BadRow(f"has a message whose role is {describe(written)}. Use system, user, assistant or tool.")

    # ShareGPT holds a call as a turn's text, and OpenAI's first format under another key.
    calls = message.pop("content", None) if role == "function_call" else message.pop("function_call", None)
    calls = as_structure(message.pop("tool_calls", calls), "tool_calls")
    content = _read_content(message.get("content", "" if calls else None), _ROLES[role])
    message |= {"role": _ROLES[role], "content": content}
    if calls:
        calls = as_list([calls] if isinstance(calls, dict) else calls, "tool_calls", dict, "calls")
        message["tool_calls"] = [_read_call(call) for call in calls]
    if "weight" in message and message["weight"] not in (0, 1):
        raise BadRow(f"has a message whose weight is {message['weight']!r}. Use 1 to train on it, or 0 not to.")
    return message


def _read_content(content: object, role: str) -> str:
    """Text, a list of typed parts, or a tool's result as an object."""
    parts = content if isinstance(content, list) else []
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    if kinds and all(kind == "text" for kind in kinds):
        return "".join(as_text(part.get("text"), "text") for part in parts)
    if role == "tool" and isinstance(content, dict | list):
        return json.dumps(content, ensure_ascii=False, default=str)
    for kind in kinds:
        if kind not in ("text", None):
            raise BadRow(f"has a message with a part of type {kind!r}. Only text is trained on, so remove that part.")
    return as_text(content, "content")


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
