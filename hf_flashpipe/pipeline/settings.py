"""From the plugin and the number of processes to who runs what. None of this needs the model."""

import math
import os
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Literal, Self

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.paths import with_home
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.planner.hardware import Cluster
from hf_flashpipe.planner.job import Job
from hf_flashpipe.planner.microbatches import fastest_microbatches
from hf_flashpipe.planner.plan import Plan
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.planner.slices import LEAST_SLICE_TOKENS, SHORT_DOCUMENT
from hf_flashpipe.schedules.catalogue import DEFAULT_CHUNKS, DEFAULT_SCHEDULE, SCHEDULES, Schedule
from hf_flashpipe.schedules.placement import Placement

_ROWS_MICROBATCHES_PER_STAGE = 4  # GPipe's rule of thumb for a small bubble


@dataclass(frozen=True)
class Settings:
    """What a plugin means for one launch. What it leaves to the planner has a first value until the search."""

    plugin: FlashPipePlugin  # as it was given, for its user alone to read
    schedule: Schedule
    placement: Placement
    pipelines: int  # equal replicas each take a batch of their own; all others share one
    microbatches: int | None  # per pipeline; None follows each batch
    partition: tuple[float, ...] | str  # as the plugin's
    plan_file: Plan | None
    recompute: str
    vertical_sync: bool
    timeout_seconds: float
    device_memory: float | None
    max_skipped_updates: int
    resume_despite: tuple[str, ...]
    open_schedule: bool
    open_stages: bool
    open_replicas: Literal["equal", "auto"] | None
    dtype: str | None  # None: as the model is loaded
    shards_optimizer: bool
    syncs_tied_rows_sparsely: bool
    fp8: bool | Literal["emulate"]
    slice_tokens: int | None
    open_slices: bool

    @classmethod
    def resolve(cls, plugin: FlashPipePlugin, processes: int) -> Self:
        """Refuses a number of processes that the stages and replicas don't fit."""
        given = plugin.partition
        partition = with_home(given) if isinstance(given, str | os.PathLike) else tuple(given)
        stored = None if isinstance(partition, tuple) or given in ("profile", "even") else _read_plan(partition)
        if stored and plugin.num_microbatches != "auto":
            stored = replace(stored, other_batches=())
        is_open = plugin.replicas == "auto" or (plugin.replicas is None and plugin.num_stages == "auto")
        stages = plugin.num_stages if isinstance(plugin.num_stages, int) else processes
        if is_open and not isinstance(plugin.num_stages, int) and not stored:
            stages = min(len(partition), processes) if isinstance(partition, tuple) else 1
        replicas = _replicas(plugin, stages, processes, stored)

        schedule, chunks = SCHEDULES.get(plugin.schedule, DEFAULT_SCHEDULE), plugin.num_chunks or DEFAULT_CHUNKS
        microbatches = None if plugin.num_microbatches == "auto" else plugin.num_microbatches
        pipelines = replicas[0] if len(set(replicas)) == 1 and not is_open else 1
        if stored and replicas == [stage.replicas for stage in stored.stages[: len(replicas)]]:
            # A schedule without a flush changes the mathematics, so the plugin itself must name it.
            if stored.schedule and plugin.takes_any_schedule and SCHEDULES[stored.schedule].flushes:
                schedule = SCHEDULES[stored.schedule]
            if stored.schedule == schedule.name:
                chunks = plugin.num_chunks or len(stored.stages) // len(replicas)
                microbatches = microbatches or stored.num_microbatches
            pipelines = stored.batches
        if microbatches and microbatches < schedule.least_microbatches(len(replicas)):
            raise FlashPipeError(
                f"The {schedule.name} schedule needs as many micro-batches as stages, but flashpipe.num_microbatches "
                f"is {microbatches}. Set it to {len(replicas)} or more, or use the pipedream schedule."
            )
        return cls(
            *(plugin, schedule, schedule.placement(replicas, chunks), pipelines, microbatches, partition, stored),
            *(plugin.recompute, plugin.vertical_sync, plugin.timeout_seconds, plugin.device_memory),
            max_skipped_updates=plugin.max_skipped_updates,
            resume_despite=tuple(plugin.resume_despite or ()),
            open_schedule=plugin.schedule == "auto",
            open_stages=is_open and not isinstance(plugin.num_stages, int) and not isinstance(partition, tuple),
            open_replicas=None if not is_open else "auto" if plugin.replicas == "auto" else "equal",
            dtype=plugin.dtype,
            shards_optimizer=plugin.shard_optimizer,
            syncs_tied_rows_sparsely=plugin.tied_weight == "last",
            fp8=plugin.fp8,
            slice_tokens=plugin.slice_tokens if isinstance(plugin.slice_tokens, int) else None,
            open_slices=plugin.slice_tokens == "auto",
        )

    @property
    def may_split_backward(self) -> bool:
        return self.open_schedule or self.schedule.splits_backward

    @property
    def needs_a_profile(self) -> bool:
        return not self.plan_file and bool(self.partition == "profile" or self.open_schedule or self.open_replicas)

    def job(self, cluster: Cluster, workload: Workload | None) -> Job:
        """The planner's form of settings that have no plan file."""
        placement, partition = self.placement, self.partition
        return Job(
            cluster,
            workload,
            num_stages=placement.stages if self.open_replicas and not self.open_stages else None,
            replicas=self.open_replicas or placement.replicas,
            batches=self.pipelines,
            num_microbatches=self.microbatches,
            schedule="auto" if self.open_schedule else self.schedule.name,
            partition=partition if isinstance(partition, tuple) else "even" if partition == "even" else None,
            recompute=self.recompute,
            chunks=placement.chunks // placement.stages if self.schedule.takes_chunks else DEFAULT_CHUNKS,
            vertical_sync=self.vertical_sync,
            shards_optimizer=self.shards_optimizer,
            syncs_tied_rows_sparsely=self.syncs_tied_rows_sparsely,
            slice_tokens=self.slice_tokens,
            chooses_slices=self.open_slices,
        )

    def count_microbatches(self, documents: int, tokens: int | None, *, on_cpu: bool) -> int:
        """For the batches of all pipelines together. Rows that are not text come with no count of tokens.

        Where none is set it is a rule of thumb, for a model that was not timed.
        """
        if self.microbatches:
            return min(self.microbatches * self.pipelines, documents)
        schedule, placement, turns = self.schedule, self.placement, max(self.placement.replicas)
        stages = placement.stages if schedule.overlaps and schedule.flushes else 1  # else more would save no time
        if tokens is None:
            each = 1 if stages == 1 else _ROWS_MICROBATCHES_PER_STAGE * stages
        else:
            each = fastest_microbatches(math.ceil(tokens / turns), stages, on_cpu=on_cpu)
        if schedule.double_buffered or schedule.shape != "straight":
            each = max(each, placement.chunks)
        return min(each * turns, documents)

    def guess_slice_tokens(self, tokens: int, longest: int, *, on_cpu: bool) -> int | None:
        """For a model that was not timed: a document is cut if it is far longer than a micro-batch should be."""
        turns = max(self.placement.replicas)
        tokens = max(tokens, longest * turns)
        count = self.count_microbatches(tokens, tokens, on_cpu=on_cpu)
        size = max(LEAST_SLICE_TOKENS[on_cpu], 2 ** math.ceil(math.log2(tokens / count)))
        return size if longest >= max(2 * size, SHORT_DOCUMENT * LEAST_SLICE_TOKENS[on_cpu]) else None


def _read_plan(path: str) -> Plan:
    if not Path(path).is_file():
        raise FlashPipeError(
            f'flashpipe.partition is "{path}", but there is no such plan file. Correct the path, or use "profile", '
            '"even" or a list of layers per stage.'
        )
    return Plan.load(Path(path))


def _replicas(plugin: FlashPipePlugin, stages: int, processes: int, plan: Plan | None) -> list[int]:
    started = "1 process was" if processes == 1 else f"{processes} processes were"
    if not isinstance(plugin.replicas, str | None):
        if sum(plugin.replicas) != processes:
            raise FlashPipeError(
                f"flashpipe.replicas is {plugin.replicas}, but {started} started. "
                f"Launch with --num_processes {sum(plugin.replicas)}, or give numbers that add up to {processes}."
            )
        return list(plugin.replicas)
    if stages > processes:
        raise FlashPipeError(
            f"flashpipe.num_stages is {stages}, but {started} started. "
            f"Launch with --num_processes {stages}, or set num_stages to {processes}."
        )
    if plan:
        stored = [stage.replicas for stage in plan.stages]
        workers = list(accumulate(stored))  # a rank's later chunks repeat its replicas
        if processes in workers and (not isinstance(plugin.num_stages, int) or workers.index(processes) + 1 == stages):
            return stored[: workers.index(processes) + 1]

    spread = [processes // stages + (stage < processes % stages) for stage in range(stages)]
    if processes % stages and plugin.replicas != "auto":
        raise FlashPipeError(
            f"flashpipe.num_stages is {stages}, but {started} started, which can't be shared out equally. "
            f"Launch with --num_processes {processes - processes % stages}, or set flashpipe.replicas to {spread}."
        )
    return spread
