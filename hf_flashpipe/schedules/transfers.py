"""Adds sends and receives to a schedule's compute actions."""

import functools

from hf_flashpipe.schedules.actions import Action, Compute, Forward, Receive, Send
from hf_flashpipe.schedules.orders import Order


@functools.lru_cache(maxsize=256)
def build_schedule(order: Order, stages: int, microbatches: int) -> tuple[tuple[Action, ...], ...]:
    """Every rank's actions, transfers included."""
    return tuple(add_transfers(order(stage, stages, microbatches), stages) for stage in range(stages))


def add_transfers(computes: list[Compute], stages: int) -> tuple[Action, ...]:
    """Send right after computing, and receive each activation one action early, so that both overlap compute.

    Gradients are not received early. Under NCCL a posted transfer is a running kernel, and loading a new kernel or
    freeing cached memory waits for it. If two neighbours each awaited the other's next result, both could hang.
    """
    receives: list[list[Action]] = [[] for _ in computes]
    for index, action in enumerate(computes):
        if source := _neighbour(action, -1, stages):
            early = isinstance(action, Forward) and index > 0
            receives[index - early].append(Receive(source, action))

    actions: list[Action] = []
    for posted, action in zip(receives, computes, strict=True):
        actions += [*posted, action]
        if target := _neighbour(action, +1, stages):
            actions.append(Send(action, target))
    return tuple(actions)


def _neighbour(action: Compute, step: int, stages: int) -> Compute | None:
    """The same action one stage further along its own direction of travel, or one stage back."""
    stage = action.stage + (step if isinstance(action, Forward) else -step)
    return type(action)(stage, action.microbatch) if 0 <= stage < stages else None
