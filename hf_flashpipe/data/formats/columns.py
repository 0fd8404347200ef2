"""A row's cells, found by what a recipe calls them: `answer`, `answers.text.0` or `{context}\\n{question}`."""

import string
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hf_flashpipe.data.chats.conversations import Message, read_messages
from hf_flashpipe.data.formats.cells import as_list, as_structure, as_text, find_key, look_up, plain_name
from hf_flashpipe.errors import FlashPipeError

Path = tuple[str, ...]


@dataclass
class Row:
    """It remembers which cells were read."""

    cells: Mapping[str, Any]
    columns: Mapping[str, str] = field(default_factory=dict)  # by the recipe's key, where they differ from it
    _read: set[Path] = field(default_factory=set)

    def column(self, key: str) -> str:
        return self.columns.get(key, key)

    def get(self, key: str) -> Any:
        if "{" not in (column := self.column(key)) or column in self.cells:
            return self._follow(column)
        return "".join(text + (as_text(self._follow(name), name) if name else "") for text, name in _pattern(column))

    def has(self, key: str) -> bool:
        """Whether the column is there, even if it is empty."""
        return not absent_columns(self.column(key), self.cells)

    def text(self, key: str) -> str:
        return as_text(self.get(key), self.column(key))

    def optional_text(self, key: str) -> str:
        return "" if self.get(key) is None else self.text(key)

    def messages(self, key: str) -> list[Message]:
        return read_messages(self.get(key), self.column(key))

    def numbers(self, key: str) -> list[int]:
        return as_list(self.get(key), self.column(key), int, "whole numbers")

    def unread(self) -> dict[str, Any]:
        return dict(self._unread(self.cells, ()))

    def _follow(self, name: str) -> Any:
        value: Any = self.cells
        path: Path = ()
        for step in [name] if "." not in name or find_key(value, name) is not None else name.split("."):
            value = as_structure(value, ".".join(path))
            value = _by_index(value) if isinstance(value, list) else value
            if not isinstance(value, Mapping) or (key := find_key(value, step)) is None:
                return None
            value, path = look_up(value, key), (*path, key)
        self._read.add(path)
        return value

    def _unread(self, cells: Mapping[str, Any], within: Path) -> Iterator[tuple[str, Any]]:
        for key, value in cells.items():
            if (path := (*within, key)) in self._read:
                continue
            if any(read[: len(path)] == path for read in self._read):
                inner = as_structure(value, key)
                yield from self._unread(_by_index(inner) if isinstance(inner, list) else inner, path)
            else:
                yield ".".join(path), look_up(cells, key)


def absent_columns(column: str, present: Collection[str]) -> list[str]:
    """Of those that `column` needs."""
    known = set(map(plain_name, present))
    needed = [name for _, name in _pattern(column) if name] if "{" in column and column not in present else [column]
    return [name for name in needed if known.isdisjoint(map(plain_name, (name, name.partition(".")[0])))]


def _by_index(items: list[Any]) -> dict[str, Any]:
    return {str(index): item for index, item in enumerate(items)}


def _pattern(column: str) -> list[tuple[str, str | None]]:
    try:
        parts = list(string.Formatter().parse(column))
        if any(name == "" or spec or conversion for _, name, spec, conversion in parts):
            raise ValueError("only a column's name may stand in braces")
    except ValueError as error:
        raise FlashPipeError(f"{column!r:.80} is not valid: {error}. Write {{{{ and }}}} for plain braces.") from error
    return [(text, name) for text, name, _, _ in parts]
