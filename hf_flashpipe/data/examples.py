"""The first pass over a source: each row is checked, and becomes examples.

They are held as JSON text, as Arrow would want one schema for all tools' arguments.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from datasets import Features, Value

from hf_flashpipe.data import notes
from hf_flashpipe.data.chats.examples import judging_last_answer
from hf_flashpipe.data.files.source import Source
from hf_flashpipe.data.formats.cells import as_list, describe, find_key, plain_name
from hf_flashpipe.data.formats.columns import Row
from hf_flashpipe.data.formats.marks import WEIGHTS, as_switch, is_row_wanted
from hf_flashpipe.data.formats.readers import IN_MESSAGES, TEXT, Example, Schema, require_schema
from hf_flashpipe.data.pictures import files
from hf_flashpipe.data.pictures.files import Folders
from hf_flashpipe.data.pictures.places import place_pictures, refuse_pictures
from hf_flashpipe.data.rows import TOO_LARGE, BadRow, naming_the_row
from hf_flashpipe.data.settings import SourceSettings
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.limits import MAX_ROW_CHARACTERS
from hf_flashpipe.paths import with_home

# Examples that come from one row of a source share its number.
FEATURES = Features(
    {"row": Value("int64"), **dict.fromkeys(("place", "format", "example"), Value("string")), "pictures": files.FEATURE}
)

OnError = Callable[[FlashPipeError], None]


def stop(error: FlashPipeError) -> None:
    raise error


def read_examples(source: Source, picture_fault: str | None, on_error: OnError = stop) -> Iterator[dict[str, Any]]:
    """Each file's first row chooses its format. `picture_fault` says why the model takes no pictures."""
    settings, schemas, noted = source.settings, dict[str, Schema](), set[str]()
    for number, (file, place, cells) in enumerate(itertools.islice(source.rows(), settings.rows)):
        place = f"{file}, {place}" if file else place
        try:
            with naming_the_row(source.name, place):
                for item in _items(cells, settings):
                    if file not in schemas:
                        name = f"{file} in {source.name}" if file else source.name
                        schemas[file] = require_schema(name, item, settings.named_columns)
                    example, pictures = _read(item, schemas[file], settings, picture_fault or _folders(source, file))
                    named = [notes.FILE + file] * bool(file) + example.pop("unused")
                    example["notes"] += [note for note in named if note not in noted]
                    stored = _store(example)
                    noted.update(named)
                    name = example.get("format") or schemas[file].format.name
                    name = IN_MESSAGES.get(name, name) if "messages" in example else name
                    yield {"row": number, "place": place, "format": name, "example": stored, "pictures": pictures}
        except FlashPipeError as error:
            on_error(error)
    if not schemas:
        raise FlashPipeError(f"{source.name} has no rows. Add some, or name another file.")


def _items(cells: object, settings: SourceSettings) -> list[dict[str, Any]]:
    """The row, or a copy of it for each item of its list."""
    if not isinstance(cells, dict):
        raise BadRow('is not an object. Write each row as {"column": "text"}.')
    is_self_instruct = "instances" in cells and "instruction" in cells and find_key(cells, "output") is None
    if (each := settings.each or "instances" * is_self_instruct) == "":
        return [cells]
    column = find_key(cells, each) or each
    if not (items := as_list(cells.get(column), each, object, "items")):
        raise BadRow(f"has an empty list in {each!r}. Add an item, or remove the row.")
    shared = {name: value for name, value in cells.items() if name != column}
    return [
        {f"{name} (outside {column})" if name in item else name: value for name, value in shared.items()} | item
        for item in (item if isinstance(item, dict) else {column: item} for item in items)
    ]


def _folders(source: Source, file: str) -> Folders:
    """Relative paths start at data.image_folder, or else beside the row's file, at the source, or where the run is."""
    if source.settings.image_folder is not None:
        return Folders([Path(with_home(source.settings.image_folder))], source.is_on_hub)
    if source.is_on_hub:
        return Folders([], is_confined=True)
    own = Path(with_home(source.name))
    return Folders([(own / file).parent, own, Path()] if file else [own, own.parent, Path()])


def _read(
    cells: dict[str, Any], schema: Schema, settings: SourceSettings, folders: Folders | str
) -> tuple[Example, list[files.Picture]]:
    """`folders` are those of its pictures, or the reason why it can have none."""
    ignored = set(map(plain_name, settings.ignore_columns))
    hidden = [name for name in cells if plain_name(name) in ignored]
    row = Row({name: value for name, value in cells.items() if name not in hidden}, schema.columns)
    example, pictures = schema.format.read(row), list[files.Picture]()
    if isinstance(folders, Folders):
        example, pictures = place_pictures(example, row, settings.images, folders)
    else:
        refuse_pictures(example, row, folders)
    if "label" in schema.columns:
        if (desirable := as_switch(row.get("label"))) is None:
            raise BadRow(f"has {describe(row.get('label'))} in {row.column('label')!r}. Put true or false there.")
        example["desirable"] = desirable
        if "messages" in example:
            example["messages"] = judging_last_answer(example["messages"])
    unread, has_answer = row.unread(), schema.format.name != TEXT
    marks = {plain_name(name): value for name, value in unread.items()}
    if "chosen" in marks and marks["chosen"] in [
        row.get(key) for key in ("messages", "completion") if key in schema.columns
    ]:
        del marks["chosen"]  # a copy of what is trained on
    is_wanted = is_row_wanted(marks, row.cells, has_answer)
    honoured = {name for name in (*WEIGHTS, *["label"] * has_answer) if as_switch(marks.get(name)) is not None}
    unused = [notes.COLUMN + name for name in (*unread, *hidden) if plain_name(name) not in honoured]
    return example | {"notes": [notes.UNWANTED] * (not is_wanted), "unused": unused}, pictures


def _store(example: Example) -> str:
    stored = json.dumps(example, ensure_ascii=False, separators=(",", ":"), default=str)
    if len(stored) > MAX_ROW_CHARACTERS:
        raise BadRow(TOO_LARGE)
    try:
        stored.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"has half of a surrogate pair, {stored[error.start]!a}. Remove that character.") from error
    return stored
