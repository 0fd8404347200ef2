"""What has been learnt about a card, kept in the user's cache for as long as its software stays the same."""

import contextlib
import functools
import json
import os
import warnings
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import torch

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.tiles import FORMAT_VERSION, Table, Tile, read_table, write_table
from hf_flashpipe.user_cache import cache_folder, digest

_TILES, _RANKINGS, _SMALLER = "tiles.json", "rankings.json", "smaller.json"
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError)


@dataclass
class Choices:
    """The tiles are `flashpipe tune`'s. The others grow as runs meet new calls, or tiles that don't fit."""

    folder: Path | None  # None if the cache is off
    tiles: Table = field(default_factory=dict)
    rankings: dict[str, list[str]] = field(default_factory=dict)  # by kind of call: the exact kernels, fastest first
    smaller: dict[str, Tile] = field(default_factory=dict)  # by the launch, and the tile that didn't fit

    def save_tuning(self) -> None:
        assert self.folder is not None
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_table(self.tiles, self.folder / _TILES)
        except OSError as error:
            raise FlashPipeError(f"Can't write {self.folder}: {error}. Set FLASHPIPE_CACHE to another.") from error

    def remember_ranking(self, problem: str, names: list[str]) -> None:
        self.rankings[problem] = names
        self._add(_RANKINGS, problem, names)

    def remember_smaller(self, launch: str, tile: Tile) -> None:
        self.smaller[launch] = tile
        self._add(_SMALLER, launch, tile)

    def _add(self, file: str, key: str, value: object) -> None:
        """To what the file holds now, as other processes add to it too."""
        if self.folder is not None:
            with contextlib.suppress(OSError, *_DAMAGE):  # the next process then finds it out once more
                self.folder.mkdir(parents=True, exist_ok=True)
                _write(self.folder / file, {**_read(self.folder / file), key: value})


def choices_for(device: torch.device) -> Choices:
    """On a CPU, those of Triton's interpreter."""
    return _load(cache_folder(), card_name(device))


@functools.cache
def card_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"


@functools.cache
def _load(cache: str, card: str) -> Choices:
    if not cache:
        return Choices(None)
    folder = Path(cache, f"kernels-{digest((card, str(torch.__version__), _triton_version()))}")
    try:
        tiles = read_table(folder / _TILES) if (folder / _TILES).exists() else {}
        rankings = {key: list(names) for key, names in _read(folder / _RANKINGS).items()}
        return Choices(folder, tiles, rankings, {key: Tile(*tile) for key, tile in _read(folder / _SMALLER).items()})
    except (OSError, *_DAMAGE):
        warnings.warn(f"{folder} is damaged, so built-in tiles are used. Delete it, and tune again.", stacklevel=1)
        return Choices(folder)


def _triton_version() -> str | None:
    """ROCm's and nightly builds install it under other names, and tie it to torch's version."""
    return next((found.version for found in metadata.distributions(name="triton")), None)


def _read(path: Path) -> dict[str, list]:
    return json.loads(path.read_text("utf-8"))["entries"] if path.exists() else {}


def _write(path: Path, entries: object) -> None:
    """At a stroke, as all ranks of a machine may write at once."""
    own = path.with_suffix(f".{os.getpid()}")
    own.write_text(json.dumps({"format_version": FORMAT_VERSION, "entries": entries}) + "\n", "utf-8")
    own.replace(path)
