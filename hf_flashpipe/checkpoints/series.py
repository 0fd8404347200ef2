"""A run's checkpoints, in the order in which they were saved. After going back, that is not the order of steps."""

import contextlib
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from hf_flashpipe.checkpoints.atomic_folder import hidden, sequence_of
from hf_flashpipe.errors import FlashPipeError


@dataclass(frozen=True)
class Series:
    """The folders in `parent` that are named `prefix` and a number. `inner` is the subfolder with the manifest."""

    parent: Path
    prefix: str = "checkpoint-"
    inner: str = ""

    def sequences(self) -> dict[Path, int]:
        """The oldest first."""
        found = {}
        for path in self.parent.glob(f"*{self.prefix}*"):
            # A save that was killed between its two renames leaves the hidden name, which `located` finds.
            if match := re.fullmatch(rf"\.?({self.prefix}(\d+))(\.replaced)?", path.name):
                folder = self.parent / match[1]
                if (path == folder or not folder.exists()) and (path / self.inner).is_dir():
                    found[folder] = sequence_of(path / self.inner), int(match[2])
        return {folder: found[folder][0] for folder in sorted(found, key=found.__getitem__)}

    def next_sequence(self) -> int:
        return max(self.sequences().values(), default=0) + 1

    def latest(self) -> Path:
        if not (folders := list(self.sequences())):
            raise FlashPipeError(f"There is no checkpoint in {self.parent} to resume from. Correct the folder.")
        return folders[-1]

    def rotate(self, limit: int | None, protected: Collection[Path] = ()) -> None:
        """Remove the oldest beyond `limit`, but never the latest."""
        folders, kept = list(self.sequences()), {path.resolve() for path in protected}
        excess = max(0, len(folders) - limit) if limit and limit > 0 else 0
        for folder in [folder for folder in folders[:-1] if folder.resolve() not in kept][:excess]:
            remove(folder)


def remove(folder: Path) -> None:
    """It leaves under a hidden name, so a failure leaves no half of it. The next save sweeps that up."""
    with contextlib.suppress(OSError):
        shutil.rmtree(hidden(folder, "replaced"), ignore_errors=True)
        shutil.rmtree(folder.rename(hidden(folder, "partial")))
