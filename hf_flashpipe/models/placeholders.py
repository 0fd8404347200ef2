"""What stands for other stages' modules, so that the model's own forward can run one chunk."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.boundaries import SHARED_KEYS
from hf_flashpipe.models.empty import empty_like
from hf_flashpipe.models.families import Family
from hf_flashpipe.runtime.cut_model import OnAnotherStage, remove_modules


class ChunkEnded(Exception):
    """Leaves the model's forward with the last layer's output, and the keywords for the next."""


class Skipped(OnAnotherStage):
    """Passes its input on, in the form that the model expects from `module`."""

    def __init__(self, module: nn.Module, results: int) -> None:
        super().__init__()
        # A model's loop may ask a layer of what kind it is.
        vars(self).update({key: value for key, value in vars(module).items() if isinstance(value, str | int)})
        vars(self).pop("gradient_checkpointing", None)
        if isinstance(module, nn.Embedding | nn.Linear):
            self.table: Any = SimpleNamespace(weight=torch.empty_like(module.weight.data, device="meta"))
        self._results = results
        self._looks_up = isinstance(module, nn.Embedding) or vars(module).get("_looks_up")

    @property
    def weight(self) -> Tensor:
        """Scripts ask for the embedding's and the head's on every rank. It has values only if tied to one here."""
        return self.table.weight

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        return hidden_states.new_zeros(()) if self._looks_up else self._as_result(hidden_states)

    def _as_result(self, hidden: Tensor) -> Any:
        return (hidden, *[None] * (self._results - 1)) if self._results else hidden


class HeadElsewhere(Skipped):
    """The head, on a stage that is not the last. After a call of the backbone it has a copy of that."""

    def use_copy(self, copy: nn.Module | None) -> None:
        vars(self)["_copy"] = copy

    @property
    def weight(self) -> Tensor:
        return (vars(self).get("_copy") or self.table).weight

    @property
    def bias(self) -> Tensor | None:
        return self._require_copy().bias

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._require_copy()(*args, **kwargs)

    def _require_copy(self) -> Any:
        if (copy := vars(self).get("_copy")) is None:
            raise _NoCopy("This stage has the head only after a call of the model or of its backbone. Make that first.")
        return copy


class _NoCopy(FlashPipeError, AttributeError):
    pass


class Embedded(Skipped):
    """The embedding, whose result is known already. The model may need the tokens' ids for more than that."""

    def __init__(self, embedding: nn.Module, values: Tensor | None = None) -> None:
        super().__init__(embedding, results=0)
        self.values = values

    def forward(self, *_: Any, **__: Any) -> Any:
        return self.values


class Entrance(Skipped):
    """The layer before a chunk. Whatever the model did to its embeddings, the chunk gets `activation` as it came."""

    activation: Tensor | None = None
    # What earlier layers would have left for later ones. It is asked for only here, as it may add to the cache.
    shared_keys: Callable[[], Mapping[object, object]] | None = None

    def forward(self, *_: Any, **kwargs: Any) -> Any:
        activation, shared_keys = self.activation, self.shared_keys
        self.activation = self.shared_keys = None
        if shared_keys and (found := shared_keys()):
            kwargs[SHARED_KEYS].update(found)
        assert activation is not None
        return self._as_result(activation)


class Exit(Skipped):
    """The layer after a chunk."""

    def forward(self, hidden_states: Tensor, *_: Any, **kwargs: Any) -> Any:
        raise ChunkEnded(hidden_states, kwargs)


class OtherHalf(Skipped):
    """A module in the half of a layer that another chunk runs. It adds nothing, so the residual passes through."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else next(value for value in kwargs.values() if isinstance(value, Tensor))
        return self._as_result(hidden.new_zeros(()).expand_as(hidden))


def placeholders_beside(model: nn.Module, kept: Collection[str]) -> dict[str, Skipped]:
    """For all the parts but `kept`, which may name halves of layers."""
    family, found = Family.of(model), dict[str, Skipped]()
    for name in family.modules():
        place = family.layer_of(name)
        halves = family.halves[place[0]] if place and family.halves else ()
        absent = [half for half in halves if half.name not in kept]
        if name in kept:
            continue
        if len(absent) == len(halves):
            found[name] = placeholder(model, name, HeadElsewhere if name == family.head else Skipped)
            continue
        for half in absent:
            for module, results in zip(half.modules, half.results, strict=True):
                found[module] = OtherHalf(model.get_submodule(module), results)
    return found


def placeholder(model: nn.Module, name: str, kind: type[Skipped] = Skipped) -> Any:
    family = Family.of(model)
    return kind(model.get_submodule(name), family.layer_results * (name in family.layers))


def keep_only(model: PreTrainedModel, modules: Collection[str]) -> None:
    family = Family.of(model)
    # A tied head keeps the unused embedding beside it, so that their weight keeps its stored name.
    kept = {*modules, family.embedding} if family.head in modules and family.is_tied(model) else modules
    placeholders = placeholders_beside(model, kept)
    if family.embedding in kept and family.head not in kept and family.is_tied(model):
        vars(placeholders[family.head])["table"] = model.get_submodule(family.embedding)  # and not as its child
    remove_modules(model, placeholders)


@contextlib.contextmanager
def substituting(model: nn.Module, substitutes: Mapping[str, nn.Module]) -> Iterator[None]:
    find = functools.cache(model.get_submodule)  # layers have one parent, and this runs in every forward
    places = [(find(parent), child) for parent, _, child in (name.rpartition(".") for name in substitutes)]
    present = [getattr(parent, child) for parent, child in places]

    def install(modules: Iterable[nn.Module]) -> None:
        for (parent, child), module in zip(places, modules, strict=True):
            parent.add_module(child, module)

    try:
        install(substitutes.values())
        yield
    finally:
        install(present)


@contextlib.contextmanager
def whole_again(model: nn.Module) -> Iterator[None]:
    """For a library that expects a whole model: the other stages' modules come back, without weights."""
    absent = [name for name, module in model.named_modules() if isinstance(module, Skipped)]
    if not (absent and isinstance(model, PreTrainedModel) and "flashpipe_family" in vars(model)):
        yield
        return
    whole, family = empty_like(model), Family.of(model)
    if family.is_tied(whole) and family.embedding not in absent:
        whole.get_submodule(family.head).weight = next(model.get_submodule(family.embedding).parameters())
    with substituting(model, {name: whole.get_submodule(name) for name in absent}):
        yield
