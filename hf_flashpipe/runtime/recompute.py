"""Running a forward again, in a way that traces and stateful layers can see."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hf_flashpipe.runtime import trace

_recomputing = contextvars.ContextVar("recomputing", default=False)


def is_recomputing() -> bool:
    return _recomputing.get()


@contextlib.contextmanager
def recomputing() -> Iterator[None]:
    token = _recomputing.set(True)
    try:
        with trace.span("recompute", "recompute"):
            yield
    finally:
        _recomputing.reset(token)


def checkpointed(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Keep only the arguments, and run `forward` again in the backward."""
    contexts = contextlib.nullcontext(), recomputing()
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)
