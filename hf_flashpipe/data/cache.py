"""Rows that are written to the cache of `datasets` once, and mapped from there."""

import itertools
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import datasets
import pyarrow
from datasets import Dataset, Features
from datasets.fingerprint import Hasher
from filelock import FileLock

from hf_flashpipe.errors import FlashPipeError

CACHE_VERSION = 5  # part of every key: raise it when the same rows would give other tokens
ROWS_PER_BATCH = 256


def cached(identity: object, features: Features, generate: Callable[[], Iterable[dict[str, Any]]]) -> Dataset:
    """One process does the work while the others wait; a barrier would time out on a large file.

    A file counts only with its checksum beside it, so one that was cut short or damaged is written again.
    """
    folder = Path(datasets.config.HF_DATASETS_CACHE, "flashpipe")
    path = folder / f"{Hasher.hash([CACHE_VERSION, repr(identity)])}.arrow"
    seal = path.with_suffix(".crc")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not (path.exists() and seal.exists() and seal.read_bytes() == _checksum(path)):
                _write(path, features, generate())
                seal.write_bytes(_checksum(path))
            return Dataset.from_file(str(path))
    except OSError as error:
        raise FlashPipeError(f"Can't write to {folder}: {error}. Make room, or set HF_DATASETS_CACHE.") from error


def _write(path: Path, features: Features, rows: Iterable[dict[str, Any]]) -> None:
    path.unlink(missing_ok=True)  # another run may have it mapped
    try:
        with pyarrow.ipc.new_stream(str(path), schema := features.arrow_schema) as writer:
            remaining = iter(rows)
            while batch := list(itertools.islice(remaining, ROWS_PER_BATCH)):
                writer.write_batch(pyarrow.RecordBatch.from_pylist(batch, schema))
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _checksum(path: Path) -> bytes:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return b"%08x" % checksum
