"""SIGTERM and Ctrl-C, put off while there is work to save.

Python runs a handler only between bytecodes, so what can't wait for a collective to return is done by a thread.
"""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from hf_flashpipe.distributed.ranks import gather_objects

STOPPING_SIGNALS = (signal.SIGTERM, signal.SIGINT)
ECHO_SECONDS = 0.05  # one Ctrl-C may come twice: from the terminal, and from a parent that passes it on


class Interrupted(SystemExit, KeyboardInterrupt):
    """Ends the process with no traceback, and is still caught by `except KeyboardInterrupt`."""


@dataclass
class _Heard:
    number: int = 0
    first_interrupt: float = float("inf")
    deferrals: int = 0
    at_once: bool = False  # outside a deferral


_heard = _Heard()


def received() -> int:
    """The signal that is being put off on this rank, or 0."""
    return _heard.number


def agreed() -> int:
    """Collective. A signal to any rank becomes that of all. One that comes meanwhile waits for the next call."""
    if number := max(gather_objects(_heard.number)):
        _heard.number = number
    return number


def is_deferring() -> bool:
    return _heard.deferrals > 0


def exit_for(number: int) -> SystemExit:
    return (Interrupted if number == signal.SIGINT else SystemExit)(128 + number)


@contextlib.contextmanager
def exiting_at_once() -> Iterator[None]:
    """For a command: outside `deferring` it has nothing to lose."""
    with _listening():
        before = _heard.at_once
        _heard.at_once = True
        try:
            yield
        finally:
            _heard.at_once = before


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """A signal acts when the outermost of these ends, through the user's own handler if there is one."""
    _heard.deferrals += 1
    try:
        with contextlib.nullcontext() if _heard.at_once or _heard.deferrals > 1 else _listening():
            yield
    finally:
        _heard.deferrals -= 1
        number = 0 if is_deferring() else _heard.number
        if not is_deferring():
            _heard.number = 0
            _heard.first_interrupt = float("inf")
    if number and (_heard.at_once or signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)):
        raise exit_for(number)
    if number:
        signal.raise_signal(number)


def start_listener() -> int:
    """Returns the descriptor that wakes it. No thread can be started once Python is exiting."""
    return _listener(os.getpid())


@contextlib.contextmanager
def _listening() -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            restore.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(start_listener()))
            for number in STOPPING_SIGNALS:
                restore.callback(signal.signal, number, signal.signal(number, _note))
        yield


def _note(number: int, _: object) -> None:
    _heard.number = _heard.number or number


@functools.cache
def _listener(process: int) -> int:
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))  # a loader's workers hear Ctrl-C too
    threading.Thread(target=_listen, args=(reading,), daemon=True).start()
    return writing


def _listen(pipe: int) -> None:
    while True:
        if (number := os.read(pipe, 1)[0]) not in STOPPING_SIGNALS:
            continue
        is_second = number == signal.SIGINT and time.monotonic() - _heard.first_interrupt > ECHO_SECONDS
        if is_second or (_heard.at_once and not is_deferring()):
            with contextlib.suppress(psutil.Error):
                if _heard.at_once:
                    for child in psutil.Process().children():
                        child.kill()
            os._exit(128 + number)
        if number == signal.SIGINT and is_deferring():
            _heard.first_interrupt = min(_heard.first_interrupt, time.monotonic())
