"""Adds sends and receives to a schedule's compute actions."""

import functools
from graphlib import TopologicalSorter

from hf_flashpipe.schedules.actions import Action, Compute, Forward, Receive, Send
from hf_flashpipe.schedules.orders import Order


@functools.lru_cache(maxsize=256)
def build_schedule(order: Order, stages: int, microbatches: int) -> tuple[tuple[Action, ...], ...]:
    """Every rank's actions, transfers included."""
    return add_transfers([order(stage, stages, microbatches) for stage in range(stages)])


def add_transfers(computes: list[list[Compute]]) -> tuple[tuple[Action, ...], ...]:
    """Send right after computing, and post each receive one action early, so that it overlaps that action.

    The exception is a receive whose data depends on that very action. Under NCCL a posted receive is a running
    kernel, so anything in the action that waits for the whole device, such as loading a kernel, would never return.
    """
    sources = {action: source for own in computes for action in own if (source := _source(action, len(computes)))}
    targets = {source: target for target, source in sources.items()}
    progress = _progress_needed(computes, sources)

    schedule = []
    for rank, own in enumerate(computes):
        receives: list[list[Action]] = [[] for _ in own]
        for index, action in enumerate(own):
            if source := sources.get(action):
                receives[max(index - 1, progress[source][rank])].append(Receive(source, action))
        actions: list[Action] = []
        for posted, action in zip(receives, own, strict=True):
            actions += [*posted, action]
            if action in targets:
                actions.append(Send(action, targets[action]))
        schedule.append(tuple(actions))
    return tuple(schedule)


def _source(action: Compute, stages: int) -> Compute | None:
    """The action on a neighbouring stage whose result this one needs."""
    neighbour = action.stage - 1 if isinstance(action, Forward) else action.stage + 1
    return type(action)(neighbour, action.microbatch) if 0 <= neighbour < stages else None


def _progress_needed(computes: list[list[Compute]], sources: dict[Compute, Compute]) -> dict[Compute, list[int]]:
    """Vector clocks: for each action, how many actions each rank has surely finished by the time that it ends."""
    places = {action: (rank, index) for rank, own in enumerate(computes) for index, action in enumerate(own)}
    needs = {
        action: ([computes[rank][index - 1]] if index else []) + ([sources[action]] if action in sources else [])
        for action, (rank, index) in places.items()
    }
    progress: dict[Compute, list[int]] = {}
    for action in TopologicalSorter(needs).static_order():
        clock = [max((progress[need][rank] for need in needs[action]), default=0) for rank in range(len(computes))]
        rank, index = places[action]
        clock[rank] = index + 1
        progress[action] = clock
    return progress
