"""The time and memory of one way to run a job."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hf_flashpipe.planner.costs import CostTable, Recomputation, StageCost, Weights
from hf_flashpipe.planner.hardware import USABLE_SHARE
from hf_flashpipe.planner.job import Job, Option
from hf_flashpipe.planner.memory import RankMemory
from hf_flashpipe.planner.plan import Memory
from hf_flashpipe.planner.profile import Profile, Workload
from hf_flashpipe.planner.simulator import StageTimes, Timeline, simulate
from hf_flashpipe.schedules.catalogue import Schedule
from hf_flashpipe.schedules.layout import Layout, Worker

_MOST_SIMULATED = 4096  # micro-batches times stages, beyond which replicas are not simulated one by one


@dataclass(frozen=True)
class Place:
    """One position of a pipeline: its ranks, and its stages' place in the schedule."""

    ranks: range
    worker: Worker
    versions: int
    device_bytes: int | None


@dataclass(frozen=True)
class Fit:
    """How a position's stages fit its devices."""

    levels: tuple[int, ...]  # of recomputation, by chunk
    keeps_casts: bool  # from a weight's first product to the end of the step
    memory: Memory
    device_bytes: int | None

    @property
    def excess(self) -> float:
        """Bytes over the limit; negative if it fits."""
        return self.memory.total - USABLE_SHARE * (self.device_bytes or math.inf)


class Predictor:
    """Prices any stage under one option. The search asks for the same ones many times, so answers are kept."""

    def __init__(self, job: Job, option: Option) -> None:
        self.job, self.option, self.cluster = job, option, job.cluster
        self._by_profile = {profile: self._cost_table(profile) for profile in set(job.cluster.profiles)}
        self.tables = list(self._by_profile.values())
        self.table, self.place = functools.cache(self._table), functools.cache(self._place)
        self._cached_pace, self._cached_fit = functools.cache(self._pace), functools.cache(self._fit)

    def predict(self, replicas: Sequence[int], cut: Sequence[range]) -> "Prediction":
        return Prediction(self, self.option.schedule.layout(replicas, self.job.chunks), tuple(cut))

    def pace(self, span: range, ranks: range, layout: Layout | None = None) -> float:
        """The seconds of a step for which the stage is busy, or its links are; infinite if it doesn't fit."""
        return self._cached_pace(self.table(ranks)[span], ranks, layout)

    def _pace(self, cost: StageCost, ranks: range, layout: Layout | None) -> float:
        place = self.place(ranks, layout)
        # With several chunks on a rank, memory depends on the others, so it is settled afterwards.
        if place.device_bytes is None or len(place.worker.stages) > 1:
            level, keeps_casts = cost.level_for(self.option.recompute), self.option.schedule.flushes
        else:
            fit = self.fit((cost,), place)
            if fit.excess > 0:
                return math.inf
            [level], keeps_casts = fit.levels, fit.keeps_casts

        times, share = self.times(cost, level, keeps_casts, ranks), -(-self.option.microbatches // len(ranks))
        reruns = 0 if cost.is_last else times.rerun
        busy = share * (times.forward + times.backward + reruns) + times.update
        busy += max(times.sync - times.backward, times.sync_tail)
        for boundary, size in ((ranks.start, cost.received_bytes), (ranks.stop, cost.sent_bytes)):
            if 0 < boundary < self.cluster.workers:
                busy = max(busy, share * self.cluster.links[boundary - 1].transfer_seconds(size))
        return busy

    def fit(self, costs: tuple[StageCost, ...], place: Place) -> Fit:
        return self._cached_fit(costs, place.worker, place.versions, len(place.ranks) > 1, place.device_bytes)

    def times(self, cost: StageCost, level: int, keeps_casts: bool, ranks: range) -> StageTimes:
        """Without what depends on other stages."""
        weights, sync, cast = cost.weights, 0.0, 0.0 if keeps_casts else cost.cast / 2  # in each pass over the layers
        backward = cost.backward + cost.recompute[level] + cast * (1 + cost.levels[level].layers / cost.layers)
        if len(ranks) > 1:
            sync = self.cluster.link(ranks).all_reduce_seconds(weights.trainable_bytes - weights.tied_bytes, len(ranks))
        return StageTimes(
            cost.forward + cast,
            backward,
            cost.weight_backward,
            rerun=cost.rerun + cast if self.option.recompute == "stage" else 0.0,
            sync=sync,
            sync_tail=sync / cost.layers if self.cluster.overlaps else sync,
            update=weights.update,
        )

    def _table(self, ranks: range) -> CostTable:
        """Replicas take turns, so the slowest sets the pace."""
        tables = (self._by_profile[profile] for profile in self.cluster.profiles[ranks.start : ranks.stop])
        return self.tables[0] if len(self.tables) == 1 else max(tables, key=lambda table: table.seconds)

    def _cost_table(self, profile: Profile) -> CostTable:
        if (workload := self.job.workload) is None:
            return _costs_at(profile, None, None)
        documents = workload.documents * self.job.batches / self.option.microbatches
        largest = max(math.ceil(documents) * workload.document_length, workload.longest_document)
        return _costs_at(profile, documents * workload.document_length, largest)

    def _place(self, ranks: range, layout: Layout | None) -> Place:
        """Without a layout, only the 1F1B family is asked for, whose order depends on the workers ahead alone."""
        schedule, microbatches = self.option.schedule, self.option.microbatches
        if layout is None:
            worker = Worker(0, 1, (0,), range(0), ahead=-(-(self.cluster.workers - ranks.start) // len(ranks)) - 1)
            lag = schedule.lags(worker.ahead + 1, self.job.vertical_sync)[0]  # a guess, as the depth is still open
        else:
            worker = layout.worker(ranks.start, 0)
            lag = schedule.lags(layout.stages, self.job.vertical_sync)[worker.stages[0]]
        worker = replace(worker, microbatches=range(-(-microbatches * (lag + 1) // len(ranks))))
        return Place(ranks, worker, lag + 1, self.cluster.least_memory(ranks))

    def _fit(
        self, costs: tuple[StageCost, ...], worker: Worker, versions: int, replicated: bool, device_bytes: int | None
    ) -> Fit:
        mode, workload = self.option.recompute, self.job.workload or Workload(1, 1)
        memory = RankMemory(self.option.schedule, worker, costs, workload.optimizer_states, versions, replicated)
        limit = USABLE_SHARE * (device_bytes or math.inf)
        levels = memory.least_recomputation(limit) if mode == "auto" else tuple(cost.level_for(mode) for cost in costs)
        peak, casts = memory.peak(levels, whole_stages=mode == "stage"), sum(cost.cast_bytes for cost in costs)
        # Without a flush, a step's forwards and backwards use different versions of the weights.
        keeps_casts = self.option.schedule.flushes and peak.total + casts <= limit
        return Fit(levels, keeps_casts, replace(peak, casts=casts) if keeps_casts and casts else peak, device_bytes)


@dataclass(frozen=True)
class Prediction:
    predictor: Predictor
    layout: Layout
    cut: tuple[range, ...]

    @property
    def schedule(self) -> Schedule:
        return self.predictor.option.schedule

    @functools.cached_property
    def costs(self) -> list[StageCost]:
        return [self.predictor.table(self.layout.ranks(stage))[span] for stage, span in enumerate(self.cut)]

    @functools.cached_property
    def fits(self) -> list[Fit]:
        """By position."""
        positions = range(len(self.layout.replicas))
        places = [self.predictor.place(self.layout.ranks(position), self.layout) for position in positions]
        return [
            self.predictor.fit(tuple(self.costs[stage] for stage in place.worker.stages), place) for place in places
        ]

    @property
    def excess(self) -> float:
        return max(fit.excess for fit in self.fits)

    @functools.cached_property
    def levels(self) -> list[int]:
        """Of recomputation, by stage."""
        levels = [iter(fit.levels) for fit in self.fits]
        return [next(levels[position]) for position in self.layout.positions]

    @property
    def recomputed(self) -> list[Recomputation]:
        """By stage."""
        return [cost.levels[level] for cost, level in zip(self.costs, self.levels, strict=True)]

    @functools.cached_property
    def times(self) -> list[StageTimes]:
        layout, cluster, times = self.layout, self.predictor.cluster, []
        for stage, (cost, level) in enumerate(zip(self.costs, self.levels, strict=True)):
            ranks, after = layout.ranks(stage), layout.ranks(min(stage + 1, layout.stages - 1))
            transfer = cluster.link(ranks, after).transfer_seconds(cost.sent_bytes) if ranks != after else 0.0
            keeps_casts = self.fits[layout.positions[stage]].keeps_casts
            times.append(replace(self.predictor.times(cost, level, keeps_casts, ranks), transfer=transfer))

        first, last = layout.ranks(0), layout.ranks(layout.stages - 1)
        if first == last:  # one copy of a tied weight
            own = tuple(self.costs[stage] for stage in layout.stages_of(0))
            twice = sum(cost.weights.update for cost in own) - Weights.of(own).update
            times[0] = replace(times[0], update=times[0].update - twice)
        elif size := self.costs[0].weights.tied_bytes:
            # Between two ranks, the head's gradient crosses once, and only a few rows go the other way.
            link, ends = cluster.link(first, last), len(first) + len(last)
            seconds = link.transfer_seconds(size) if ends == 2 else link.all_reduce_seconds(size, ends)
            times[0] = replace(times[0], tied_sync=seconds)
        return times

    @functools.cached_property
    def timeline(self) -> Timeline:
        layout, microbatches, times = self.layout, self.predictor.option.microbatches, self.times
        if microbatches * layout.stages > _MOST_SIMULATED:  # copies of a pipeline run alike, so one stands for all
            copies = math.gcd(*layout.replicas)
            layout = replace(layout, replicas=tuple(count // copies for count in layout.replicas))
            microbatches = -(-microbatches // copies)
        if microbatches * layout.stages > _MOST_SIMULATED and (most := max(layout.replicas)) > 1:
            # Approximate: a stage with fewer replicas than the most is taken as a slower one with as many.
            times = [own.slowed(most / len(layout.ranks(stage))) for stage, own in enumerate(times)]
            layout, microbatches = replace(layout, replicas=(1,) * len(layout.replicas)), -(-microbatches // most)
        return simulate(self.schedule, layout, microbatches, times, self.predictor.job.vertical_sync)

    @property
    def step_seconds(self) -> float:
        return self.timeline.step_seconds

    @property
    def least_seconds(self) -> float:
        """A lower bound that needs no simulation: each position must be reached, do its work, and be left."""
        layout, schedule, reach, least = self.layout, self.schedule, 0.0, 0.0
        for position, replicas in enumerate(layout.replicas):
            own = [times for stage, times in enumerate(self.times) if layout.positions[stage] == position]
            share = self.predictor.option.microbatches // replicas
            least = max(least, reach + share * sum(times.forward + times.backward for times in own))
            if schedule.flushes:
                reach += own[0].forward + own[0].transfer + (0.0 if schedule.splits_backward else own[0].backward)
        return least


@functools.lru_cache(maxsize=64)
def _costs_at(profile: Profile, tokens: float | None, most_tokens: int | None) -> CostTable:
    if tokens is None or most_tokens is None:
        return CostTable(profile, profile)
    return CostTable(profile.at(tokens), profile.at(most_tokens))
