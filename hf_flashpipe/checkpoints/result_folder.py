"""Replaces a model in a folder that holds other things too, and so can't be renamed into place.

The new files are written and flushed in `_NEW`, and the old ones are moved to `_OLD`. Renaming `_NEW` to `_READY`
commits: `settle` undoes what stopped before that, and finishes what stopped after it.
"""

import contextlib
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from hf_flashpipe.checkpoints.atomic_folder import flush
from hf_flashpipe.distributed.ranks import failing_together, own_rank
from hf_flashpipe.errors import FlashPipeError

_NEW, _READY, _OLD = ".flashpipe-new", ".flashpipe-ready", ".flashpipe-old"
# They leave first and come last, so that a folder with files of both models never loads.
_CONFIGS = ("config.json", "adapter_config.json")


@contextlib.contextmanager
def replacing(folder: Path, stale: Iterable[Path] = ()) -> Iterator[Path]:
    """Collective. Yields a hidden folder, whose files then replace those of the same names, and `stale`."""
    with staging(folder) as new:
        yield new
        with saving_to(folder):
            if own_rank() == 0:
                names = _files_in(new)
                for path in (*(new / name for name in names), new):
                    flush(path)
                leaving = {*names, *(path.relative_to(folder) for path in stale)}
                _move(_configs_last(name for name in leaving if (folder / name).exists())[::-1], folder, folder / _OLD)
                new.rename(folder / _READY)
                settle(folder)


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Collective. Yields the hidden folder, and removes what is left in it."""
    try:
        with saving_to(folder):
            if own_rank() == 0:
                settle(folder)
                (folder / _NEW).mkdir(parents=True)
        yield folder / _NEW
    finally:
        if own_rank() == 0:
            with contextlib.suppress(OSError):  # the next save tries again
                settle(folder)


def settle(folder: Path) -> None:
    """Leaves the old model or the new one whole, wherever a save stopped."""
    source = folder / (_READY if (folder / _READY).exists() else _OLD)
    if source.exists():
        _move(_files_in(source), source, folder)
        flush(folder)
    for name in (_OLD, _READY, _NEW):  # in this order, as `_OLD` alone would be brought back
        if (folder / name).exists():
            shutil.rmtree(folder / name)


@contextlib.contextmanager
def saving_to(folder: Path) -> Iterator[None]:
    """Collective. Any error on any rank stops all: the tokenizers library reports a full disk as `Exception`."""
    with failing_together():
        try:
            yield
        except FlashPipeError:
            raise
        except OSError as error:
            raise FlashPipeError(f"Can't save to {folder}: {error}. Check its free space and rights.") from error
        except Exception as error:
            raise FlashPipeError(f"Can't save to {folder}: {type(error).__name__}: {error}.") from error


def _files_in(folder: Path) -> list[Path]:
    return _configs_last(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def _configs_last(names: Iterable[Path]) -> list[Path]:
    return sorted(names, key=lambda name: (name.name in _CONFIGS, name))


def _move(names: list[Path], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(target / name)
