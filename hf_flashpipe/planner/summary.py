"""A prediction as a plan, beside the other ways that a user might have taken."""

from dataclasses import replace

from hf_flashpipe.planner.costs import Weights
from hf_flashpipe.planner.job import Job
from hf_flashpipe.planner.plan import Baseline, Plan, StagePlan, Traffic
from hf_flashpipe.planner.prediction import Prediction
from hf_flashpipe.planner.search import search
from hf_flashpipe.schedules.catalogue import DEFAULT_SCHEDULE


def summarize(prediction: Prediction, basis: str) -> Plan:
    """`basis` says where the profile came from."""
    job, option, placement = prediction.predictor.job, prediction.predictor.option, prediction.placement
    stages = []
    for chunk, (span, times) in enumerate(zip(prediction.stretches, prediction.times, strict=True)):
        fit = prediction.fits[placement.stage_of[chunk]]
        reruns = times.rerun * (chunk < placement.chunks - 1 or bool(prediction.predictor.slices))
        stages.append(
            StagePlan(
                modules=tuple(part.name for part in job.cluster.profiles[0].parts(span)),
                replicas=len(placement.ranks(chunk)),
                seconds=times.forward + times.backward + reruns,
                peak_bytes=fit.memory.total,
                recomputed_layers=prediction.recomputed[chunk].layers,
                selective_layers=prediction.recomputed[chunk].selective,
                most_deferred=fit.most_deferred,
                recomputes_stage=fit.whole_stages and option.recompute != "stage",
                memory=fit.memory,
                device_bytes=fit.device_bytes,
            )
        )
    return Plan(
        tuple(stages),
        prediction.step_seconds,
        schedule=option.schedule.name,
        num_microbatches=prediction.predictor.count // job.batches,
        slice_tokens=job.slice_tokens if job.slicer else None,
        batches=job.batches,
        recompute=option.recompute,
        bubble=prediction.timeline.bubble,
        basis=basis,
        workload=job.workload,
        even_split=_baseline(even_split(prediction)),
        data_parallel=_baseline(search(_data_parallel(job))),
        traffic=_traffic(prediction),
    )


def even_split(prediction: Prediction) -> Prediction:
    """1F1B on equal stages and whole documents. Where memory counts, every layer is checkpointed.

    It has the plan's stages if those are a pipeline of equal replicas, and otherwise as many as there can be.
    """
    job, replicas = prediction.predictor.job, prediction.placement.replicas
    if job.batches == 1 and (len(set(replicas)) > 1 or len(replicas) == 1):
        workers = job.cluster.workers
        stages = max(stages for stages in range(1, job.cluster.layers + 1) if workers % stages == 0)
        replicas = (workers // stages,) * stages
    recompute = "layer" if job.recompute == "auto" and None not in job.cluster.memory else job.recompute
    even = replace(job, num_stages=None, replicas=replicas, partition="even", recompute=recompute, cuts_layers=False)
    return search(replace(even, schedule=DEFAULT_SCHEDULE.name, slice_tokens=None, chooses_slices=False))


def _data_parallel(job: Job) -> Job:
    """On the same batches. It has no use for more micro-batches than memory asks for, so they are its own choice."""
    microbatches = None if job.workload else job.num_microbatches
    free = replace(job, schedule=DEFAULT_SCHEDULE.name, partition=None, recompute="auto", num_microbatches=microbatches)
    whole = replace(free, slice_tokens=None, chooses_slices=False)
    return replace(whole, cuts_layers=False, num_stages=1, replicas=(job.cluster.workers,))


def _baseline(prediction: Prediction) -> Baseline:
    recompute, timeline = prediction.predictor.option.recompute, prediction.timeline
    return Baseline(len(prediction.cut), recompute, timeline.step_seconds, timeline.bubble, prediction.excess <= 0)


def _traffic(prediction: Prediction) -> Traffic:
    """A ring all-reduce over n ranks moves 2(n - 1) times the tensor, and a gather or a scatter half of that."""
    placement, cluster, costs = prediction.placement, prediction.predictor.cluster, prediction.costs
    job = prediction.predictor.job
    crossings = (
        costs[chunk] for chunk in range(placement.chunks - 1) if placement.ranks(chunk) != placement.ranks(chunk + 1)
    )
    pipeline = 2 * prediction.predictor.count * sum(cost.sent_bytes for cost in crossings)
    held = [
        Weights.of(tuple(costs[chunk] for chunk in placement.chunks_of(placement.ranks(stage).start)))
        for stage in range(placement.stages)
    ]
    for weights, replicas in zip(held, placement.replicas, strict=True):
        pipeline += 2 * (replicas - 1) * (weights.trainable_bytes - weights.tied_bytes)
        pipeline += (replicas - 1) * weights.trainable_bytes * job.shards_optimizer
    ends = placement.replicas[0] + placement.replicas[-1]
    tied_copies = (
        2 * (placement.replicas[-1] - 1) if job.syncs_tied_rows_sparsely else 1 if ends == 2 else 2 * (ends - 1)
    )
    pipeline += tied_copies * held[0].tied_bytes

    whole, others = Weights.of(tuple(costs)), cluster.workers - 1
    # At its cheapest: one micro-batch per worker, with weights and gradients sent in the dtype of the arithmetic.
    fsdp = others * (2 * whole.parameter_bytes + whole.trainable_bytes) * cluster.profiles[0].cast_ratio
    return Traffic(pipeline, ddp=2 * others * whole.trainable_bytes, fsdp=round(fsdp))
