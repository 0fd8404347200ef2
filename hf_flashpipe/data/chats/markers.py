"""Follows each piece of a chat through a template, which may drop, move, trim or escape it.

A copy of the chat gets a numbered marker before each piece. What the template does to the marker, it did to the piece.
"""

import bisect
import itertools
import re
from dataclasses import dataclass
from typing import Any

from hf_flashpipe.data.chats.conversations import Message

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
MARKER = re.compile(r"Qz7mark(\d+)Qz")

# Tags stay as they are, as templates look for them: <think>, <tool_response>.
_PIECE_START = re.compile(r"(?:^|(?<=>))\s*+(?!<[^<>\s]{1,30}>|\Z)")
_UP_TO_END_OF_REASONING = re.compile(r".*(?:</think>|<channel\|>)", re.DOTALL)


@dataclass(frozen=True)
class Piece:
    turn: int | None  # None for a tool's schema
    kind: str  # "text", "call", "tool", or where reasoning stands: "content" or one of `REASONING_KEYS`


class MarkedChat:
    def __init__(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> None:
        self.pieces: list[Piece] = []  # by the marker's number
        self.messages = [self._mark_turn(index, turn) for index, turn in enumerate(messages)]
        self.tools = tools and [self._mark_function(tool, Piece(None, "tool")) for tool in tools]

    def _marker(self, piece: Piece) -> str:
        self.pieces.append(piece)
        return f"Qz7mark{len(self.pieces) - 1}Qz"

    def _mark_turn(self, index: int, turn: Message) -> Message:
        marked = dict(turn)
        for key in (key for key in REASONING_KEYS if isinstance(turn.get(key), str)):
            marked[key] = self._mark_text(turn[key], index, key, len(turn[key]))
        inline = _UP_TO_END_OF_REASONING.match(turn["content"]) if turn["role"] == "assistant" else None
        marked["content"] = self._mark_text(turn["content"], index, "content", inline.end() if inline else 0)
        if "tool_calls" in turn:
            marked["tool_calls"] = [self._mark_function(call, Piece(index, "call")) for call in turn["tool_calls"]]
        return marked

    def _mark_text(self, text: str, turn: int, key: str, reasoning_length: int) -> str:
        def mark(start: re.Match[str]) -> str:
            return start[0] + self._marker(Piece(turn, key if start.end() < reasoning_length else "text"))

        marked = _PIECE_START.sub(mark, text)
        if marked == text and text.strip() and not reasoning_length:  # tags alone
            return text.rstrip() + self._marker(Piece(turn, "text")) + text[len(text.rstrip()) :]
        return marked

    def _mark_function(self, holder: dict[str, Any], piece: Piece) -> dict[str, Any]:
        function = holder["function"]
        return holder | {"function": function | {"name": f"{self._marker(piece)}{function.get('name', '')}"}}


class MarkedText:
    """What a template made of a marked chat."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._markers = list(MARKER.finditer(text))
        self._ends = [marker.end() for marker in self._markers]
        self._removed = [0, *itertools.accumulate(len(marker[0]) for marker in self._markers)]
        self.positions = {int(marker[1]): marker.end() for marker in reversed(self._markers)}  # the first of each

    def between(self, start: int, stop: int) -> list[int]:
        found = self._markers[bisect.bisect_right(self._ends, start) : bisect.bisect_right(self._ends, stop)]
        return [int(marker[1]) for marker in found]

    def unmarked(self) -> str:
        return MARKER.sub("", self.text)

    def unmarked_position(self, position: int) -> int:
        return position - self._removed[bisect.bisect_right(self._ends, position)]
