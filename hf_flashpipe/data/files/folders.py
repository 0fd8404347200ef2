"""Which of a folder's files hold a split's rows."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|dataset_infos?\.json", re.IGNORECASE)


def files_in(folder: Path) -> list[Path]:
    """Without hidden files, Excel's locks, and those that only describe the data."""
    found = (path for path in folder.rglob("*") if path.is_file() and not _ABOUT_THE_DATA.fullmatch(path.name))
    return sorted(
        path for path in found if not any(p.startswith((".", "__", "~$")) for p in path.relative_to(folder).parts)
    )


def by_split(folder: Path, kind_of: Callable[[Path], str | None], prose: Collection[str]) -> dict[str, list[Path]]:
    """A file is for training unless a word in its path says otherwise. The kinds in `prose` count only if alone."""
    kinds = {path: kind for path in files_in(folder) if (kind := kind_of(path))}
    splits: dict[str, list[Path]] = {}
    for path in [path for path, kind in kinds.items() if kind not in prose] or kinds:
        words = re.findall("[a-z]+", str(path.relative_to(folder)).lower())
        splits.setdefault(next((_SPLIT_WORDS[w] for w in words if w in _SPLIT_WORDS), "train"), []).append(path)
    # As on the hub, data/NAME-00000-of-00002.parquet belongs to the split NAME.
    shards = {path: re.fullmatch(r"(\w+)-\d{5}-of-\d{5}.*", path.name) for path in kinds if path.parent.name == "data"}
    for name in {match[1] for match in shards.values() if match}:
        splits[name] = [path for path, match in shards.items() if match and match[1] == name]
    return dict(sorted(splits.items(), key=lambda split: (split[0] != "train", split[0])))
