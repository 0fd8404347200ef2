"""What to say when nothing fits."""

import bisect
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from hf_flashpipe.planner.hardware import GIB, USABLE_SHARE, Cluster, Link
from hf_flashpipe.planner.job import Job
from hf_flashpipe.planner.optimizers import EIGHT_BIT
from hf_flashpipe.planner.prediction import Prediction
from hf_flashpipe.planner.search import leanest, search
from hf_flashpipe.schedules.catalogue import DEFAULT_SCHEDULE, SCHEDULES

_LENGTH_STEP = 128


def explain_misfit(
    closest: Prediction, other_jobs: Mapping[str, Job] | None = None, fewer_bits: Mapping[str, Job] | None = None
) -> str:
    """The changes that cost least come first: time alone, then precision, then the data, the devices or the method.

    `other_jobs` and `fewer_bits` are changes, by their description, that need another profile.
    """
    stage = max(range(len(closest.fits)), key=lambda stage: closest.fits[stage].excess)
    fit, job = closest.fits[stage], closest.predictor.job
    assert fit.device_bytes is not None
    memory = fit.memory
    chunks = zip(closest.stretches, closest.placement.stage_of, strict=True)
    layers = sum(span.stop - span.start for span, at in chunks if at == stage)
    resident = memory.weights + memory.gradients + memory.optimizer + memory.stashed

    changes = list(_changed_settings(job))[:1]
    if not changes:
        changes = [
            *_changed_precision(job, fewer_bits),
            *_changed_batch(job),
            *_changed_resources(job, other_jobs or {}),
        ]
    elif "slice_tokens" in changes[0]:
        changes += _changed_batch(job)
    needed = max(fit.memory.total for fit in closest.fits) / USABLE_SHARE
    changes.append(f"use devices with {format_bytes(math.ceil(needed * 1.005))}")  # so that rounding can't fall short
    return (
        f"Nothing fits. The closest plan is {format_bytes(fit.excess)} over on stage {stage}, which holds {layers:g} "
        f"of the layers. It needs {format_bytes(memory.total)} ({format_bytes(resident)} for weights, gradients and "
        f"optimizer state), and may use {USABLE_SHARE:.0%} of {format_bytes(fit.device_bytes)}. "
        f"To make it fit, {'; or '.join(changes)}."
    )


def format_bytes(size: float) -> str:
    unit, name = next((pair for pair in ((GIB, "GiB"), (2**20, "MiB")) if size >= pair[0]), (2**10, "KiB"))
    return f"{size / unit:,.{1 if size >= 10 * unit else 2}f} {name}"


def _fits(job: Job) -> bool:
    return any(option.replicas for option in job.options()) and leanest(job).excess <= 0


def _changed_settings(job: Job) -> Iterator[str]:
    """Changes that cost nothing but time: each alone, and then all together."""
    workers = job.cluster.workers
    freed: dict[str, dict[str, Any]] = {
        'set recompute to "auto"': {"recompute": "auto"},
        'set num_microbatches to "auto"': {"num_microbatches": None},
        'set slice_tokens to "auto"': {"chooses_slices": True},
        'set partition to "profile"': {"partition": None},
        "use the 1f1b schedule": {"schedule": DEFAULT_SCHEDULE.name, "vertical_sync": False},
        "set shard_optimizer to true": {"shards_optimizer": True},
        'set num_stages and replicas to "auto"': {"num_stages": None, "replicas": "auto", "batches": 1},
    }
    if job.num_stages == workers or job.replicas == (1,) * workers:
        freed.popitem()
    if not replace(job, chooses_slices=True).slice_choices():
        del freed['set slice_tokens to "auto"']
    if isinstance(job.partition, tuple):  # a list holds for one placement only
        freed = {text: change for text, change in freed.items() if not {"schedule", "replicas"} & set(change)}
    freed = {text: change for text, change in freed.items() if replace(job, **change) != job}
    if len(freed) > 1:
        freed[" and ".join(freed)] = {key: value for change in freed.values() for key, value in change.items()}
    return (text for text, change in freed.items() if _fits(replace(job, **change)))


def _changed_precision(job: Job, jobs: Mapping[str, Job] | None) -> Iterator[str]:
    """Those that fit, each with its step. The fastest is first."""
    if jobs is None and job.workload:
        in_8_bits = job.workload.with_optimizer(EIGHT_BIT, job.workload.accumulates)
        jobs = {f"keep the optimizer's state in 8 bits (optim: {EIGHT_BIT})": replace(job, workload=in_8_bits)}
    steps = {text: search(other).step_seconds for text, other in (jobs or {}).items() if _fits(other)}
    yield from (f"{text}, at {steps[text]:.3g} s a step" for text in sorted(steps, key=steps.__getitem__))


def _changed_batch(job: Job) -> Iterator[str]:
    if workload := job.workload:

        def at(length: int) -> Job:
            mean = min(length, workload.document_length)
            return replace(job, workload=replace(workload, document_length=mean, longest_document=length))

        lengths = range(_LENGTH_STEP, max(workload.document_length, workload.longest_document), _LENGTH_STEP)
        if lengths and _fits(at(lengths[0])):
            too_long = bisect.bisect_left(lengths, True, key=lambda length: not _fits(at(length)))
            yield f"shorten the documents to {lengths[too_long - 1]:,} tokens"


def _changed_resources(job: Job, other_jobs: Mapping[str, Job]) -> Iterator[str]:
    def on(workers: int) -> Job:
        memory = job.cluster.least_memory(range(job.cluster.workers))
        cluster = Cluster.uniform(job.cluster.profiles[0], workers, memory, Link(1e9))  # links have no say in memory
        return replace(job, cluster=cluster, num_stages=workers, replicas="equal", batches=1, partition=None)

    chunks = SCHEDULES.get(job.schedule, DEFAULT_SCHEDULE).placement([1], job.chunks).chunks
    counts = range(job.cluster.workers + 1, job.cluster.layers // chunks + 1)
    # A longer pipeline has more micro-batches in flight, so the longest may not fit where a shorter one does.
    probes = [*(2**power - 1 for power in range(len(counts).bit_length())), len(counts) - 1] if counts else []
    if (enough := next((index for index in probes if _fits(on(counts[index]))), None)) is not None:
        yield f"use {counts[bisect.bisect_left(counts, True, hi=enough, key=lambda count: _fits(on(count)))]} workers"
    yield from (text for text, other in other_jobs.items() if _fits(other))
