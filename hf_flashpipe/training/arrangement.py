"""From the plugin and the number of processes to who runs what. None of this needs the model."""

import math
import os
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.planner.microbatches import count_microbatches
from hf_flashpipe.planner.plan import Plan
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
        """For the batches of all pipelines together. Rows that are not text come with no count of tokens."""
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
    schedule = SCHEDULES["1f1b" if plugin.schedule == "auto" else plugin.schedule]
    replicas = _replicas(plugin, processes)
    if schedule.name == "pipedream_2bw" and plugin.num_microbatches in range(len(replicas)):
        raise FlashPipeError(
            "The pipedream_2bw schedule needs as many micro-batches as stages, but flashpipe.num_microbatches is "
            f"{plugin.num_microbatches}. Set it to {len(replicas)} or more, or use the pipedream schedule."
        )
    layout = schedule.layout(replicas, plugin.num_chunks or DEFAULT_CHUNKS)
    pipelines = replicas[0] if len(set(replicas)) == 1 and plugin.replicas != "auto" else 1
    return Arrangement(schedule, layout, pipelines, plugin.num_microbatches)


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
