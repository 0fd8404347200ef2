"""A rank's peak memory, from the order in which its schedule runs and frees micro-batches."""

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from hf_flashpipe.planner.costs import CallerCost, ChunkCost, Weights
from hf_flashpipe.planner.optimizers import WIDENED_WEIGHTS, OptimizerState
from hf_flashpipe.planner.plan import Memory
from hf_flashpipe.schedules.actions import Backward, Forward, InputBackward
from hf_flashpipe.schedules.catalogue import Schedule
from hf_flashpipe.schedules.orders import deferring_at_most
from hf_flashpipe.schedules.placement import Worker

BUCKET_BYTES = 25 * 2**20  # replicas copy one bucket of gradients at a time
_FLOAT32 = 4
_ROUNDING = 1e-9
_SHARE_STEPS = 4  # to which the size of a running slice is rounded up, so that few moments need comparing


class _Moment(NamedTuple):
    """A point at which memory may peak. Tuples are by chunk, and count in the largest micro-batch or chain."""

    chunk: int
    phase: Literal["loss", "backward_start", "backward_end"]
    waiting: tuple[float, ...]  # the other micro-batches that are between their forward and their backward
    deferred: tuple[float, ...]  # those that are between the two halves of their backward
    has_gradients: tuple[bool, ...]
    running: float
    keys: tuple[float, ...]  # the chains that are between their first forward and their last backward
    key_gradients: tuple[float, ...]  # those of them whose backwards have begun


@dataclass(frozen=True)
class Update:
    """How a rank's weights are updated."""

    state: OptimizerState
    trained_size: int = _FLOAT32
    accumulates: bool = False
    shards: int = 1  # the replicas that share out the state
    rounds: bool = False  # whether weights are widened to float32 for it, a few at a time

    def state_bytes(self, weights: Weights) -> int:
        """A tensor is never shared out, so a replica's part is at least the embedding."""
        total, table = weights.trainable_bytes / self.trained_size, weights.embedding_bytes / self.trained_size
        own = self.state.bytes_for(
            max(total / self.shards, table), table, _FLOAT32 if self.rounds else self.trained_size
        )
        return round(own) + weights.trainable_bytes * self.accumulates

    def widened_bytes(self, costs: Sequence[ChunkCost]) -> int:
        """Of weights and gradients."""
        total, largest = sum(cost.trainable_bytes for cost in costs), max(cost.largest_bytes for cost in costs)
        at_once = max(largest // self.trained_size, min(total // self.trained_size, WIDENED_WEIGHTS))
        return 2 * _FLOAT32 * at_once * self.rounds


@dataclass(frozen=True)
class RankMemory:
    schedule: Schedule
    worker: Worker
    costs: tuple[ChunkCost, ...]
    update: Update
    versions: int = 1
    replicated: bool = False
    most_deferred: int | None = None
    caller: CallerCost = field(default_factory=CallerCost)
    sizes: tuple[int, ...] = ()  # in a step with slices, the tokens of each micro-batch

    def peak(self, levels: Sequence[int], whole_stages: bool = False) -> Memory:
        """`levels` of recomputation are by chunk. With `whole_stages`, only a chunk's input is kept."""
        costs, weights = self.costs, Weights.of(self.costs)
        kept = [cost.input_bytes if whole_stages else cost.kept[n] for cost, n in zip(costs, levels, strict=True)]
        fixed = sum(cost.buffer_bytes for cost in costs)
        bucket = min(BUCKET_BYTES, weights.trainable_bytes) * self.replicated
        # A lone backward's gradient simply becomes the embedding's, unless the head has put a tied one there.
        adds_to_earlier = len(self.sizes or self.worker.microbatches) > 1 or any(
            cost.is_last and cost.tied for cost in costs
        )

        def held(moment: _Moment) -> tuple[int, int, int]:
            gradients, activations = 0, 0.0
            for chunk, cost in enumerate(costs):
                gradients += cost.trainable_bytes if moment.has_gradients[chunk] else cost.head_gradient_bytes
                activations += moment.waiting[chunk] * kept[chunk] + moment.deferred[chunk] * cost.deferred_bytes
                activations += (
                    moment.keys[chunk] * cost.key_bytes + moment.key_gradients[chunk] * cost.key_gradient_bytes
                )
            cost, level = costs[moment.chunk], levels[moment.chunk]
            if moment.phase == "backward_end":
                own, working = 0, bucket + max(cost.backward_end, cost.embedding_gradient_bytes * adds_to_earlier)
            else:
                own = cost.kept[level]
                working = cost.loss_bytes if moment.phase == "loss" else cost.backward_start[level] - own
            return min(gradients, weights.trainable_bytes), round(activations + moment.running * own), working + fixed

        moments = list(map(held, _moments(self.schedule, self.worker, self.most_deferred, self.sizes)))
        if widened := self.update.widened_bytes(costs):
            moments.append((weights.trainable_bytes, 0, widened))
        holds_head = any(cost.is_last or (cost.is_first and cost.tied) for cost in costs)
        if self.caller.working_bytes:
            shares = _Shares.of(self.worker, self.sizes)
            waiting = sum(shares.microbatches.values()) * sum(kept)
            waiting += sum(shares.opening.values()) * sum(cost.key_bytes for cost in costs)
            moments.append((self.caller.gradient_bytes, round(waiting), self.caller.working_bytes + fixed))
        gradients, activations, working = max(moments, key=sum)
        states, stashed = self.update.state_bytes(weights), (self.versions - 1) * weights.trainable_bytes
        copied = 0 if holds_head else self.caller.head_bytes
        return Memory(weights.parameter_bytes + copied, gradients, states, stashed, activations, working)

    def least_recomputation(self, limit: float, whole_stages: bool = False) -> tuple[int, ...]:
        """By chunk, the lowest levels that bring the peak within `limit`; the highest if nothing does."""

        def fits(steps: int) -> bool:
            return self.peak(self._spread(steps), whole_stages).total <= limit

        most = sum(len(cost.levels) - 1 for cost in self.costs)
        if fits(0):
            return self._spread(0)
        return self._spread(bisect.bisect_left(range(most), True, key=fits) if fits(most) else most)

    def most_deferral(self, levels: Sequence[int], whole_stages: bool, limit: float) -> "RankMemory":
        """With as many weight gradients waiting as `limit` allows, which may be all that the schedule asks for."""

        def is_too_much(most: int | None) -> bool:
            return replace(self, most_deferred=most).peak(levels, whole_stages).total > limit

        if not is_too_much(None):
            return replace(self, most_deferred=None)
        alike = (1,) * len(self.sizes)
        asked = round(max(sum(moment.deferred) for moment in _moments(self.schedule, self.worker, None, alike)))
        return replace(self, most_deferred=bisect.bisect_left(range(1, asked), True, key=is_too_much))

    def _spread(self, steps: int) -> tuple[int, ...]:
        """Selective in all chunks before whole layers in any. Earlier chunks first: their activations live longest."""
        levels = [0] * len(self.costs)
        for mode in ("selective", "layer"):
            for chunk, cost in enumerate(self.costs):
                levels[chunk] = min(cost.level_for(mode), levels[chunk] + steps - sum(levels))
        return tuple(levels)


class _Shares(NamedTuple):
    """Of the largest of their kind. All go by micro-batch."""

    microbatches: dict[int, float]
    opening: dict[int, float]  # the chain of slices that it is the first of
    closing: dict[int, float]  # or the last

    @classmethod
    def of(cls, worker: Worker, sizes: tuple[int, ...]) -> "_Shares":
        if not sizes:
            return cls(dict.fromkeys(worker.microbatches, 1), {}, {})
        tokens = {chain: sum(sizes[chain.start : chain.stop]) for chain in worker.chains if len(chain) > 1}
        largest, longest = max(sizes), max(tokens.values(), default=1)
        return cls(
            {index: sizes[index] / largest for chain in worker.chains for index in chain},
            {chain[0]: size / longest for chain, size in tokens.items()},
            {chain[-1]: size / longest for chain, size in tokens.items()},
        )


@functools.lru_cache(maxsize=4096)
def _moments(schedule: Schedule, worker: Worker, most_deferred: int | None, sizes: tuple[int, ...]) -> list[_Moment]:
    """Without those at which some other moment of the same kind holds at least as much of everything."""
    chunks, shares = len(worker.chunks), _Shares.of(worker, sizes)
    waiting, deferred, keys, key_gradients = ([0.0] * chunks for _ in range(4))
    has_gradients = [not schedule.flushes] * chunks
    seen: set[_Moment] = set()

    def note(chunk: int, phase: Literal["loss", "backward_start", "backward_end"], share: float) -> None:
        running = math.ceil(share * _SHARE_STEPS) / _SHARE_STEPS
        held = tuple(waiting), tuple(deferred), tuple(has_gradients), running, tuple(keys), tuple(key_gradients)
        seen.add(_Moment(chunk, phase, *held))

    for action in deferring_at_most(schedule.actions(worker), most_deferred):
        chunk, index = worker.chunks.index(action.chunk), action.microbatch
        share = shares.microbatches[index]
        if isinstance(action, Forward):
            keys[chunk] += shares.opening.get(index, 0)
            note(chunk, "loss", share)
            waiting[chunk] += share
        elif isinstance(action, Backward | InputBackward):
            waiting[chunk] -= share
            key_gradients[chunk] += shares.closing.get(index, 0)
            if sizes:  # a slice's loss comes here
                note(chunk, "loss", share)
            note(chunk, "backward_start", share)
            deferred[chunk] += share * isinstance(action, InputBackward)
            has_gradients[chunk] |= isinstance(action, Backward)
            note(chunk, "backward_end", share)
            keys[chunk] -= shares.opening.get(index, 0)
            key_gradients[chunk] -= shares.opening.get(index, 0)
        else:
            deferred[chunk] -= share
            has_gradients[chunk] = True
            note(chunk, "backward_end", share)

    frontier: list[_Moment] = []
    for moment in sorted(seen, reverse=True):
        if not any(other[:2] == moment[:2] and _covers(other, moment) for other in frontier):
            frontier.append(moment)
    return frontier


def _covers(one: _Moment, other: _Moment) -> bool:
    ours, theirs = (
        (*moment.waiting, *moment.deferred, *moment.has_gradients, moment.running, *moment.keys, *moment.key_gradients)
        for moment in (one, other)
    )
    return all(more >= less - _ROUNDING for more, less in zip(ours, theirs, strict=True))
