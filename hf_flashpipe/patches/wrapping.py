"""The one way in which a dependency's function is replaced."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` is given the stock function, and then the call's arguments. Class and static methods stay such."""
    found = inspect.getattr_static(owner, name)
    kind = type(found) if isinstance(found, classmethod | staticmethod) else None
    stock = found.__func__ if kind else found

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    setattr(owner, name, kind(wrapped) if kind else wrapped)
