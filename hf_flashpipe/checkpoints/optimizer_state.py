"""An optimizer's state as plain tensors and values, and back, in little more memory than the state itself takes."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hf_flashpipe.checkpoints.parameter_groups import STATE
from hf_flashpipe.checkpoints.tensor_store import StoredTensors
from hf_flashpipe.errors import FlashPipeError

TURN_BYTES = 2**28  # of weights whose state is loaded together, unless one has more
_WRAPPER = "flashpipe_wrapper"
_PAGED = ("state1", "state2")  # bitsandbytes' moments


def states_of(optimizer: Optimizer) -> dict[Tensor, Any]:
    states = dict(optimizer.state)
    for group in optimizer.param_groups:
        states |= group.get(STATE, {})
    return states


def flattened(state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Of one parameter. A tensor that wraps others, as torchao's quantized ones do, gives those and a description."""
    for key, value in state.items():
        if not (isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__")):
            yield key, value
            continue
        parts, attributes = value.__tensor_flatten__()
        kind = type(value).__module__, type(value).__qualname__
        yield key, {_WRAPPER: kind, "parts": list(parts), "attributes": attributes, "shape": value.shape}
        yield from ((f"{key}.{part}", getattr(value, part)) for part in parts)


def load_optimizer(
    optimizer: Optimizer,
    groups: list[dict[str, Any]],
    names: Mapping[Tensor, str],
    stored: StoredTensors,
    values: Mapping[str, Any],
) -> None:
    """`names` precede the keys of each parameter whose state this rank holds, in `stored` and in `values`.

    The optimizer's own method decides on dtypes and devices. It may copy what it is given, so it is given a part at
    a time, and that is read straight onto the device.
    """
    keys: dict[str, list[str]] = {}
    for name in (*stored.index, *values):
        owner, _, key = name.rpartition("/")
        keys.setdefault(owner, []).append(key)
    optimizer.state.clear()  # first, to make room
    present = optimizer.state_dict()["param_groups"]
    merged = [ours | theirs for ours, theirs in zip(present, groups, strict=True)]

    loaded: dict[Tensor, Any] = {}
    for turn in _in_turns([parameter for group in optimizer.param_groups for parameter in group["params"]], names):
        places = {f"{names[p]}/{key}": (index, key, p) for index, p in turn for key in keys.get(names[p], ())}
        devices = {name: parameter.device for name, (_, _, parameter) in places.items() if name in stored.index}
        found, states = stored.read(devices), dict[int, dict[str, Any]]()
        for name, (index, key, _) in places.items():
            states.setdefault(index, {})[key] = found.pop(name) if name in devices else values[name]
        states = {index: _unflattened(state) for index, state in states.items()}
        optimizer.load_state_dict({"state": states, "param_groups": merged})
        del states
        _page(optimizer)
        loaded |= optimizer.state
    for group in optimizer.param_groups:
        if STATE in group:
            group[STATE] = {parameter: loaded.pop(parameter) for parameter in group["params"] if parameter in loaded}
    optimizer.state.clear()
    optimizer.state.update(loaded)


def _in_turns(parameters: list[Tensor], names: Mapping[Tensor, str]) -> list[list[tuple[int, Tensor]]]:
    """With their indices in the optimizer. There is always a turn, as the groups' settings are loaded with it."""
    turns: list[list[tuple[int, Tensor]]] = [[]]
    size = 0
    for index, parameter in enumerate(parameters):
        if parameter not in names:
            continue
        if size and size + parameter.nbytes > TURN_BYTES:
            turns.append([])
            size = 0
        turns[-1].append((index, parameter))
        size += parameter.nbytes
    return turns


def _unflattened(state: dict[str, Any]) -> dict[str, Any]:
    for key, value in list(state.items()):
        if isinstance(value, dict) and _WRAPPER in value:
            parts = {part: state.pop(f"{key}.{part}") for part in value["parts"]}
            kind = _wrapper_class(*value[_WRAPPER])
            state[key] = kind.__tensor_unflatten__(parts, value["attributes"], value["shape"], None)
    return state


def _wrapper_class(module: str, name: str) -> Any:
    """Among those that the optimizer has imported: a checkpoint doesn't get to import or call anything else."""
    kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if not (isinstance(kind, type) and issubclass(kind, torch.Tensor)):
        raise FlashPipeError(
            f"The checkpoint's optimizer state is of the type {module}.{name}, which this run lacks. Resume with the "
            f"optimizer, and the version of {module.partition('.')[0]}, that saved it."
        )
    return kind


def _page(optimizer: Any) -> None:
    """bitsandbytes loads a paged optimizer's moments into ordinary memory, for which the card may have no room."""
    if not getattr(optimizer, "is_paged", False):
        return
    for state in optimizer.state.values():
        for key in set(_PAGED) & set(state):
            state[key] = optimizer.get_state_buffer(state[key], dtype=state[key].dtype).copy_(state[key])
