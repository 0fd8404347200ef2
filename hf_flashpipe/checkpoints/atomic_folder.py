"""A folder that all ranks write, which appears whole or not at all, and whose damage is noticed."""

import contextlib
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path

from hf_flashpipe.distributed.ranks import count_ranks, failing_together, gather_objects, own_rank
from hf_flashpipe.errors import FlashPipeError

FORMAT_VERSION = 1
MANIFEST = "flashpipe_checkpoint.json"


@contextlib.contextmanager
def publishing(folder: Path, sequence: int = 0) -> Iterator[Path]:
    """Collective. Yields a hidden folder to write to, which then takes the place of `folder`.

    `sequence` is its place among a run's saves, from 1.
    """
    partial = hidden(folder, "partial")
    try:
        with writing(folder):
            if own_rank() == 0:
                for leftover in folder.parent.glob(f".{folder.name.rstrip('0123456789')}*.partial"):
                    shutil.rmtree(leftover)
                partial.mkdir(parents=True)
        with writing(folder):
            if not partial.is_dir():
                raise FlashPipeError(f"Can't see what rank 0 writes in {folder.parent}. Use a folder that all share.")
        yield partial
        _seal(partial, folder, sequence)
    except FlashPipeError:
        if own_rank() == 0:
            shutil.rmtree(partial, ignore_errors=True)  # gives a full disk its space back
        raise


def located(folder: Path) -> Path:
    """Where a checkpoint is, also if a save was killed between its two renames."""
    return hidden(folder, "replaced") if not folder.exists() and hidden(folder, "replaced").exists() else folder


def verified(folder: Path) -> Path:
    """Collective. The folder to read, once all its files are as they were written."""
    folder = located(folder)
    with failing_together():
        for name, expected in list(read_manifest(folder).items())[own_rank() :: count_ranks()]:
            if not (folder / name).is_file():
                raise _damaged(folder, f"{name} is missing")
            if _summary(folder / name) != expected:
                raise _damaged(folder, f"{name} is not as it was written")
    return folder


def sequence_of(folder: Path) -> int:
    """0 for a checkpoint that has none, or whose manifest can't be read."""
    try:
        return int(json.loads((folder / MANIFEST).read_text("utf-8"))["sequence"])
    except (OSError, ValueError, KeyError, TypeError):
        return 0


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Collective. A file error on any rank stops all."""
    with failing_together():
        try:
            yield
        except OSError as error:
            raise unwritable(folder, error) from error


def unwritable(folder: Path, cause: object) -> FlashPipeError:
    return FlashPipeError(
        f"Can't write the checkpoint {folder}: {cause}. Check the folder's free space and rights. "
        "Earlier checkpoints are untouched."
    )


def _seal(partial: Path, folder: Path, sequence: int) -> None:
    gather_objects(None)  # all have written
    with writing(folder):
        files = sorted(path for path in partial.rglob("*") if path.is_file())[own_rank() :: count_ranks()]
        own = {path.relative_to(partial).as_posix(): _summary(path) for path in files}
        for path in files:
            flush(path)
    summaries = dict(sorted(item for part in gather_objects(own) for item in part.items()))
    with writing(folder):
        if own_rank() == 0:
            manifest = {"format_version": FORMAT_VERSION, "files": summaries}
            manifest |= {"sequence": sequence} if sequence else {}
            (partial / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")
            flush(partial / MANIFEST)
            flush(partial)
            replaced = hidden(folder, "replaced")
            if folder.exists():
                shutil.rmtree(replaced, ignore_errors=True)
                folder.rename(replaced)
            try:
                partial.rename(folder)
            except OSError:
                if replaced.exists():
                    replaced.rename(folder)
                raise
            flush(folder.parent)
            shutil.rmtree(replaced, ignore_errors=True)


def read_manifest(folder: Path) -> dict[str, dict[str, int]]:
    if not folder.is_dir():
        raise FlashPipeError(f"There is no checkpoint {folder}. Correct the path, which all machines must share.")
    try:
        manifest = json.loads((folder / MANIFEST).read_text("utf-8"))
        if (version := manifest["format_version"]) == FORMAT_VERSION:
            return dict(manifest["files"])
    except FileNotFoundError:
        raise FlashPipeError(
            f"{folder} has no {MANIFEST}, so it is partial or was not saved by flashpipe. Resume from another "
            "checkpoint. To start from its weights alone, give it as the model."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, f"{MANIFEST} can't be read") from error
    raise FlashPipeError(
        f"{folder} has format_version {version}, but this release reads {FORMAT_VERSION}. Upgrade hf_flashpipe."
    )


def _damaged(folder: Path, cause: str) -> FlashPipeError:
    return FlashPipeError(f"The checkpoint {folder} is damaged: {cause}. Copy it again, or resume from an earlier one.")


def hidden(folder: Path, suffix: str) -> Path:
    return folder.with_name(f".{folder.name}.{suffix}")


def _summary(path: Path) -> dict[str, int]:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
        return {"bytes": file.tell(), "crc32": checksum}


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
