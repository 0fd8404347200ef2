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

_TILES, _CUDNN, _SMALLER = "tiles.json", "cudnn.json", "smaller.json"


@dataclass
class Choices:
    """The first two are `flashpipe tune`'s. The last grows whenever a launch finds that its tile doesn't fit."""

    folder: Path | None  # None if the cache is off
    tiles: Table = field(default_factory=dict)
    cudnn_wins: dict[int, dict[int, bool]] = field(default_factory=dict)  # by head size and causal document's length
    smaller: dict[str, Tile] = field(default_factory=dict)  # by the launch, and the tile that didn't fit

    def save_tuning(self) -> None:
        assert self.folder is not None
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_table(self.tiles, self.folder / _TILES)
            _write(self.folder / _CUDNN, {size: list(wins.items()) for size, wins in self.cudnn_wins.items()})
        except OSError as error:
            raise FlashPipeError(f"Can't write {self.folder}: {error}. Set FLASHPIPE_CACHE to another.") from error

    def remember_smaller(self, launch: str, tile: Tile) -> None:
        self.smaller[launch] = tile
        if self.folder is not None:
            with contextlib.suppress(OSError):  # the next process then tries the large tile once more
                self.folder.mkdir(parents=True, exist_ok=True)
                _write(self.folder / _SMALLER, self.smaller)


def choices_for(device: torch.device) -> Choices:
    """On a CPU, those of Triton's interpreter."""
    return _load(cache_folder(), _name(device))


@functools.cache
def _name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"


@functools.cache
def _load(cache: str, card: str) -> Choices:
    if not cache:
        return Choices(None)
    folder = Path(cache, f"kernels-{digest((card, str(torch.__version__), _triton_version()))}")
    try:
        tiles = read_table(folder / _TILES) if (folder / _TILES).exists() else {}
        wins = {int(size): dict(pairs) for size, pairs in _read(folder / _CUDNN).items()}
        return Choices(folder, tiles, wins, {key: Tile(*tile) for key, tile in _read(folder / _SMALLER).items()})
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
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
