"""Adds sends, receives and gradient syncs to a schedule's compute actions.

Under NCCL a posted transfer is a running kernel, and loading a new kernel or freeing cached memory waits for it. So
a rank may stall on any transfer that it has posted. To be safe even then, all ranks' actions are put in one sequence,
and both ends of a transfer are posted at the same point of it.
"""

import graphlib
from collections.abc import Sequence

from hf_flashpipe.schedules.actions import Action, Compute, Forward, Receive, Send, SyncGradients, consumer, producer
from hf_flashpipe.schedules.placement import Placement

_Event = Compute | SyncGradients


def add_transfers(
    orders: Sequence[list[Compute]], placement: Placement, split: frozenset[int], *, sync: bool
) -> tuple[tuple[Action, ...], ...]:
    """`orders` is by rank. With `sync`, replicas also sum their gradients."""
    synced = [chunk for chunk in range(placement.chunks) if sync and len(placement.ranks(chunk)) > 1]

    def sequence(overlap: bool) -> list[_Event]:
        own = ([chunk for chunk in synced if rank in placement.ranks(chunk)] for rank in range(placement.workers))
        return _in_sequence([_with_syncs(*pair, overlap) for pair in zip(orders, own, strict=True)], placement, split)

    try:
        events = sequence(overlap=True)
    except graphlib.CycleError:  # one replica's last backward waits, through the pipeline, for another's
        events = sequence(overlap=False)

    actions: list[list[Action]] = [[] for _ in orders]
    for event in events:
        if isinstance(event, SyncGradients):
            for rank in placement.ranks(event.chunk):
                actions[rank].append(event)
            continue
        rank, target = placement.rank_of(event), consumer(event, placement.chunks, split)
        actions[rank].append(event)
        if target is not None and placement.rank_of(target) != rank:
            actions[rank].append(Send(event, target))
            actions[placement.rank_of(target)].append(Receive(event, target))
    return tuple(map(tuple, actions))


def _with_syncs(order: list[Compute], chunks: list[int], overlap: bool) -> list[_Event]:
    events: list[_Event] = list(order)
    for chunk in reversed(chunks):
        last = next((action for action in reversed(order) if action.chunk == chunk), None)
        overlaps = overlap and not isinstance(last, Forward)
        events.insert(events.index(last) if last and overlaps else len(events), SyncGradients(chunk))
    return events


def _in_sequence(orders: Sequence[list[_Event]], placement: Placement, split: frozenset[int]) -> list[_Event]:
    """By start time if all chunks were balanced, lower ranks first.

    Under 1F1B that posts an activation's receive one action early, so it overlaps compute.
    """
    needs: dict[_Event, list[_Event]] = {event: [] for order in orders for event in order}
    for order in orders:
        for earlier, event in zip([None, *order], order, strict=False):
            if earlier is not None:
                needs[event].append(earlier)
            source = producer(event, placement.chunks, split) if isinstance(event, Compute) else None
            if source is not None and source in needs:
                # A sync's buckets leave during the backward after it, so it too waits for that one's input.
                sync = SyncGradients(event.chunk)
                needs[sync if earlier == sync else event].append(source)

    # A V's transfers run both ways, so no order of the ranks posts them all early. Giving them a duration does.
    latency = 0.5 * (placement.stage_of[-1] == 0)

    def end_of(need: _Event, event: _Event) -> float:
        crosses = placement.stage_of[need.chunk] != placement.stage_of[event.chunk]
        return starts[need] + len(placement.ranks(need.chunk)) * (1 + latency * crosses)

    starts: dict[_Event, float] = {}
    for event in graphlib.TopologicalSorter(needs).static_order():
        starts[event] = max((end_of(need, event) for need in needs[event]), default=0)
    return sorted(starts, key=lambda event: (starts[event], placement.stage_of[event.chunk]))
