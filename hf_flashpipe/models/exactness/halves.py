"""Finds where each layer might be cut in two, by following a tiny copy's forward through the layer's children."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_flashpipe.models.families import Half


class _Call(NamedTuple):
    name: str
    input: Tensor | None
    result: Any


def find_halves(tiny: nn.Module, layers: Sequence[str], batch: Mapping[str, Tensor]) -> tuple[tuple[Half, Half], ...]:
    """Of all the layers, or of none. Whether such a cut is exact is still to be checked."""
    calls: dict[str, list[_Call]] = {layer: [] for layer in layers}
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for layer in layers:
            for name, child in tiny.get_submodule(layer).named_children():
                note = functools.partial(_note, calls[layer], f"{layer}.{name}")
                hooks.enter_context(child.register_forward_hook(note, with_kwargs=True))
        tiny(**batch, use_cache=False)
    found = [halves for layer in layers if (halves := _halves_of(tiny, layer, calls[layer]))]
    return tuple(found) if len(found) == len(layers) else ()


def _note(calls: list[_Call], name: str, _: nn.Module, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    calls.append(_Call(name, next((one for one in (*args, *kwargs.values()) if isinstance(one, Tensor)), None), result))


def _halves_of(tiny: nn.Module, layer: str, calls: Sequence[_Call]) -> tuple[Half, Half] | None:
    """A branch starts at each child that reads the residual stream, and not what an earlier child gave."""
    branches: list[list[_Call]] = []
    for index, call in enumerate(calls):
        if not any(call.input is _main_result(earlier) for earlier in calls[:index]):
            branches.append([])
        branches[-1].append(call)
    if len(branches) != 2 or len({call.name for call in calls}) < len(calls):
        return None
    # A scale on the whole layer would be applied twice, which no check shows while it is still 1.
    prefixes = tuple(f"{call.name}." for call in calls)
    if not all(name.startswith(prefixes) for name in tiny.get_submodule(layer).state_dict(prefix=f"{layer}.")):
        return None
    first, second = (_half(tiny, branch) for branch in branches)
    return first, second


def _half(tiny: nn.Module, branch: Sequence[_Call]) -> Half:
    names = tuple(call.name for call in branch)
    largest = max(names, key=lambda name: sum(p.numel() for p in tiny.get_submodule(name).parameters()))
    return Half(largest, names, tuple(len(call.result) * isinstance(call.result, tuple | list) for call in branch))


def _main_result(call: _Call) -> object:
    return call.result[0] if isinstance(call.result, tuple | list) else call.result
