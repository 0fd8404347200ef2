"""Finds out whether all ranks have come to the same call, before any of them enters a collective.

A script may call its model on every process or on one alone, and that one can't tell which. So each rank posts its
topic in the process group's store, and learns either that all have come for it, or that they won't. Only in the first
case does anyone communicate, so a rank that never comes leaves nobody stuck.
"""

import contextlib
import enum
import functools
import itertools
import json
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from hf_flashpipe.distributed.ranks import count_ranks, gather_objects, own_rank
from hf_flashpipe.distributed.watchdog import Watchdog, watchdog
from hf_flashpipe.errors import FlashPipeError

_KEY = "meeting"
_LONGEST_POLL_SECONDS = 0.05


class Priority(enum.IntEnum):
    """When two ranks wait for different topics, the one with the lower priority gives up."""

    OPTIONAL = 0  # the call may as well be meant for one rank
    USUAL = 1  # or so, but all ranks have made it together before
    STEP = 2  # a part of a training step, to which the other rank will come in the end
    STANDING_BY = 3


class Topic(NamedTuple):
    name: str
    priority: Priority = Priority.OPTIONAL
    is_errand: bool = False  # if the first rank asks for it, the others take part from whatever meeting they are in


_STANDING_BY = Topic("standing by", Priority.STANDING_BY)


def attend(topic: Topic, patience: float = math.inf) -> bool:
    """Return whether every rank has come for `topic`. All that came get the same answer."""
    return count_ranks() == 1 or _meetings(watchdog()).attend(topic, patience) is not None


def require_all_ranks(topic: Topic, call: str) -> None:
    """Wait for the others, or refuse `call` as soon as it is clear that they won't come."""
    if not attend(topic):
        raise FlashPipeError(
            f"{call} needs every stage, but was reached by only some processes, and the others have gone on. "
            "Make that call on every process, equally often."
        )


def ask_for_errand(name: str, errand: Callable[[], object], patience: float) -> Any:
    """Have every rank take part in a call that the first may have made alone. Return the first rank's `errand`.

    It must be picklable. The ranks that didn't make this call run it, from the meeting that they are waiting in.
    """
    if count_ranks() == 1:
        return errand
    topic = Topic(name, is_errand=True)
    if _meetings(watchdog()).attend(topic, patience if own_rank() == 0 else math.inf) is None:
        raise FlashPipeError(
            f"{name} needs every stage, but was called on only some processes, and the others have gone on or did not "
            "come within flashpipe.timeout_seconds. Call it on every process, or follow it with "
            "accelerator.wait_for_everyone()."
        )
    return gather_objects(errand)[0]


def stand_by(patience: float = math.inf) -> None:
    """Wait until every rank stands by, and run the first rank's errands meanwhile."""
    with contextlib.suppress(dist.DistStoreError, dist.DistNetworkError):  # the store has gone with its process
        attend(_STANDING_BY, patience)


class _Meetings:
    """One key holds the number of meetings so far, the latest one's topic, and the ranks that wait for the next."""

    def __init__(self, watching: Watchdog) -> None:
        self._watchdog = watching
        self._store = watching.own_store()
        self._has_store = True
        self._store.compare_set(_KEY, "", json.dumps({"held": 0, "topic": None, "waiting": {}}))

    def attend(self, topic: Topic, patience: float) -> Topic | None:
        """If the store has gone with a killed launcher, all are taken to come, so that they can save a checkpoint."""
        while self._has_store:
            try:
                agreed = self._wait(topic, time.monotonic() + patience)
            except dist.DistError:
                self._has_store = False
                break
            if agreed is None or agreed.name == topic.name:
                return agreed
            errand: Any = gather_objects(None)[0]
            errand()
        return topic

    def _wait(self, topic: Topic, deadline: float) -> Topic | None:
        held = self._update(functools.partial(_arrive, topic))["held"]
        for turn in itertools.count(1):
            state = json.loads(self._store.get(_KEY))
            if state["held"] == held and (time.monotonic() > deadline or self._is_in_vain(topic, state["waiting"])):
                state = self._update(_leave)
                if state["held"] == held:
                    return None
            if state["held"] > held:
                break
            time.sleep(min(_LONGEST_POLL_SECONDS, turn / 20_000))  # most waits are for a rank that is a moment behind
        return Topic(*state["topic"])

    def _is_in_vain(self, topic: Topic, waiting: dict[str, Any]) -> bool:
        """Topics are compared with the first rank's, as only that one can ask for an errand."""
        others = {int(rank): Topic(*theirs) for rank, theirs in waiting.items() if int(rank) != own_rank()}
        if own_rank() == 0:
            rivals = [theirs for theirs in others.values() if not _accepts(theirs, topic)]
        else:
            rivals = [others[0]] if 0 in others and not _accepts(topic, others[0]) else []
        absent = [rank for rank in range(count_ranks()) if str(rank) not in waiting]
        return any(rival.priority >= topic.priority for rival in rivals) or self._watchdog.have_gone_on(absent)

    def _update(self, change: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
        """Apply `change` atomically, and return the state as it was before."""
        before = self._store.get(_KEY).decode()
        while True:
            change(state := json.loads(before))
            # The author's rank tells our own write from an equal one.
            after = json.dumps(state | {"author": own_rank()})
            if (found := self._store.compare_set(_KEY, before, after).decode()) == after:
                return dict(json.loads(before))
            before = found


_meetings = functools.cache(_Meetings)


def _arrive(topic: Topic, state: dict[str, Any]) -> None:
    state["waiting"][str(own_rank())] = topic
    topics = {rank: Topic(*one) for rank, one in state["waiting"].items()}
    if len(topics) == count_ranks() and all(_accepts(one, topics["0"]) for one in topics.values()):
        state.update(held=state["held"] + 1, topic=topics["0"], waiting={})


def _leave(state: dict[str, Any]) -> None:
    state["waiting"].pop(str(own_rank()), None)


def _accepts(own: Topic, first: Topic) -> bool:
    return own.name == first.name or first.is_errand
