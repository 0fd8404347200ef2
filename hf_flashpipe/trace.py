"""Records what this rank does, when asked to."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from hf_flashpipe.schedules.actions import Compute

Kind = Literal["compute", "recompute", "wait", "sync", "optimizer"]


@dataclass(frozen=True)
class Span:
    kind: Kind
    name: str
    start: float  # wall-clock seconds, which ranks on one machine share
    end: float


class _Recorder:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.spans = list[Span]()

    def now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()  # not the device, which has transfers running
        return time.time()

    @contextlib.contextmanager
    def span(self, kind: Kind, name: str) -> Iterator[None]:
        start = self.now()
        try:
            yield
        finally:
            self.spans.append(Span(kind, name, start, self.now()))


_recorders: list[_Recorder] = []
_UNTRACED = contextlib.nullcontext()


@contextlib.contextmanager
def recording(device: torch.device) -> Iterator[list[Span]]:
    _recorders.append(_Recorder(device))
    try:
        yield _recorders[-1].spans
    finally:
        _recorders.pop()


def span(kind: Kind, name: str | Compute, first: int = 0) -> contextlib.AbstractContextManager[None]:
    """An action is named with its micro-batch counted from `first`. A wait is named for the action that it awaits."""
    if not _recorders:
        return _UNTRACED
    if isinstance(name, Compute):
        name = f"{type(name).__name__} {first + name.microbatch}, stage {name.chunk}"
    return _recorders[-1].span(kind, name)
