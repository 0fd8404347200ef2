"""Keeps a second run out of a run's folder. The system frees the lock of a process that was killed."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from hf_flashpipe.distributed.ranks import failing_together, own_rank
from hf_flashpipe.errors import FlashPipeError


@contextlib.contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Collective, and may be nested. It makes the folder, and takes it away again if it stays empty."""
    with contextlib.ExitStack() as held:
        with failing_together():
            if own_rank() == 0:
                try:
                    if not folder.exists():
                        held.callback(_quietly, folder.rmdir)
                    folder.mkdir(parents=True, exist_ok=True)
                    lock = FileLock(folder.resolve() / ".flashpipe.lock", timeout=0, is_singleton=True)
                    is_outermost = not lock.is_locked
                    held.enter_context(lock)
                except Timeout:
                    raise FlashPipeError(
                        f"Another run is writing to {folder}. Wait until it ends, or choose another output_dir."
                    ) from None
                except OSError as error:
                    raise FlashPipeError(
                        f"Can't create training.output_dir {folder}: {error.strerror}. Choose another."
                    ) from error
                if is_outermost:
                    held.callback(_quietly, Path(lock.lock_file).unlink)
        yield


def _quietly(remove: Callable[[], None]) -> None:
    with contextlib.suppress(OSError):
        remove()
