"""What a step of the pipeline returns to a script."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_OF_A_STEP = ("loss", "aux_loss")


class Outputs(OrderedDict[str, Any]):
    """It acts as transformers' own output. It starts with the loss, and runs the model again if more is read."""

    def __init__(
        self, fields: Any = (), the_rest: Callable[[str], Mapping[str, Any]] | None = None, rows: Any = None
    ) -> None:
        super().__init__(fields)
        vars(self).update(_the_rest=the_rest, rows=rows)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _OF_A_STEP or self._has(name):
            return super().get(name)
        self._complete(name)
        return super().__getitem__(name) if self._has(name) else getattr(vars(self).get("_stock"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return self.loss if key == 0 else self.to_tuple()[key]
        if not self._has(key):
            self._complete(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        if not (key in _OF_A_STEP or self._has(key)):
            self._complete(str(key))
        return self._has(key)

    def __iter__(self) -> Iterator[str]:
        self._complete("all its outputs")
        return super().__iter__()

    def __len__(self) -> int:
        self._complete("all its outputs")
        return super().__len__()

    def __bool__(self) -> bool:
        return True

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def keys(self) -> Any:
        self._complete("all its outputs")
        return super().keys()

    def values(self) -> Any:
        self._complete("all its outputs")
        return super().values()

    def items(self) -> Any:
        self._complete("all its outputs")
        return super().items()

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())

    def _has(self, key: object) -> bool:
        return super().__contains__(key)

    def _complete(self, wanted: str) -> None:
        if (the_rest := vars(self)["_the_rest"]) is None:
            return
        stock = the_rest(wanted)
        vars(self).update(_the_rest=None, _stock=stock)
        for name, value in stock.items():
            if not self._has(name):
                self[name] = value
            self.move_to_end(name)
