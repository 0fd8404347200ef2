"""Sources that `datasets` loads: those on the hub, and those that it saved."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import datasets

from hf_flashpipe.data.files.arrow_tables import arrow_rows
from hf_flashpipe.data.files.source import ROWS_PER_READ, Source
from hf_flashpipe.data.settings import SourceSettings
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.paths import with_home

_USUAL_SPLITS = {"train": ("train",), "eval": ("validation", "test", "eval")}


def of_dataset(settings: SourceSettings, streaming: bool, is_on_hub: bool) -> Source:
    name = settings.path if is_on_hub else with_home(settings.path)
    with loading(settings):
        options = {"streaming": True} if streaming else {}
        loaded = datasets.load_dataset(name, settings.subset, split=settings.split, **options)
    return of_loaded(settings, loaded, is_on_hub)


def of_loaded(settings: SourceSettings, loaded: Any, is_on_hub: bool) -> Source:
    dataset = loaded[choose_split(settings, loaded, settings.split)] if isinstance(loaded, dict) else loaded

    def identify() -> object:
        if isinstance(dataset, datasets.IterableDataset):
            return None
        files = [Path(file["filename"]) for file in dataset.cache_files]
        return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files], len(dataset)

    readers = {"": lambda: arrow_rows(dataset.with_format("arrow").iter(ROWS_PER_READ))}
    return Source(settings, readers, identify, is_on_hub=is_on_hub)


def choose_split(settings: SourceSettings, splits: Collection[str], asked: str | None) -> str:
    for candidate in [asked] if asked else _USUAL_SPLITS[settings.part]:
        if candidate in splits:
            return candidate
    raise FlashPipeError(
        f"{settings.path} has the splits {', '.join(splits)}. Set data.{settings.part}_split to one of them."
    )


@contextlib.contextmanager
def loading(settings: SourceSettings) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client, the builders and Arrow share no base class
        raise FlashPipeError(
            f"data.{settings.part} is {settings.path}, which is neither a file (from {Path.cwd()}) nor a dataset that "
            f"loads. Correct the name, data.subset or data.{settings.part}_split; for a gated dataset, accept its "
            f"terms and run `hf auth login`. The cause: {' '.join(str(error.__cause__ or error).split())}"
        ) from error
