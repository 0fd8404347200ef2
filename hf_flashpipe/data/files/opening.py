"""From a name in the recipe to a source: a file, a pattern, a folder, a saved dataset, or one on the hub."""

import glob
import itertools
import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import datasets

from hf_flashpipe.data.files.folders import by_split, files_in
from hf_flashpipe.data.files.loaded import choose_split, loading, of_dataset, of_loaded
from hf_flashpipe.data.files.source import KINDS, PROSE, TABLES, TEXT, WORKBOOK, Source, kind_of, of_files
from hf_flashpipe.data.settings import DataSettings, SourceSettings
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.paths import with_home

_PATTERN = re.compile(r"[*?[]")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_KEYS_OF_KINDS = (
    ("encoding", TEXT, "a text file"),
    ("quoted", TABLES, "a CSV or TSV file"),
    ("row_per_line", PROSE, "a .txt or Markdown file"),
)


def open_sources(settings: DataSettings) -> dict[str, list[Source]]:
    """By part. A file that is held out is not trained on for lying in a training folder."""
    listed = settings.sources
    held_out = [_open(source, settings.streaming, ()) for source in listed.get("eval", ())]
    elsewhere = {path.resolve() for source in held_out for path in source.paths}
    sources = {"train": [_open(source, settings.streaming, elsewhere) for source in listed["train"]]}
    for key, kinds, noun in _KEYS_OF_KINDS:
        asking = [source for source in (*sources["train"], *held_out) if getattr(source.settings, key) is not None]
        if asking and not any(kind_of(path) in kinds for source in asking for path in source.paths):
            raise FlashPipeError(f"data.{key} is set, but {asking[0].name} is not {noun}. Leave it out.")
    with_subset = [source for source in (*sources["train"], *held_out) if source.settings.subset is not None]
    if with_subset and not any(map(_has_subsets, with_subset)):
        raise FlashPipeError(
            f"data.subset is set, but {with_subset[0].name} is a file, which has no subsets. Leave it out."
        )
    return sources | ({"eval": held_out} if held_out else {})


def _has_subsets(source: Source) -> bool:
    """A workbook's are its sheets."""
    return source.is_on_hub or Path(with_home(source.name)).is_dir() or WORKBOOK in map(kind_of, source.paths)


def _open(settings: SourceSettings, streaming: bool, elsewhere: Collection[Path]) -> Source:
    name, path = settings.path, Path(with_home(settings.path))
    if path.is_file():
        _refuse_split(settings)
        return of_files(settings, {"": path})
    if path.is_dir():
        return _open_folder(settings, path, streaming, elsewhere)
    matches = sorted(map(Path, glob.glob(str(path), recursive=True))) if _PATTERN.search(name) else []  # noqa: PTH207
    if matches := [match for match in matches if match.is_file()]:
        _refuse_split(settings)
        folder = Path(os.path.commonpath([match.absolute().parent for match in matches]))
        return _of_some(settings, folder, [match for match in matches if kind_of(match)], matches, elsewhere)
    if kind_of(path) or not _HUB_NAME.fullmatch(name):
        raise FlashPipeError(
            f"data.{settings.part} is {name}, but there is no such file. Correct the path (from {Path.cwd()})."
        )
    return of_dataset(settings, streaming, is_on_hub=True)


def _open_folder(settings: SourceSettings, folder: Path, streaming: bool, elsewhere: Collection[Path]) -> Source:
    if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
        if settings.subset is not None:
            raise FlashPipeError(
                f"data.subset is set, but {folder} is a saved dataset, which has no subsets. Leave it out."
            )
        with loading(settings):
            saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
        if isinstance(saved, datasets.Dataset):
            _refuse_split(settings)
        return of_loaded(settings, saved, is_on_hub=False)

    splits = by_split(folder, kind_of, PROSE)
    card = folder / "README.md"
    if settings.subset is not None or (card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE)):
        with loading(settings):
            declared = datasets.load_dataset_builder(str(folder), settings.subset).config.data_files
        splits = {str(split): list(map(Path, files)) for split, files in declared.items()}
    if not splits or not all(kind_of(path) for files in splits.values() for path in files):  # archives, for one
        return of_dataset(settings, streaming, is_on_hub=False)
    asked = settings.split and [re.sub(r"\[.*", "", term).strip() for term in settings.split.split("+")]
    if settings.part == "eval" and not asked and list(splits) == ["train"] and "train" not in splits["train"][0].name:
        asked = ["train"]  # a folder of held-out files, with no splits
    names = [choose_split(settings, splits, name) for name in asked or [""]]
    source = _of_some(settings, folder, [path for name in names for path in splits[name]], files_in(folder), elsewhere)
    if "[" not in (settings.split or ""):
        return source
    counts = {name: sum(1 for _ in of_files(settings, {str(p): p for p in splits[name]}).rows()) for name in names}
    starts = dict(zip(counts, itertools.accumulate(counts.values(), initial=0), strict=False))
    with loading(settings):
        asked_rows = datasets.ReadInstruction.from_spec(settings.split).to_absolute(counts)
    slices = [
        slice(
            starts[r.splitname] + (r.from_ or 0), starts[r.splitname] + (counts[r.splitname] if r.to is None else r.to)
        )
        for r in asked_rows
    ]
    return replace(source, slices=slices)


def _of_some(
    settings: SourceSettings, folder: Path, chosen: list[Path], present: list[Path], elsewhere: Collection[Path]
) -> Source:
    def relative(path: Path) -> str:
        return os.path.relpath(path, folder)

    own = [path for path in chosen if path.resolve() not in elsewhere] or chosen
    if not own:
        raise FlashPipeError(f"{settings.path} matches no file of a known type. Use one of: {', '.join(KINDS)}.")
    files = {relative(path): path for path in own}
    return of_files(settings, files, [name for name in map(relative, present) if name not in files])


def _refuse_split(settings: SourceSettings) -> None:
    if settings.split is not None:
        raise FlashPipeError(f"data.{settings.part}_split is set, but {settings.path} has no splits. Leave it out.")
