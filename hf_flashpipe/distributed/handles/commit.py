"""Hands what the processes have written to the holders, once it is clear that all have written the same."""

import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from hf_flashpipe.distributed.groups import host_group
from hf_flashpipe.distributed.handles.requests import this_rank
from hf_flashpipe.distributed.handles.shared import Shared
from hf_flashpipe.distributed.handles.slot import Slot, after_steps, protect_snapshots
from hf_flashpipe.distributed.ranks import gather_objects


@dataclass(frozen=True)
class Changes:
    """What has happened to some named slots since their last commit. It is the same on all ranks."""

    written: frozenset[str]  # on any rank, or never committed
    homeless: frozenset[str]  # those of them that need a new shared tensor
    differing: tuple[str, ...]  # those of them whose values differ between ranks


def compare(slots: Mapping[str, Slot]) -> Changes | None:
    """Collective. Returns None if the ranks differ in their names, shapes or dtypes."""
    layout = zlib.crc32(repr([(name, *slot.shape, slot.dtype) for name, slot in slots.items()]).encode())
    unsettled = {name: slot.home is None for name, slot in slots.items() if not slot.is_settled}
    layouts, by_rank = zip(*gather_objects((layout, unsettled)), strict=True)
    if len(set(layouts)) > 1:
        return None
    differing = written = [name for name in slots if any(name in theirs for theirs in by_rank)]
    for describe in (Slot.fingerprint, Slot.checksum):  # the second reads the values, so it comes only if it must
        if differing:
            found = zip(*gather_objects([describe(slots[name]) for name in differing]), strict=True)
            differing = [name for name, own in zip(differing, found, strict=True) if len(set(own)) > 1]
    homeless = {name for theirs in by_rank for name, lacks_a_home in theirs.items() if lacks_a_home}
    return Changes(frozenset(written), frozenset(homeless), tuple(differing))


def copy_from_first_rank(slots: Collection[Slot]) -> None:
    """Collective."""
    for slot in slots:
        values = torch.empty(slot.shape, dtype=slot.dtype)
        dist.broadcast(values.copy_(slot.read()) if this_rank() == 0 else values, 0, group=host_group())
        slot.overwrite(values)


def commit(
    slots: Mapping[str, Slot],
    changes: Changes,
    holders: Mapping[str, tuple[int, ...]],
    place: Callable[[str, Tensor], Tensor],
) -> None:
    """Collective. Afterwards each slot's values are with its `holders`, and no other rank has a copy.

    `place` makes the tensor that a holder keeps, from a name and values that it must copy.
    """
    homes = {name: slot.home for name, slot in slots.items() if isinstance(slot.home, Shared)}
    moved = [name for name in slots if name in changes.homeless or homes[name].holders != holders[name]]
    in_place = [name for name in slots if name in changes.written and name not in moved]
    if not (moved or in_place):
        return
    homes |= {name: Shared(holders[name]) for name in moved}
    if in_place:
        protect_snapshots({homes[name] for name in in_place})
        gather_objects(None)  # from here on, nobody reads the values that are about to be overwritten

    for name in moved:  # first, to make room
        if not homes[name].is_here:
            slots[name].settle(homes[name])
    for name in moved:
        if homes[name].is_here:
            homes[name].tensor = place(name, slots[name].read())
            slots[name].settle(homes[name])
    for name in in_place:
        if homes[name].is_here:
            write_in_place(slots[name], homes[name].tensor)
        slots[name].settle(homes[name])
    gather_objects(None)  # and from here on, all may read the new ones


@torch.no_grad()
def write_in_place(slot: Slot, held: Tensor) -> None:
    """Give `held`, which is the slot's home, the slot's values."""
    if slot.origin is slot.home and not any(step.operator == "to" for step in slot.steps):
        after_steps(held.detach(), slot.steps, in_place=True)
    else:
        held.copy_(slot.read())
