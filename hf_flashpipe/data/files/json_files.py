"""JSON rows, one at a time: an array, a row per line, or indented rows one after another, whatever the suffix."""

import json
import re
from pathlib import Path
from typing import Self

from hf_flashpipe.data.files.text_files import check_decoded, open_text
from hf_flashpipe.data.rows import TOO_LARGE, Rows, row_error
from hf_flashpipe.limits import MAX_ROW_CHARACTERS

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


class WrittenNumber(float):
    """Remembers its spelling, so that an answer of 2.50 is not trained on as 2.5."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def json_rows(path: Path, encoding: str | None) -> Rows:
    decoder = json.JSONDecoder(parse_float=WrittenNumber)
    text, start, line, in_array, more = "", 0, 1, False, True
    with open_text(path, encoding) as file:
        while more or start < len(text):
            if more and len(text) - start <= MAX_ROW_CHARACTERS:  # so a row within the limit is always whole
                more = bool(block := file.read(2 * MAX_ROW_CHARACTERS))
                text, start = text[start:] + block, 0
                check_decoded(text, path, line)
                continue
            end = _BETWEEN_ROWS.match(text, start).end()  # type: ignore[union-attr]
            if end == start and text[start] == ("]" if in_array else "["):
                in_array, end = not in_array, start + 1
            if end == start:
                row, end = _decode(decoder, text, start, path, line)
                yield f"line {line}", row
            line, start = line + text.count("\n", start, end), end
    if in_array:
        raise row_error(path, f"line {line}", "ends the file inside its array. Copy the whole file again, or add `]`.")


def _decode(decoder: json.JSONDecoder, text: str, start: int, path: Path, line: int) -> tuple[object, int]:
    try:
        row, end = decoder.raw_decode(text, start)
        if end - start <= MAX_ROW_CHARACTERS:
            return row, end
    except json.JSONDecodeError as error:
        reached = len(text) if error.msg.startswith("Unterminated string") else error.pos
        if reached - start <= MAX_ROW_CHARACTERS:
            stop = line + text[start : error.pos].count("\n")
            cause = error.msg.removesuffix(" at").removesuffix(" starting") + (f" on line {stop}" * (stop > line))
            raise row_error(path, f"line {line}", f"is not valid JSON: {cause}. Mend that row.") from error
    except (ValueError, RecursionError) as error:
        raise row_error(path, f"line {line}", f"can't be read: {error}. Mend that row.") from error
    raise row_error(path, f"line {line}", TOO_LARGE)
