"""A message's content as a list of parts, in the dialects of OpenAI, Anthropic, Gemini and Bedrock."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from hf_flashpipe.data.formats.cells import as_text, plain_name
from hf_flashpipe.data.formats.marks import WEIGHTS, is_wanted
from hf_flashpipe.data.rows import BadRow

Fields = dict[str, Any]

PICTURE_MARK = "<\ufdd0>"  # in a turn's text. Unicode keeps that character out of all texts
PICTURES = "picture_parts"  # a turn's key: what stands at each mark

# By a part's type, or by the key that holds it where it has none.
_KINDS = {
    **dict.fromkeys(("text", "inputtext", "outputtext", "summarytext", "reasoningtext"), "text"),
    **dict.fromkeys(("reasoning", "thinking", "reasoningcontent"), "reasoning"),
    **dict.fromkeys(("tooluse", "functioncall"), "call"),
    **dict.fromkeys(("toolresult", "functionresponse"), "result"),
    **dict.fromkeys(("image", "imageurl", "inputimage", "inlinedata", "filedata"), "picture"),
}
_HOLDERS_OF_TEXT = ("text", "value", "content", "thinking", "reasoning", "reasoningtext", "summary")
_HOLDERS_OF_PICTURES = ("image", "imageurl", "url", "path", "fileuri", "source", "bytes", "data", "base64")
_REMOVE_IT = "Only text and pictures are trained on, so remove that part."
_OTHER_MEDIA = {"sound": re.compile("audio"), "video": re.compile("video")}


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[Fields] = field(default_factory=list)  # each with an id, a name and arguments
    results: list[Fields] = field(default_factory=list)  # as a tool's messages
    pictures: list[object] = field(default_factory=list)  # None for one that the row's column holds

    def as_turn(self) -> Fields:
        return {"content": self.text} | ({PICTURES: self.pictures} if self.pictures else {})


def read_content(content: object, *, is_a_result: bool = False) -> Content:
    """Text or parts. A tool's result may also be any JSON."""
    parts = [content] if isinstance(content, dict) and not is_a_result else content
    if is_a_result and isinstance(content, dict | list) and not _are_parts(content):
        return Content(_as_json(content))
    if not (isinstance(parts, list) and parts and all(isinstance(part, dict) for part in parts)):
        return Content(as_text(content, "content"))
    found = Content()
    for part in parts:
        _add_part(found, part)
    return found


def fields_of(holder: Fields) -> Fields:
    """`toolUseId` and `tool_use_id` are one key."""
    return {_squeezed(key): value for key, value in holder.items() if value is not None}


def _add_part(found: Content, part: Fields) -> None:
    marks = {plain_name(key): value for key, value in part.items() if plain_name(key) != "image"}
    if not is_wanted(marks, "has a part of a message whose"):
        raise BadRow("has a weight on a part of a message, but only whole turns can have one. Move it to the turn.")
    name, kind, fields = _identify(part)
    for medium, pattern in _OTHER_MEDIA.items():
        if pattern.search(f"{name} {fields.get('mimetype', '')}".lower()):
            raise BadRow(f"has a message with {medium}, in a part of type {name!r}. {_REMOVE_IT}")
    if kind == "text" and not fields.get("thought"):
        found.text += _text_in(fields)
    elif kind in ("text", "reasoning"):
        found.reasoning += _text_in(fields)
    elif kind == "call":
        arguments = next((fields[key] for key in ("input", "args", "arguments") if key in fields), None)
        found.calls.append({"id": _call_id(fields), "name": fields.get("name"), "arguments": arguments})
    elif kind == "result":
        result = fields.get("content", fields.get("response", ""))
        named = {"tool_call_id": _call_id(fields), "name": fields.get("name")}
        message = {"role": "tool"} | read_content(result, is_a_result=True).as_turn()
        found.results.append(message | {key: value for key, value in named.items() if value is not None})
    elif kind == "picture":
        found.text += PICTURE_MARK
        found.pictures.append(_picture_in(fields))
    elif name == "json":
        found.text += _as_json(fields["json"])
    else:
        raise BadRow(f"has a message with a part of type {name!r}. {_REMOVE_IT}")


def _identify(part: Fields) -> tuple[str, str | None, Fields]:
    """Its type as it is written, our kind for that, and its fields."""
    fields = fields_of(part)
    if isinstance(name := fields.get("type"), str):
        return name, _KINDS.get(_squeezed(name)), fields
    keys = [key for key, value in part.items() if value is not None and plain_name(key) not in WEIGHTS]
    name = next((key for key in keys if _squeezed(key) in _KINDS), next(iter(keys), ""))
    inner = part.get(name) if _squeezed(name) in _KINDS else None
    return name, _KINDS.get(_squeezed(name)), fields_of(inner) if isinstance(inner, dict) else fields


def _are_parts(result: object) -> bool:
    """A search's hits have a `text` too, but with other keys beside it."""
    return (
        isinstance(result, list)
        and bool(result)
        and all(isinstance(part, dict) for part in result)
        and all(
            list(part) == ["json"] or (_identify(part)[1] and ("type" in part or len(part) == 1)) for part in result
        )
    )


def _text_in(fields: Fields) -> str:
    value = next((fields[key] for key in _HOLDERS_OF_TEXT if key in fields), None)
    if isinstance(value, dict | list):  # Bedrock and Mistral nest their reasoning
        return read_content(value).text
    return as_text(value, "text")


def _picture_in(fields: Fields) -> object:
    key = next((key for key in _HOLDERS_OF_PICTURES if key in fields), None)
    if key is None:
        if "fileid" in fields:
            raise BadRow("has a picture that a service holds, but nothing is fetched. Download it, and give its path.")
        return None
    if isinstance(fields.get("bytes"), bytes):  # as `datasets` stores one
        return fields
    if isinstance(value := fields[key], dict):
        return _picture_in(fields_of(value))
    return (
        f"data:;base64,{value}" if key in ("bytes", "data", "base64") and not str(value).startswith("data:") else value
    )


def _call_id(fields: Fields) -> Any:
    return fields.get("tooluseid", fields.get("id"))


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _squeezed(name: str) -> str:
    return plain_name(name).replace("_", "")
