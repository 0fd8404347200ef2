"""Turns a schedule's order into one for slices of documents.

A chain is a run of micro-batches that hold consecutive slices. Each reads the keys of those before it, and adds to
their gradients. So a chain stays on one replica, and runs its forwards first to last and its backwards last to first.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace

from hf_flashpipe.schedules.actions import Compute, Forward
from hf_flashpipe.schedules.placement import Worker

Order = Callable[[Worker], list[Compute]]

_FILLING = 24  # slices for each stage after the first, with which a pipeline idles for 4% of the time


def slice_by_slice(order: Order, worker: Worker) -> list[Compute]:
    """Chains overlap, but for one that fills the pipeline by itself: its keys then need no room beside another's."""
    actions = []
    for is_long, group in itertools.groupby(worker.chains, lambda chain: len(chain) >= _FILLING * (worker.stages - 1)):
        for chains in zip(group) if is_long else [tuple(group)]:
            actions += _overlapping(order, replace(worker, chains=chains))
    return actions


def _overlapping(order: Order, worker: Worker) -> list[Compute]:
    """Seq1F1B's order (Sun et al., 2024), for any schedule whose backwards come first to last.

    Every backward waits for as many more forwards as the longest chain needs. Two chains of three, on the last stage:

        whole documents   F0 B0 F1 B1 F2 B2 F3 B3 F4 B4 F5 B5
        slices            F0    F1    F2 B2 F3 B1 F4 B0 F5 B5    B4    B3

    This is the schedule's own order for a longer step, with actions left out, so it can't deadlock either.
    """
    idle = [None] * (max(map(len, worker.chains)) - 1)
    forwards = [*(index for chain in worker.chains for index in chain), *idle]
    backwards = [*idle, *(index for chain in worker.chains for index in reversed(chain))]
    return [
        type(action)(action.chunk, index)
        for action in order(replace(worker, microbatches=range(len(forwards))))
        if (index := (forwards if isinstance(action, Forward) else backwards)[action.microbatch]) is not None
    ]


def chain_by_chain(order: Order, worker: Worker) -> list[Compute]:
    """Each chain takes the place of one micro-batch. That holds more of them at once, but suits any replicas."""
    return [
        type(action)(action.chunk, index)
        for action in order(replace(worker, microbatches=range(len(worker.chains))))
        for index in worker.chains[action.microbatch][:: 1 if isinstance(action, Forward) else -1]
    ]


def as_they_come(order: Order, worker: Worker) -> list[Compute]:
    """For a schedule that runs all forwards and then all backwards in reverse, which suits any chains."""
    own = [index for chain in worker.chains for index in chain]
    actions = order(replace(worker, microbatches=range(len(own))))
    return [type(action)(action.chunk, own[action.microbatch]) for action in actions]
