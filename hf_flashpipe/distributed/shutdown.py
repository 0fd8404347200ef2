"""Lets gloo's threads finish before Python exits.

A collective returns before its thread has freed the tensors, which takes the GIL. A thread that asks for the GIL once
Python has begun to exit aborts the process, and so fails a finished run. Destroying a group doesn't help: its threads
end only with the last reference to it, and anyone may hold one.
"""

import contextlib
import time
from pathlib import Path

_GLOO_WORKER = "(pt_gloo_runloop) R"  # its name and the running state, as in /proc/PID/task/TID/stat
_LONGEST_WAIT_SECONDS = 10
_POLL_SECONDS = 0.01


def wait_for_gloo_threads() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while _is_gloo_busy() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _is_gloo_busy() -> bool:
    """Reading a file releases the GIL, so a thread that waits for it counts as running."""
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # the thread has ended
            if _GLOO_WORKER in (thread / "stat").read_text(errors="replace"):
                return True
    return False
