"""Times the programs that the executor runs, action by action."""

import functools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from hf_flashpipe.schedules.actions import (
    Action,
    Backward,
    Compute,
    Forward,
    InputBackward,
    Receive,
    Send,
    SyncGradients,
    WeightBackward,
)
from hf_flashpipe.schedules.build import Deferrals, build_program
from hf_flashpipe.schedules.catalogue import Schedule
from hf_flashpipe.schedules.placement import Placement
from hf_flashpipe.schedules.program import Program, Window
from hf_flashpipe.schedules.stream import Stream


class Size(NamedTuple):
    """Of a slice's work, over that of the mean one."""

    tokens: float
    attention: float


@dataclass(frozen=True)
class ChunkTimes:
    """In seconds."""

    forward: float
    backward: float  # with any recomputed layers
    weight_backward: float = 0.0  # the part of `backward` that can be deferred
    rerun: float = 0.0  # of the whole chunk, before a backward that doesn't follow its forward
    transfer: float = 0.0  # to the next chunk, or back from it
    sync: float = 0.0  # the sum of its gradients over its replicas
    sync_tail: float = 0.0  # the part of that which can't start until the last backward has ended
    tied_sync: float = 0.0
    update: float = 0.0
    attention: float = 0.0  # the part of `forward` that grows with the keys that are seen
    attention_backward: float = 0.0  # and of `backward`

    @property
    def exposed_sync(self) -> float:
        """What is left of it when the last backward ends."""
        return max(self.sync - self.backward, self.sync_tail)

    def slowed(self, factor: float) -> "ChunkTimes":
        """In all that it does for each micro-batch."""
        names = ("forward", "backward", "weight_backward", "rerun", "transfer", "attention", "attention_backward")
        return replace(self, **{name: factor * getattr(self, name) for name in names})

    def for_slice(self, size: Size) -> "ChunkTimes":
        even, more = self.slowed(size.tokens), size.attention - size.tokens
        return replace(
            even,
            forward=even.forward + more * self.attention,
            backward=even.backward + more * self.attention_backward,
            rerun=self.rerun and even.rerun + more * self.attention,
        )


class Span(NamedTuple):
    rank: int
    kind: str  # forward, backward, weight gradient, recompute, sync or optimizer
    microbatch: int | None
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """One step. Without a flush it is one of the steady state."""

    step_seconds: float
    spans: tuple[Span, ...]
    placement: Placement

    @property
    def bubble(self) -> float:
        """The share of the step in which the mean rank computes nothing."""
        busy = sum(span.end - span.start for span in self.spans if span.kind != "sync")
        return max(0.0, 1 - busy / (self.placement.workers * self.step_seconds)) if self.step_seconds else 0.0


def simulate(
    schedule: Schedule,
    placement: Placement,
    microbatches: int,
    times: Sequence[ChunkTimes],
    vertical_sync: bool = False,
    deferrals: Deferrals = (),
    slices: Sequence[Size] = (),
) -> Timeline:
    """With `slices`, each of the `microbatches` is cut into a chain of them."""
    if slices:
        placement, microbatches = replace(placement, chains=(len(slices),) * microbatches), len(slices) * microbatches
    run = _Run(placement, times, slices)
    if schedule.flushes:
        run.call(_program(schedule, placement, Window.step(placement.chunks, microbatches), deferrals), flush=True)
        return Timeline(max(run.clocks), tuple(run.spans), placement)

    lags = schedule.lags(placement.chunks, vertical_sync)
    stream, ends = Stream(placement, lags), []
    # The pace can repeat over several batches, so it is averaged over a whole turn of the pipeline.
    turn = max(lags) + 1
    for _ in range(3 * turn):
        run.spans.clear()
        stream.admit(microbatches)
        run.call(_program(schedule, placement, stream.advance()), flush=False)
        ends.append(max(run.clocks))
    origin = min(span.start for span in run.spans)
    spans = (span._replace(start=span.start - origin, end=span.end - origin) for span in run.spans)
    return Timeline((ends[-1] - ends[-1 - turn]) / turn, tuple(spans), placement)


_program = functools.lru_cache(maxsize=32)(build_program)
_KINDS = {Forward: "forward", Backward: "backward", InputBackward: "backward", WeightBackward: "weight gradient"}


class _Run:
    """Each rank is a generator that yields the rank that it must wait for."""

    def __init__(self, placement: Placement, times: Sequence[ChunkTimes], slices: Sequence[Size]) -> None:
        self.placement, self.times = placement, times
        self._by_slice = [[own.for_slice(size) for size in slices] or [own] for own in times]
        self.clocks = [0.0] * placement.workers
        self.spans: list[Span] = []

    def call(self, program: Program, flush: bool) -> None:
        self._sent: dict[Compute, float] = {}  # by target: when each end was posted
        self._received: dict[Compute, float] = {}
        self._syncs: dict[int, float] = defaultdict(float)  # by chunk: when it ends
        ranks = [self._rank(rank, actions) for rank, actions in enumerate(program.actions)]
        runnable, waiters = deque(range(len(ranks))), defaultdict[int, list[int]](list)
        while runnable:
            rank = runnable.popleft()
            posted = len(self._sent) + len(self._received)
            awaited = next(ranks[rank], None)
            if len(self._sent) + len(self._received) > posted:
                runnable += waiters.pop(rank, [])
            if awaited is not None:
                waiters[awaited].append(rank)
        assert not waiters, "a verified program can't deadlock"
        if program.window.updates:
            self._update(flush)

    def _rank(self, rank: int, actions: Sequence[Action]) -> Iterator[int]:
        computes = [action for action in actions if isinstance(action, Compute)]
        at_once = {
            second
            for first, second in pairwise(computes)
            if isinstance(first, Forward) and (first.chunk, first.microbatch) == (second.chunk, second.microbatch)
        }
        incoming: dict[Compute, Receive] = {}
        sending: dict[int, Send] = {}  # the latest, by the rank that it goes to
        # A lone rank that stands for several replicas has no action to start their sync.
        closing = {a.chunk: a for a in computes if self.times[a.chunk].sync and len(self.placement.ranks(a.chunk)) == 1}
        syncing: set[int] = set()
        for action in actions:
            if isinstance(action, Receive):
                self._received[action.target], incoming[action.target] = self.clocks[rank], action
            elif isinstance(action, Send):
                peer = self.placement.rank_of(action.target)
                if peer in sending:
                    yield from self._await(rank, sending[peer], peer)
                self._sent[action.target], sending[peer] = self.clocks[rank], action
            elif isinstance(action, SyncGradients):
                syncing.add(action.chunk)
                self._extend_sync(action.chunk, self.clocks[rank], self.clocks[rank])
            elif isinstance(action, Compute):
                times = self._times_of(action.chunk, action.microbatch)
                if times.rerun and isinstance(action, Backward | InputBackward) and action not in at_once:
                    self._spend(rank, "recompute", action.microbatch, times.rerun)
                if transfer := incoming.pop(action, None):
                    yield from self._await(rank, transfer, self.placement.rank_of(transfer.source))
                start = self.clocks[rank]
                self._spend(rank, _KINDS[type(action)], action.microbatch, _seconds(action, times))
                if action.chunk in syncing or action is closing.get(action.chunk):
                    self._extend_sync(action.chunk, start, self.clocks[rank])

    def _times_of(self, chunk: int, microbatch: int) -> ChunkTimes:
        own = self._by_slice[chunk]
        return own[microbatch % len(own)]

    def _await(self, rank: int, transfer: Send | Receive, peer: int) -> Iterator[int]:
        """A transfer starts once both its ends are posted."""
        target = transfer.target
        while target not in self._sent or target not in self._received:
            yield peer
        seconds = self._times_of(min(transfer.source.chunk, target.chunk), target.microbatch).transfer
        self.clocks[rank] = max(self.clocks[rank], max(self._sent[target], self._received[target]) + seconds)

    def _extend_sync(self, chunk: int, start: float, end: float) -> None:
        """Buckets leave during a replica's last backward, and the sum waits for the latest replica."""
        times = self.times[chunk]
        self._syncs[chunk] = max(self._syncs[chunk], start + times.sync, end + times.sync_tail)

    def _update(self, flush: bool) -> None:
        placement, last = self.placement, self.placement.chunks - 1
        for chunk, end in self._syncs.items():
            for rank in placement.ranks(chunk):
                self._spend(rank, "sync", None, max(0.0, end - self.clocks[rank]))
        if seconds := self.times[0].tied_sync:
            ends = [*placement.ranks(0), *placement.ranks(last)]
            start = max(self.clocks[rank] for rank in ends) if flush else 0.0
            for rank in ends:
                self.clocks[rank] = max(self.clocks[rank], start)
                self._spend(rank, "sync", None, seconds)
        if flush:  # the loss and the gradient's norm need every rank
            self.clocks = [max(self.clocks)] * placement.workers
        for chunk, times in enumerate(self.times):
            for rank in placement.ranks(chunk):
                self._spend(rank, "optimizer", None, times.update)

    def _spend(self, rank: int, kind: str, microbatch: int | None, seconds: float) -> None:
        self.spans.append(Span(rank, kind, microbatch, self.clocks[rank], self.clocks[rank] + seconds))
        self.clocks[rank] += seconds


def _seconds(action: Compute, times: ChunkTimes) -> float:
    if isinstance(action, Forward):
        return times.forward
    if isinstance(action, WeightBackward):
        return times.weight_backward
    return times.backward - times.weight_backward * isinstance(action, InputBackward)
