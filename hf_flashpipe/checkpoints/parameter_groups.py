"""Finds each of an optimizer's groups in a checkpoint by its parameters' names. Every rank has groups of its own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from hf_flashpipe.errors import FlashPipeError

Group = dict[str, Any]  # its "settings", and the "names" of its parameters
STATE = "state"  # GrokAdamW keeps its parameters' in their group, under this key
# The lists in the state of torch's and transformers' schedulers that have an entry for each group.
_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


class Source(NamedTuple):
    rank: int
    group: int


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Of the parameters' state, if the group holds that, only the key is left."""
    return {key: {} if key == STATE else value for key, value in group.items() if key not in ("params", "param_names")}


def describe_groups(optimizer: Optimizer, names: Mapping[Tensor, str]) -> list[Group]:
    return [
        {"settings": settings_of(group), "names": [names[weight] for weight in group["params"] if weight in names]}
        for group in optimizer.param_groups
    ]


def find_sources(ours: Sequence[Group], saved: Sequence[Sequence[Group]], rank: int, folder: Path) -> list[Source]:
    """`saved` is by rank, and `rank` is the one in it to prefer."""
    order = sorted(range(len(saved)), key=lambda other: other == rank)
    places = {name: Source(r, index) for r in order for index, group in enumerate(saved[r]) for name in group["names"]}
    if not places and len(ours) != len(saved[rank]):  # with no names, groups are matched by their position
        raise FlashPipeError(
            f"{folder} holds an optimizer with {len(saved[rank])} parameter group(s), but this run's has {len(ours)}. "
            "Set it up as the run that saved it."
        )
    sources = []
    for index, group in enumerate(ours):
        found = {name: places[name] for name in group["names"] if name in places}
        source = next(iter(found.values()), Source(rank, min(index, len(saved[rank]) - 1)))
        for name, other in found.items():
            if saved[other.rank][other.group]["settings"] != saved[source.rank][source.group]["settings"]:
                raise FlashPipeError(
                    f"{next(iter(found)).partition('/')[2]} and {name.partition('/')[2]} share a parameter group, but "
                    f"had different settings in {folder}. Group them as the run that saved it did."
                )
        sources.append(source)
    return sources


def regrouped(states: Sequence[Any], rank: int, sources: Sequence[Source]) -> Any:
    """A scheduler's state for this rank's groups, from its state on each rank that saved."""
    own = states[rank]
    if isinstance(own, dict):
        return {
            key: [states[source.rank][key][source.group] for source in sources]
            if key in _BY_GROUP and isinstance(value, list)
            else regrouped([state.get(key, value) for state in states], rank, sources)
            for key, value in own.items()
        }
    if isinstance(own, list) and all(isinstance(item, dict) for item in own):  # a chain of schedulers
        return [regrouped([state[index] for state in states], rank, sources) for index in range(len(own))]
    return own
