"""From the plugin and the number of processes to who runs what. None of this needs the model."""

import math
import os
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.planner.hardware import Cluster
from hf_flashpipe.planner.job import Job
from hf_flashpipe.planner.microbatches import count_microbatches
from hf_flashpipe.planner.plan import Plan
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.schedules.catalogue import DEFAULT_CHUNKS, SCHEDULES, Schedule
from hf_flashpipe.schedules.layout import Layout
from hf_flashpipe.training.plugin import FlashPipePlugin

_ROWS_MICROBATCHES_PER_STAGE = 4  # GPipe's rule of thumb for a small bubble


@dataclass(frozen=True)
class Arrangement:
    schedule: Schedule
    layout: Layout
    pipelines: int  # equal replicas each take a batch of their own; all others share one
    microbatches: int | str  # per pipeline

    def count_microbatches(self, documents: int, tokens: int | None, *, on_cpu: bool) -> int:
        """For the batches of all pipelines together. Rows that are not text come with no count of tokens.

        "auto" is a rule of thumb here, for a model that was not timed.
        """
        if isinstance(self.microbatches, int):
            return min(self.microbatches * self.pipelines, documents)
        depth, turns, name = len(self.layout.replicas), max(self.layout.replicas), self.schedule.name
        if name == "naive" or not self.schedule.flushes:
            depth = 1  # more micro-batches would save no time
        if tokens is None:
            each = 1 if depth == 1 else _ROWS_MICROBATCHES_PER_STAGE * depth
        else:
            share = math.ceil(tokens / turns)
            each = count_microbatches("auto", documents=documents, tokens=share, stages=depth, on_cpu=on_cpu)
        if name == "pipedream_2bw" or self.schedule.shape != "straight":
            each = max(each, self.layout.stages)
        return min(each * turns, documents)


def arrange(plugin: FlashPipePlugin, processes: int) -> Arrangement:
    """Where the plugin leaves the layout to the planner, this is a first one, with the right `pipelines`."""
    replicas, stored = _replicas(plugin, processes), stored_plan(plugin)
    schedule = SCHEDULES["1f1b" if plugin.schedule == "auto" else plugin.schedule]
    chunks, microbatches = plugin.num_chunks or DEFAULT_CHUNKS, plugin.num_microbatches
    is_fixed = isinstance(plugin.replicas, list | tuple) or not _leaves_layout_open(plugin)
    pipelines = replicas[0] if len(set(replicas)) == 1 and is_fixed else 1
    if stored and replicas == [stage.replicas for stage in stored.stages[: len(replicas)]]:
        # A schedule without a flush changes the mathematics, so the plugin itself must name it.
        if stored.schedule and plugin.takes_any_schedule and SCHEDULES[stored.schedule].flushes:
            schedule = SCHEDULES[stored.schedule]
        if stored.schedule == schedule.name:
            chunks = plugin.num_chunks or len(stored.stages) // len(replicas)
            microbatches = stored.num_microbatches or "auto" if microbatches == "auto" else microbatches
        pipelines = stored.batches

    if schedule.name == "pipedream_2bw" and microbatches in range(len(replicas)):
        raise FlashPipeError(
            "The pipedream_2bw schedule needs as many micro-batches as stages, but flashpipe.num_microbatches is "
            f"{microbatches}. Set it to {len(replicas)} or more, or use the pipedream schedule."
        )
    return Arrangement(schedule, schedule.layout(replicas, chunks), pipelines, microbatches)


def needs_a_profile(plugin: FlashPipePlugin) -> bool:
    """Whether the plugin leaves open what must be settled before the model is cut."""
    is_open = plugin.partition == "profile" or plugin.schedule == "auto" or _leaves_layout_open(plugin)
    return is_open and stored_plan(plugin) is None


def job_for(plugin: FlashPipePlugin, cluster: Cluster, workload: Workload | None) -> Job:
    """The planner's form of a plugin that names no plan file."""
    arrangement, partition = arrange(plugin, cluster.workers), plugin.partition
    job = Job(
        cluster,
        workload,
        replicas=arrangement.layout.replicas,
        batches=arrangement.pipelines,
        num_microbatches=plugin.num_microbatches if isinstance(plugin.num_microbatches, int) else None,
        schedule=plugin.schedule,
        partition=tuple(partition) if isinstance(partition, list | tuple) else "even" if partition == "even" else None,
        recompute=plugin.recompute,
        chunks=plugin.num_chunks or DEFAULT_CHUNKS,
        vertical_sync=plugin.vertical_sync,
    )
    if not _leaves_layout_open(plugin):
        return job
    is_counted = isinstance(plugin.num_stages, int) or isinstance(job.partition, tuple)
    depth = len(arrangement.layout.replicas) if is_counted else None
    return replace(job, num_stages=depth, replicas="auto" if plugin.replicas == "auto" else "equal")


def _leaves_layout_open(plugin: FlashPipePlugin) -> bool:
    return plugin.replicas == "auto" or (plugin.replicas is None and plugin.num_stages == "auto")


def stored_plan(plugin: FlashPipePlugin) -> Plan | None:
    """The plan file that `partition` names, if it names one."""
    if not isinstance(plugin.partition, str | os.PathLike) or plugin.partition in ("profile", "even"):
        return None
    if not Path(plugin.partition).is_file():
        raise FlashPipeError(
            f'flashpipe.partition is "{plugin.partition}", but there is no such plan file. Correct the path, or use '
            '"profile", "even" or a list of layers per stage.'
        )
    return Plan.load(Path(plugin.partition))


def _replicas(plugin: FlashPipePlugin, processes: int) -> list[int]:
    started = "1 process was" if processes == 1 else f"{processes} processes were"
    if not isinstance(plugin.replicas, str | None):
        if sum(plugin.replicas) != processes:
            raise FlashPipeError(
                f"flashpipe.replicas is {plugin.replicas}, but {started} started. "
                f"Launch with --num_processes {sum(plugin.replicas)}, or give numbers that add up to {processes}."
            )
        return list(plugin.replicas)

    depth = plugin.num_stages if isinstance(plugin.num_stages, int) else processes
    if _leaves_layout_open(plugin) and not isinstance(plugin.num_stages, int) and not stored_plan(plugin):
        depth = min(len(plugin.partition), processes) if isinstance(plugin.partition, list | tuple) else 1
    if depth > processes:
        raise FlashPipeError(
            f"flashpipe.num_stages is {depth}, but {started} started. "
            f"Launch with --num_processes {depth}, or set num_stages to {processes}."
        )
    if plan := stored_plan(plugin):
        stored = [stage.replicas for stage in plan.stages]
        workers = list(accumulate(stored))  # a rank's later chunks repeat its replicas
        if processes in workers and (not isinstance(plugin.num_stages, int) or workers.index(processes) + 1 == depth):
            return stored[: workers.index(processes) + 1]

    spread = [processes // depth + (position < processes % depth) for position in range(depth)]
    if processes % depth and plugin.replicas != "auto":
        raise FlashPipeError(
            f"flashpipe.num_stages is {depth}, but {started} started, which can't be shared out equally. "
            f"Launch with --num_processes {processes - processes % depth}, or set flashpipe.replicas to {spread}."
        )
    return spread
