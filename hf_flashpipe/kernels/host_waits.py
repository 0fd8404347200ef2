"""Whether attention may make the host wait for the card, to time kernels or to read a mask.

Inside a pipeline's schedule that would starve the card, so what needs it is put off until the next schedule starts.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch

# Not context variables: on a card, autograd runs the backward in a thread of its own.
_forbidden = False
_postponed: list[Callable[[], None]] = []


def are_allowed(device: torch.device) -> bool:
    """A CUDA graph can't hold a wait either."""
    return not _forbidden and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def postpone(work: Callable[[], None]) -> None:
    _postponed.append(work)


@contextlib.contextmanager
def forbidden() -> Iterator[None]:
    """What was put off is done first."""
    global _forbidden
    while _postponed and not _forbidden:
        _postponed.pop(0)()
    earlier, _forbidden = _forbidden, True
    try:
        yield
    finally:
        _forbidden = earlier
