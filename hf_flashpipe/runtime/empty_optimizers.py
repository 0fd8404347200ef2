"""Lets a stage with nothing to train build its optimizer from an empty list, which torch refuses."""

import functools
import weakref
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

_stages: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def allow_empty_optimizers(stage: nn.Module) -> None:
    """For as long as `stage` lives. A step refuses an optimizer that is empty on every rank."""
    _stages.add(stage)
    _patch()


@functools.cache
def _patch() -> None:
    stock = Optimizer.__init__

    @functools.wraps(stock)
    def init(optimizer: Optimizer, params: Any, *args: Any, **kwargs: Any) -> None:
        if _stages and not isinstance(params, Tensor):
            params = list(params) or [{"params": []}]
        stock(optimizer, params, *args, **kwargs)

    Optimizer.__init__ = init  # type: ignore[method-assign, assignment]
