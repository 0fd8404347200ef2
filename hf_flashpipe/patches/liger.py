"""Liger's own patches, kept to the model that asked for them. It replaces functions and classes of transformers."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType

# Liger's rotation replaces a function of the family's module, for every model in the process.
_stock_functions: dict[tuple[ModuleType, str], object] = {}


@contextlib.contextmanager
def recording_patches() -> Iterator[None]:
    """Around a call of Liger. Classes are put back, as it also patches the model's modules one by one."""
    modeling = [module for name, module in list(sys.modules.items()) if name.startswith("transformers.models.")]
    before = {module: dict(vars(module)) for module in modeling if ".modeling_" in module.__name__}
    try:
        yield
    finally:
        for module, names in before.items():
            for name, stock in names.items():
                if isinstance(stock, type):
                    setattr(module, name, stock)
                elif vars(module)[name] is not stock:
                    _stock_functions.setdefault((module, name), stock)


def undo_patches(module_name: str) -> None:
    _install({place: stock for place, stock in _stock_functions.items() if place[0].__name__ == module_name})


@contextlib.contextmanager
def without_liger() -> Iterator[None]:
    """Inside, each family has its own functions back. What Liger does to them there is undone too."""
    present = {(module, name): getattr(module, name) for module, name in _stock_functions}
    _install(_stock_functions)
    try:
        yield
    finally:
        _install(_stock_functions | present)


def _install(functions: Mapping[tuple[ModuleType, str], object]) -> None:
    for (module, name), function in functions.items():
        setattr(module, name, function)
