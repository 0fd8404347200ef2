"""The time and memory of one way to run a job."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from hf_flashpipe.planner.costs import CallerCost, ChunkCost, CostTable, Recomputation, Weights
from hf_flashpipe.planner.hardware import USABLE_SHARE
from hf_flashpipe.planner.job import Job, Option
from hf_flashpipe.planner.memory import RankMemory, Update
from hf_flashpipe.planner.plan import Memory
from hf_flashpipe.planner.profile import Profile, Stretch, Workload
from hf_flashpipe.planner.simulator import ChunkTimes, Size, Timeline, simulate
from hf_flashpipe.planner.slices import Chains, count_pairs
from hf_flashpipe.schedules.catalogue import Schedule
from hf_flashpipe.schedules.placement import Placement, Worker

_MOST_SIMULATED = 4096  # micro-batches times chunks, beyond which replicas are not simulated one by one
_OPTIMIZER_SHARE = 2 / 3  # of an update's time. The rest goes to the gradient, which every replica has whole
_ROUNDING_SLOWDOWN = 4  # of an update that widens its weights, works in float32 and rounds


@dataclass(frozen=True)
class Place:
    """One stage of a pipeline: its ranks, and its chunks' place in the schedule."""

    ranks: range
    worker: Worker
    versions: int
    device_bytes: int | None


@dataclass(frozen=True)
class Fit:
    """How a stage's chunks fit its devices."""

    levels: tuple[int, ...]  # of recomputation, by chunk
    keeps_casts: bool  # from a weight's first product to the end of the step
    memory: Memory
    device_bytes: int | None
    most_deferred: int | None = None
    whole_stages: bool = False  # whether only a chunk's input is kept

    @property
    def excess(self) -> float:
        """Bytes over the limit; negative if it fits."""
        return self.memory.total - USABLE_SHARE * (self.device_bytes or math.inf)


class Predictor:
    """Prices any chunk under one option. The search asks for the same ones many times, so answers are kept."""

    def __init__(self, job: Job, option: Option) -> None:
        self.job = job
        self.option = option
        self.cluster = job.cluster
        self.slices = job.typical_slices()
        self.count = option.microbatches * max(1, len(self.slices))  # of the step's micro-batches
        self._chains = job.largest_chains(option.microbatches)
        self._sizes = tuple(size for chain in self._chains for size in chain)
        self._by_profile = {profile: self._cost_table(profile) for profile in set(job.cluster.profiles)}
        self.tables = list(self._by_profile.values())
        self.caller = CallerCost.of(job.cluster.profiles[0], job.workload)
        self.table = functools.cache(self._table)
        self.place = functools.cache(self._place)
        self._cached_pace = functools.cache(self._pace)
        self._cached_fit = functools.cache(self._fit)

    def predict(self, replicas: Sequence[int], cut: Sequence[range]) -> "Prediction":
        return Prediction(self, self.option.schedule.placement(replicas, self.job.chunks), tuple(cut))

    def pace(self, span: range, ranks: range, placement: Placement | None = None) -> float:
        """The seconds of a step for which the chunk is busy, or its links are; infinite if it doesn't fit."""
        return self._cached_pace(self.table(ranks)[span], ranks, placement)

    def _pace(self, cost: ChunkCost, ranks: range, placement: Placement | None) -> float:
        place = self.place(ranks, placement)
        # With several chunks on a rank, memory depends on the others, so it is fitted afterwards.
        if place.device_bytes is None or len(place.worker.chunks) > 1:
            level, keeps_casts = cost.level_for(self.option.recompute), self.option.schedule.flushes
            whole_stages = self.option.recompute == "stage"
        else:
            fit = self.fit((cost,), place, deferring=False)
            if fit.excess > 0:
                return math.inf
            [level], keeps_casts, whole_stages = fit.levels, fit.keeps_casts, fit.whole_stages

        times = self.times(cost, level, ranks, keeps_casts=keeps_casts, whole_stages=whole_stages)
        share = -(-self.option.microbatches // len(ranks)) * max(1, len(self.slices))
        reruns = 0 if cost.is_last and not self.slices else times.rerun
        busy = share * (times.forward + times.backward + reruns) + times.exposed_sync + times.update
        for boundary, size in ((ranks.start, cost.received_bytes), (ranks.stop, cost.sent_bytes)):
            if 0 < boundary < self.cluster.workers:
                busy = max(busy, share * self.cluster.links[boundary - 1].transfer_seconds(size))
        return busy

    def fit(self, costs: tuple[ChunkCost, ...], place: Place, deferring: bool = True) -> Fit:
        """Recomputing and casting slow each micro-batch, so deferred gradients get only the memory left over."""
        return self._cached_fit(costs, place.worker, place.versions, len(place.ranks), place.device_bytes, deferring)

    def update_seconds(self, weights: Weights, ranks: range) -> float:
        update = self._update(len(ranks))
        seconds = weights.update * (_ROUNDING_SLOWDOWN if update.rounds else 1)
        if update.shards == 1:
            return seconds
        broadcast = self.cluster.link(ranks).all_reduce_seconds(weights.trainable_bytes, len(ranks)) / 2
        return seconds * (1 - _OPTIMIZER_SHARE + _OPTIMIZER_SHARE / update.shards) + broadcast

    def times(self, cost: ChunkCost, level: int, ranks: range, *, keeps_casts: bool, whole_stages: bool) -> ChunkTimes:
        """Without what depends on other chunks."""
        weights, sync, cast = cost.weights, 0.0, 0.0 if keeps_casts else cost.cast / 2  # in each pass over the layers
        recomputed = cost.levels[level].layers / cost.layers
        backward = cost.backward + cost.recompute[level] + cast * (1 + recomputed)
        if len(ranks) > 1:
            sync = self.cluster.link(ranks).all_reduce_seconds(weights.trainable_bytes - weights.tied_bytes, len(ranks))
        return ChunkTimes(
            cost.forward + cast,
            backward,
            cost.weight_backward,
            rerun=cost.rerun + cast if whole_stages else 0.0,
            sync=sync,
            sync_tail=sync / cost.layers if self.cluster.overlaps else sync,
            update=self.update_seconds(weights, ranks),
            attention=cost.attention,
            attention_backward=cost.attention_backward + recomputed * cost.attention,
        )

    @functools.cached_property
    def slice_sizes(self) -> list[Size]:
        if not (self.slices and (slicer := self.job.slicer)):
            return []
        count, bounds = len(self.slices), [0, *accumulate(self.slices)]
        done = [slicer.attention_cost(bound) for bound in bounds]
        return [
            Size(count * size / bounds[-1], count * (after - before) / (done[-1] or 1))
            for size, (before, after) in zip(self.slices, pairwise(done), strict=True)
        ]

    def _table(self, ranks: range) -> CostTable:
        """Replicas take turns, so the slowest sets the pace."""
        tables = (self._by_profile[profile] for profile in self.cluster.profiles[ranks.start : ranks.stop])
        return self.tables[0] if len(self.tables) == 1 else max(tables, key=lambda table: table.seconds)

    def _cost_table(self, profile: Profile) -> CostTable:
        if (workload := self.job.workload) is None:
            return _fixed_costs(profile, self.job.units_per_layer)
        documents = workload.documents * self.job.batches / self.option.microbatches
        largest = max(math.ceil(documents) * workload.document_length, workload.longest_document)
        size = _Microbatch(documents / max(1, len(self.slices)), workload.document_length, bool(self.slices))
        largest = max(self._sizes, default=largest)
        return _costs_at(profile, size, largest, self._chains, self.job.units_per_layer, bool(workload.reads))

    def _place(self, ranks: range, placement: Placement | None) -> Place:
        """Without a placement, only the 1F1B family is asked for, whose order depends on the workers ahead alone."""
        schedule, microbatches = self.option.schedule, self.option.microbatches
        if placement is None:
            worker = Worker(0, 1, (0,), range(0), warmup=-(-(self.cluster.workers - ranks.start) // len(ranks)) - 1)
            lag = schedule.lags(worker.warmup + 1, self.job.vertical_sync)[0]  # a guess, as the stages are still open
        else:
            worker = replace(placement, chains=tuple(map(len, self._chains))).worker(ranks.start, 0)
            lag = schedule.lags(placement.chunks, self.job.vertical_sync)[worker.chunks[0]]
        worker = replace(worker, microbatches=range(-(-microbatches * (lag + 1) // len(ranks))))
        return Place(ranks, worker, lag + 1, self.cluster.least_memory(ranks))

    def _update(self, replicas: int) -> Update:
        job, size = self.job, self.tables[0].trained_size
        workload, shards = job.workload or Workload(1, 1), replicas if job.shards_optimizer else 1
        return Update(workload.optimizer_state, size, workload.accumulates, shards, rounds=size == 2)

    def _fit(
        self,
        costs: tuple[ChunkCost, ...],
        worker: Worker,
        versions: int,
        replicas: int,
        device_bytes: int | None,
        deferring: bool,
    ) -> Fit:
        mode, schedule, limit = self.option.recompute, self.option.schedule, USABLE_SHARE * (device_bytes or math.inf)
        fewest = 0 if schedule.splits_backward else None
        memory = RankMemory(
            schedule, worker, costs, self._update(replicas), versions, replicas > 1, fewest, self.caller, self._sizes
        )
        levels, whole_stages = tuple(cost.level_for(mode) for cost in costs), mode == "stage"
        if mode == "auto" or (whole_stages and self.caller.working_bytes):
            levels = memory.least_recomputation(limit, whole_stages)
        # All of a chain is alive at once, so even the inputs of every layer can be too much.
        if self._chains and mode in ("auto", "layer") and memory.peak(levels).total > limit:
            whole_stages = True
            levels = memory.least_recomputation(limit, whole_stages) if mode == "auto" else levels
        peak, casts = memory.peak(levels, whole_stages), sum(cost.cast_bytes for cost in costs)
        # Without a flush, a step's forwards and backwards use different versions of the weights.
        if mode == "auto" and schedule.flushes and not whole_stages and peak.total <= limit < peak.total + casts:
            roomy = memory.least_recomputation(limit - casts)  # which may take less time than casting would
            added = sum(cost.recompute[b] - cost.recompute[a] for cost, a, b in zip(costs, levels, roomy, strict=True))
            if added < sum(cost.cast for cost in costs) and memory.peak(roomy).total + casts <= limit:
                levels, peak = roomy, memory.peak(roomy)
        keeps_casts = schedule.flushes and peak.total + casts <= limit
        if deferring and schedule.splits_backward:
            memory = memory.most_deferral(levels, whole_stages, limit - casts * keeps_casts)
            peak = memory.peak(levels, whole_stages)
        peak = replace(peak, casts=casts * keeps_casts)
        return Fit(levels, keeps_casts, peak, device_bytes, memory.most_deferred, whole_stages)


@dataclass(frozen=True)
class Prediction:
    predictor: Predictor
    placement: Placement
    cut: tuple[range, ...]

    @property
    def schedule(self) -> Schedule:
        return self.predictor.option.schedule

    @property
    def stretches(self) -> list[Stretch]:
        """The cut, in layers."""
        units = self.predictor.job.units_per_layer
        return [Stretch(span.start / units, span.stop / units) for span in self.cut]

    @functools.cached_property
    def costs(self) -> list[ChunkCost]:
        return [self.predictor.table(self.placement.ranks(chunk))[span] for chunk, span in enumerate(self.cut)]

    @functools.cached_property
    def fits(self) -> list[Fit]:
        """By stage."""
        places = (self.predictor.place(self.placement.ranks(n), self.placement) for n in range(self.placement.stages))
        return [self.predictor.fit(tuple(self.costs[n] for n in place.worker.chunks), place) for place in places]

    @property
    def excess(self) -> float:
        return max(fit.excess for fit in self.fits)

    @functools.cached_property
    def levels(self) -> list[int]:
        """Of recomputation, by chunk."""
        levels = [iter(fit.levels) for fit in self.fits]
        return [next(levels[stage]) for stage in self.placement.stage_of]

    @property
    def recomputed(self) -> list[Recomputation]:
        """By chunk."""
        return [cost.levels[level] for cost, level in zip(self.costs, self.levels, strict=True)]

    @functools.cached_property
    def times(self) -> list[ChunkTimes]:
        placement, cluster, times = self.placement, self.predictor.cluster, []
        for chunk, (cost, level) in enumerate(zip(self.costs, self.levels, strict=True)):
            ranks, after = placement.ranks(chunk), placement.ranks(min(chunk + 1, placement.chunks - 1))
            transfer = cluster.link(ranks, after).transfer_seconds(cost.sent_bytes) if ranks != after else 0.0
            fit = self.fits[placement.stage_of[chunk]]
            own_times = self.predictor.times(
                cost, level, ranks, keeps_casts=fit.keeps_casts, whole_stages=fit.whole_stages
            )
            times.append(replace(own_times, transfer=transfer))

        caller, everyone = self.predictor.caller, range(cluster.workers)
        if caller.working_bytes:  # the head's gradient goes to its holder, and its new values come back
            shared = (
                cluster.link(everyone).all_reduce_seconds(caller.gradient_bytes, len(everyone)) if everyone[1:] else 0
            )
            for stage in range(placement.stages):
                times[stage] = replace(times[stage], update=times[stage].update + caller.seconds + shared)

        first, last = placement.ranks(0), placement.ranks(placement.chunks - 1)
        if first == last:  # one copy of a tied weight
            own = tuple(self.costs[chunk] for chunk in placement.chunks_of(0))
            apart = sum(self.predictor.update_seconds(cost.weights, first) for cost in own)
            twice = apart - self.predictor.update_seconds(Weights.of(own), first)
            times[0] = replace(times[0], update=times[0].update - twice)
        elif (size := self.costs[0].weights.tied_bytes) and self.predictor.job.syncs_tied_rows_sparsely:
            if len(last) > 1:
                times[0] = replace(times[0], tied_sync=cluster.link(last).all_reduce_seconds(size, len(last)))
        elif size:
            # Between two ranks, the head's gradient crosses once, and only a few rows go the other way.
            link, ends = cluster.link(first, last), len(first) + len(last)
            seconds = link.transfer_seconds(size) if ends == 2 else link.all_reduce_seconds(size, ends)
            times[0] = replace(times[0], tied_sync=seconds)
        return times

    @functools.cached_property
    def timeline(self) -> Timeline:
        placement, microbatches, times = self.placement, self.predictor.option.microbatches, self.times
        slices = self.predictor.slice_sizes
        each = placement.chunks * max(1, len(slices))
        if microbatches * each > _MOST_SIMULATED:  # copies of a pipeline run alike, so one stands for all
            copies = math.gcd(*placement.replicas)
            placement = replace(placement, replicas=tuple(count // copies for count in placement.replicas))
            microbatches = -(-microbatches // copies)
        if microbatches * each > _MOST_SIMULATED and (most := max(placement.replicas)) > 1:
            # Approximate: a chunk with fewer replicas than the most is taken as a slower one with as many.
            times = [own.slowed(most / len(placement.ranks(chunk))) for chunk, own in enumerate(times)]
            placement, microbatches = replace(placement, replicas=(1,) * placement.stages), -(-microbatches // most)
        deferrals = tuple(fit.most_deferred for fit in self.fits)
        return simulate(
            self.schedule, placement, microbatches, times, self.predictor.job.vertical_sync, deferrals, slices
        )

    @property
    def step_seconds(self) -> float:
        return self.timeline.step_seconds

    @property
    def least_seconds(self) -> float:
        """A lower bound that needs no simulation: each stage must be reached, do its work, and be left."""
        schedule, reach, leave, least = self.schedule, 0.0, 0.0, 0.0
        for own, replicas in zip(self.times_by_stage, self.placement.replicas, strict=True):
            work = self.predictor.count // replicas * sum(times.forward + times.backward for times in own)
            if not schedule.flushes:
                least = max(least, work)
                continue
            least = max(least, reach + work + max(leave, min(times.exposed_sync for times in own)))
            ends = own[0].for_slice(self.predictor.slice_sizes[0]) if self.predictor.slices else own[0]
            reach += ends.forward + ends.transfer
            leave += 0.0 if schedule.splits_backward else ends.backward
        return least + schedule.flushes * self.update_seconds

    @property
    def times_by_stage(self) -> list[list[ChunkTimes]]:
        stages: list[list[ChunkTimes]] = [[] for _ in self.placement.replicas]
        for stage, times in zip(self.placement.stage_of, self.times, strict=True):
            stages[stage].append(times)
        return stages

    @property
    def update_seconds(self) -> float:
        return max(sum(times.update for times in own) for own in self.times_by_stage)


class _Microbatch(NamedTuple):
    """The mean one."""

    documents: float  # less than 1 in a slice
    document_length: int
    is_slice: bool


@functools.lru_cache(maxsize=64)
def _fixed_costs(profile: Profile, units_per_layer: int) -> CostTable:
    return CostTable(profile, profile, units_per_layer)


@functools.lru_cache(maxsize=64)
def _costs_at(
    profile: Profile, mean: _Microbatch, most_tokens: int, chains: Chains, units_per_layer: int, has_idle_head: bool
) -> CostTable:
    typical, largest = profile.at(mean.documents * mean.document_length), profile.at(most_tokens)
    typical = typical.attending(lambda window: mean.documents * count_pairs(mean.document_length, window))
    if has_idle_head:
        typical, largest = typical.with_idle_head(), largest.with_idle_head()
    return CostTable(typical.with_late_loss() if mean.is_slice else typical, largest, units_per_layer, chains)
