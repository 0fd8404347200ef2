"""Messages of any common dialect, in the one form that chat templates expect."""

import re
from typing import Any

from hf_flashpipe.data.chats.parts import fields_of, read_content
from hf_flashpipe.data.formats.cells import as_list, as_structure, describe, look_up, plain_name
from hf_flashpipe.data.formats.marks import WEIGHTS, is_wanted
from hf_flashpipe.data.rows import BadRow
from hf_flashpipe.limits import MAX_TURNS

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
_USUAL_KEYS = {"from": "role", "value": "content", "parts": "content"}  # for ShareGPT's and Gemini's
_MESSAGES_AS_TEXT = re.compile(
    rf"""\s*\[\s*\{{(?=.*?["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["'])\s*["'](role|from|content|value|parts)["']""",
    re.DOTALL | re.IGNORECASE,
)


def read_messages(value: object, column: str) -> list[Message]:
    value = as_structure(value, column)
    given = as_list([value] if isinstance(value, dict) else value, column, dict, 'messages like {"role", "content"}')
    if len(given) > MAX_TURNS:
        raise BadRow(f"has {len(given):,} turns, which is above the limit of {MAX_TURNS:,}. Split it, or remove it.")
    return [message for one in given for message in _read_message(one)]


def holds_messages(value: object) -> bool:
    """As a list, or as its text."""
    if isinstance(value, str):
        return bool(_MESSAGES_AS_TEXT.match(value))
    return isinstance(value, dict) or (isinstance(value, list) and bool(value) and isinstance(value[0], dict))


def read_system(value: object) -> str:
    """Text, parts as Bedrock has them, or a message as Gemini does."""
    if isinstance(value, dict):
        value = next(filter(None, (look_up(value, key) for key in ("parts", "content"))), value)
    return "" if value in (None, []) else read_content(value).text


def read_tools(value: object, column: str) -> list[dict[str, Any]]:
    value = as_structure(value, column)
    tools = as_list(value, column, dict, "tool schemas") if value else []
    return [usual for tool in tools for usual in _as_openai_s(tool, column)]


def _as_openai_s(tool: dict[str, Any], column: str) -> list[dict[str, Any]]:
    if isinstance(tool.get("function"), dict):
        return [tool]
    return [{"type": "function", "function": function} for function in _functions_in(tool, column)]


def _functions_in(tool: dict[str, Any], column: str) -> list[dict[str, Any]]:
    """Each with its schema under `parameters`, as templates expect."""
    fields = fields_of(tool)
    if "functiondeclarations" in fields:
        return as_list(fields["functiondeclarations"], column, dict, "tool schemas")
    function = fields["toolspec"] if isinstance(fields.get("toolspec"), dict) else tool
    if not isinstance(schema := fields_of(function).get("inputschema"), dict):
        return [function]
    others = {key: value for key, value in function.items() if value is not schema}
    return [others | {"parameters": schema.get("json", schema)}]


def _read_message(given: dict[str, Any]) -> list[Message]:
    """Tools' results among its parts become messages of their own. Keys that we don't know stay, as a template may."""
    named = ((plain_name(key), look_up(given, key)) for key in given)
    message = {key: value for key, value in named if value is not None}
    if "parts" in message:
        message.setdefault("role", "user")  # as Gemini does
    message |= {
        usual: message.pop(key) for key, usual in _USUAL_KEYS.items() if key in message and usual not in message
    }
    written = message.get("role")
    role = plain_name(written) if isinstance(written, str) else None
    if role not in _ROLES:
        raise BadRow(f"has a message whose role is {describe(written)}. Use system, user, assistant or tool.")

    # ShareGPT holds a call as a turn's text, and OpenAI's first format under another key.
    holder = "tool_calls" if "tool_calls" in message else "content" if role == "function_call" else "function_call"
    calls = as_structure(message.pop(holder, None), "tool_calls") or []
    content = read_content(message.get("content", "" if calls else None), is_a_result=_ROLES[role] == "tool")
    message |= {"role": _ROLES[role]} | content.as_turn()
    calls = as_list([calls] if isinstance(calls, dict) else calls, "tool_calls", dict, "calls") + content.calls
    if calls:
        message["tool_calls"] = [_read_call(call) for call in calls]
    if content.reasoning and content.reasoning != message.setdefault("reasoning_content", content.reasoning):
        raise BadRow("has a message with one reasoning among its parts and another beside them. Remove one.")
    weight = int(is_wanted(message, "has a message whose"))
    plain = {key: value for key, value in message.items() if key not in WEIGHTS}
    if content.results and not (content.text or content.reasoning or calls):
        return content.results
    return [*content.results, plain if plain == message else plain | {"weight": weight}]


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
