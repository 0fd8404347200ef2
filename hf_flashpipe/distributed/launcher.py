"""Watches the launcher and the ranks that it started, which needs no process group and so also covers start-up."""

import contextlib
import functools
import os
import signal
import sys
import threading
import time
from collections import Counter

import psutil

LAUNCHER_VARIABLE = "FLASHPIPE_LAUNCHER_PID"  # a rank that is orphaned while it imports never sees its parent
_TICK_SECONDS = 1


@functools.cache
def watch_launcher(timeout_seconds: float) -> None:
    """torch's launcher starts each rank in a session of its own, so none would notice that it was killed."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        launcher = int(os.environ.get(LAUNCHER_VARIABLE, os.getppid()))
        threading.Thread(target=_watch, args=(launcher, timeout_seconds), daemon=True).start()


def _watch(launcher: int, timeout_seconds: float) -> None:
    stopped = Counter[psutil.Process]()
    while os.getppid() == launcher:
        with contextlib.suppress(psutil.Error, KeyError):
            ranks = psutil.Process(launcher).children()
            stopped = Counter({rank: stopped[rank] + 1 for rank in ranks if rank.status() == psutil.STATUS_STOPPED})
            for rank in (rank for rank, ticks in stopped.items() if ticks * _TICK_SECONDS > timeout_seconds):
                _say(
                    f"rank {rank.environ()['RANK']} has not answered for {timeout_seconds:g} s, which is "
                    "flashpipe.timeout_seconds"
                )
                rank.kill()  # the launcher then ends the others
        time.sleep(_TICK_SECONDS)

    _say("its launcher has gone")
    os.kill(os.getpid(), signal.SIGTERM)  # a Trainer saves a checkpoint
    time.sleep(timeout_seconds)
    os._exit(1)


def _say(cause: str) -> None:
    with contextlib.suppress(OSError):  # the pipe may have gone with the launcher
        print(f"flashpipe: error: rank {os.environ['RANK']} stops because {cause}", file=sys.stderr, flush=True)
