"""Makes a process's file operations in one folder go wrong, from the one with a given number."""

import contextlib
import errno
import functools
import io
import os
import resource
import signal
import sys
from dataclasses import dataclass, field
from unittest import mock

_CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
_armed = []


@dataclass
class Fault:
    """Its kinds:

    fails: that operation is refused.
    crashes: so are all after it, which leaves the folder as a process that was killed there would.
    fills: from then on no file can grow past `room`, whichever language writes it.
    SIGTERM, SIGINT: the process gets that signal.
    """

    folder: str
    kind: str = ""
    at: int = -1
    room: int = 0
    operations: list = field(default_factory=list)

    def meet(self, operation):
        number = len(self.operations)
        self.operations.append(operation)
        if (self.kind, number) == ("fails", self.at) or (self.kind == "crashes" and number >= self.at):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        if number == self.at and self.kind == "fills":
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.room, resource.RLIM_INFINITY))
        elif number == self.at:
            signal.raise_signal(signal.Signals[self.kind])


@contextlib.contextmanager
def armed(fault):
    def fsync(descriptor, stock=os.fsync):
        fault.meet("fsync")
        stock(descriptor)

    _listen()
    quiet = io.StringIO()  # pytest's capture is a file too
    with mock.patch("os.fsync", fsync), contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
        _armed.append(fault)
        try:
            yield
        finally:
            _armed.clear()
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


@functools.cache
def _listen():
    sys.addaudithook(_audit)


def _audit(event, arguments):
    if _armed and (event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
        is_in_rmtree = event in ("os.remove", "os.rmdir") and arguments[1] != -1  # which goes by descriptors
        if is_in_rmtree or str(arguments[0]).startswith(_armed[0].folder):
            _armed[0].meet(event)
