"""From a name in the recipe to rows: a file, a saved dataset, or a dataset on the hub.

The loaders of `datasets` infer types, and so rewrite text: `007` becomes 7, a 4 beside a 2.5 becomes 4.0, and a date
becomes a timestamp. Nor can they name a bad line. So files are parsed here, and `datasets` stores what is made of them.
"""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import datasets
import pyarrow.parquet

from hf_flashpipe.data.arrow_tables import arrow_rows
from hf_flashpipe.data.formats import find_schema
from hf_flashpipe.data.json_files import json_rows
from hf_flashpipe.data.rows import Rows
from hf_flashpipe.data.settings import DataSettings
from hf_flashpipe.data.tables import table_rows
from hf_flashpipe.data.text_files import text_rows
from hf_flashpipe.errors import FlashPipeError

_ROWS_PER_READ = 256
_USUAL_SPLITS = {"train": ("train",), "eval": ("validation", "test", "eval")}
_READERS: dict[str, Callable[[Path, DataSettings], Rows]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), lambda path, settings: json_rows(path, settings.encoding)),
    **dict.fromkeys(
        (".csv", ".tsv"),
        lambda path, settings: table_rows(
            path, settings.encoding, lambda cells: find_schema(cells, settings.named_columns) is not None
        ),
    ),
    ".parquet": lambda path, _: arrow_rows(pyarrow.parquet.ParquetFile(path).iter_batches(_ROWS_PER_READ)),
    ".txt": lambda path, settings: text_rows(path, settings.encoding),
}


@dataclass(frozen=True)
class Source:
    name: str
    identity: object  # changes whenever the rows do
    read: Callable[[], Rows]
    is_on_hub: bool = False

    def rows(self) -> Rows:
        try:
            yield from self.read()
        except (OSError, pyarrow.ArrowException) as error:
            raise FlashPipeError(f"Can't read {self.name}: {error}. Mend the file, or copy it again.") from error


def open_source(settings: DataSettings, part: str) -> Source:
    """`part` is "train" or "eval"."""
    name = settings.sources[part]
    path = Path(name).expanduser()
    suffixes = {Path(source).suffix.lower() for source in settings.sources.values()}
    if settings.encoding is not None and suffixes.isdisjoint(_READERS.keys() - {".parquet"}):
        raise FlashPipeError(f"data.encoding is set, but {name} is not a text file. Leave it out.")
    if path.is_file():
        return _open_file(path, settings, part)
    if not path.is_dir() and (path.suffix.lower() in _READERS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)):
        raise FlashPipeError(f"data.{part} is {name}, but there is no such file. Correct the path (from {Path.cwd()}).")
    dataset = _load_dataset(path, settings, part)
    files = [Path(file["filename"]) for file in dataset.cache_files]
    identity = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files], len(dataset)
    return Source(
        name,
        (identity, getattr(settings, f"{part}_split")),
        lambda: arrow_rows(dataset.with_format("arrow").iter(_ROWS_PER_READ)),
        is_on_hub=not path.is_dir(),
    )


def _open_file(path: Path, settings: DataSettings, part: str) -> Source:
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        raise FlashPipeError(f"data.{part} is {path}, of an unknown type. Use one of: {', '.join(_READERS)}.")
    _refuse_split(settings, part)
    if settings.subset is not None and all(Path(name).expanduser().is_file() for name in settings.sources.values()):
        raise FlashPipeError(f"data.subset is set, but {path} is a file, which has no subsets. Leave it out.")
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise FlashPipeError(f"Can't read {path} (data.{part}): {error.strerror}. Check its rights.") from error
    return Source(str(path), (digest, suffix, settings.encoding), lambda: _READERS[suffix](path, settings))


def _load_dataset(path: Path, settings: DataSettings, part: str) -> datasets.Dataset:
    name, split = settings.sources[part], getattr(settings, f"{part}_split")
    is_saved = (path / "state.json").is_file() or (path / "dataset_dict.json").is_file()
    if is_saved and settings.subset is not None:
        raise FlashPipeError(f"data.subset is set, but {name} is a saved dataset, which has no subsets. Leave it out.")
    try:
        if is_saved:
            loaded = datasets.load_from_disk(str(path), keep_in_memory=False)
        else:
            loaded = datasets.load_dataset(str(path) if path.is_dir() else name, settings.subset, split=split)
    except Exception as error:  # the hub's client, the builders and Arrow share no base class
        raise FlashPipeError(
            f"data.{part} is {name}, which is neither a file (from {Path.cwd()}) nor a dataset that loads. Correct "
            f"the name, data.subset or data.{part}_split; for a gated dataset, accept its terms and run "
            f"`hf auth login`. The cause: {' '.join(str(error.__cause__ or error).split())}"
        ) from error

    if isinstance(loaded, datasets.Dataset):
        if is_saved:
            _refuse_split(settings, part)
        return loaded
    for candidate in [split] if split else _USUAL_SPLITS[part]:
        if candidate in loaded:
            return loaded[candidate]
    raise FlashPipeError(f"{name} has the splits {', '.join(loaded)}. Set data.{part}_split to one of them.")


def _refuse_split(settings: DataSettings, part: str) -> None:
    if getattr(settings, f"{part}_split") is not None:
        raise FlashPipeError(f"data.{part}_split is set, but {settings.sources[part]} has no splits. Leave it out.")
