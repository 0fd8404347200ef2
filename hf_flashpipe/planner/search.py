"""Decides a job's open choices: the dynamic programme proposes a cut for each option, and the simulator decides."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.planner.hardware import USABLE_SHARE
from hf_flashpipe.planner.job import Job, Option
from hf_flashpipe.planner.partition import Partitioner, cut_from_counts, even_partition, spans
from hf_flashpipe.planner.prediction import Prediction, Predictor
from hf_flashpipe.schedules.catalogue import DEFAULT_SCHEDULE

_MARGIN = 1.02  # by which "auto" must gain before it leaves 1F1B or equal replicas
_HOPELESS = 1.1  # an option whose ideal time is this far behind is not tried
_FINALISTS = 3
# For improving one cut. A count keeps the plan the same on every machine, as a time limit would not.
_MOST_SIMULATED, _MOST_FITTED = 20_000, 2_000  # micro-batches times chunks; chunks


def search(job: Job) -> Prediction:
    """The fastest way to run the job that fits. If none does, the one that comes closest."""
    closest = leanest(job)
    found: list[Prediction] = []
    best = math.inf
    predictors = (Predictor(job, option) for option in job.options())
    # The likeliest go first, as a good time to beat spares the others most of their search.
    for predictor in sorted(predictors, key=lambda one: (one.option.replicas is None, _promise(one))):
        if _promise(predictor) > best * _HOPELESS:
            continue
        # A cut that is a little behind may yet win once it is refined.
        prediction = _propose(predictor, below=best * _MARGIN)
        if prediction and prediction.excess <= 0 and prediction.least_seconds <= best * _MARGIN:
            found.append(prediction)
            best = min(best, prediction.step_seconds)
    if not found:
        return closest
    finalists = sorted(found, key=_score)[:_FINALISTS]
    # With no batch to simulate, the cut stays the one of the highest throughput.
    return min(map(_refined, finalists) if job.workload else finalists, key=_score)


def leanest(job: Job) -> Prediction:
    """The way that needs the least memory: the longest pipeline, the smallest micro-batches, and the cut to match."""
    options = [option for option in job.options() if option.replicas and _allowed_cut(job, option) != []]
    if not options:
        raise FlashPipeError(
            f"The {job.schedule} schedule can't run {job.cluster.layers} layers on {job.cluster.workers} workers with "
            "these settings. Use the 1f1b schedule, or leave the stages, replicas and micro-batches to the planner."
        )
    option = max(options, key=lambda one: (len(one.replicas or ()), one.microbatches, one.recompute == "stage"))
    assert option.replicas is not None
    predictor, placement = Predictor(job, option), option.schedule.placement(option.replicas, job.chunks)
    if cut := _allowed_cut(job, option):
        return predictor.predict(option.replicas, cut)

    even = predictor.predict(option.replicas, even_partition(job.cluster.layers, placement.chunks))
    if even.excess <= 0 or None in job.cluster.memory:
        return even
    if placement.chunks > placement.stages:
        return _refined(even)

    frugal = Predictor(job, replace(option, recompute="layer")) if option.recompute == "auto" else predictor

    def fullness(span: range, ranks: range) -> float:
        fit = frugal.fit((frugal.table(ranks)[span],), frugal.place(ranks, placement))
        return (fit.memory.total - fit.memory.casts) / (fit.device_bytes or 1)

    largest = max(size or 0 for size in job.cluster.memory)
    work = [size / largest * min(option.replicas) for size in _resident_bytes(job)]
    partition = Partitioner(fullness, work, job.cluster.workers, replicas=option.replicas).best()
    assert partition is not None
    return predictor.predict(option.replicas, partition.spans)


def partitioner(predictor: Predictor, cut: Sequence[range] | None = None) -> Partitioner:
    """A rank's chunks are cut as if each had workers of its own."""
    job, option = predictor.job, predictor.option
    workers = job.cluster.workers
    by_device = (table.layer_seconds for table in predictor.tables)
    work = [option.microbatches * min(seconds) for seconds in zip(*by_device, strict=True)]
    longest = _most_layers(job)
    if option.replicas is None:

        def pace(span: range, ranks: range) -> float:
            return predictor.pace(span, ranks) if not cut or span in cut else math.inf

        return Partitioner(pace, work, workers, stages=job.num_stages, granule=job.granule, longest=longest)

    placement = option.schedule.placement(option.replicas, job.chunks)
    replicas = [len(placement.ranks(chunk)) for chunk in range(placement.chunks)]
    real = {start: placement.ranks(chunk) for chunk, start in enumerate(accumulate(replicas[:-1], initial=0))}
    return Partitioner(
        lambda span, ranks: predictor.pace(span, real[ranks.start], placement),
        work,
        sum(replicas),
        replicas=replicas,
        longest=longest,
    )


def _propose(predictor: Predictor, below: float) -> Prediction | None:
    option, cut = predictor.option, _allowed_cut(predictor.job, predictor.option)
    if cut == []:
        return None
    if cut and option.replicas:
        return predictor.predict(option.replicas, cut)
    partition = partitioner(predictor, cut).best(below)
    if partition is None:
        return None
    prediction = predictor.predict(option.replicas or partition.replicas, partition.spans)
    if option.replicas is None and option.microbatches < option.schedule.least_microbatches(len(partition.spans)):
        return None
    has_chunks = prediction.placement.chunks > prediction.placement.stages
    return _refined(prediction, until_it_fits=True) if has_chunks and prediction.least_seconds < below else prediction


def _allowed_cut(job: Job, option: Option) -> list[range] | None:
    """The cut that the job dictates, if it dictates one. Empty if that doesn't suit this option."""
    if job.partition is None:
        return None
    placement = option.schedule.placement(option.replicas or job.spread(), job.chunks)
    if job.partition == "even":
        return even_partition(job.cluster.layers, placement.chunks)
    return cut_from_counts(job.partition, job.cluster.layers, placement) or []


def _promise(predictor: Predictor) -> float:
    """The step time with equal stages on the fastest device, and neither recomputation nor transfers."""
    option, schedule, workers = predictor.option, predictor.option.schedule, predictor.cluster.workers
    seconds = min(table.seconds for table in predictor.tables)
    if option.replicas is None or not schedule.flushes:
        return seconds * option.microbatches / workers
    placement = schedule.placement(option.replicas, predictor.job.chunks)
    bubble = (placement.stages - 1) / placement.chunks / (3 if schedule.splits_backward else 1)
    return seconds * (option.microbatches / workers + bubble)


def _score(prediction: Prediction) -> float:
    job, unequal = prediction.predictor.job, len(set(prediction.placement.replicas)) > 1
    is_fancy = unequal or (job.schedule == "auto" and prediction.schedule != DEFAULT_SCHEDULE)
    return prediction.step_seconds * (_MARGIN if is_fancy else 1)


def _refined(prediction: Prediction, until_it_fits: bool = False) -> Prediction:
    """The slowest stage is not the whole story: the ends of a step, and a rank's chunks together, count too."""
    if prediction.predictor.job.partition is not None:
        return prediction
    placement = prediction.placement
    size = prediction.predictor.option.microbatches * placement.chunks
    simulations, fittings = _MOST_SIMULATED // size, _MOST_FITTED // placement.chunks
    neighbours = _neighbours(prediction)
    for _ in range(fittings):
        fits = prediction.excess <= 0
        if (fits and (until_it_fits or not simulations)) or (neighbour := next(neighbours, None)) is None:
            break
        if fits and (neighbour.excess > 0 or neighbour.least_seconds >= prediction.step_seconds):
            continue
        simulations -= fits
        if neighbour.step_seconds < prediction.step_seconds if fits else _overflow(neighbour) < _overflow(prediction):
            prediction, neighbours = neighbour, _neighbours(neighbour)
    return prediction


def _overflow(prediction: Prediction) -> float:
    return sum(max(0.0, fit.excess) for fit in prediction.fits)


def _neighbours(prediction: Prediction) -> Iterator[Prediction]:
    """One layer moved: from the most loaded stage to any chunk, or between two chunks that follow each other."""
    placement, counts = prediction.placement, [len(span) for span in prediction.cut]
    loads = [0.0] * placement.stages
    for stage, times in zip(placement.stage_of, prediction.times, strict=True):
        loads[stage] += (times.forward + times.backward) / placement.replicas[stage]
    if prediction.excess > 0:
        loads = [fit.excess for fit in prediction.fits]
    chunks = sorted(range(placement.chunks), key=lambda chunk: loads[placement.stage_of[chunk]])
    busiest = [chunk for chunk in chunks if placement.stage_of[chunk] == placement.stage_of[chunks[-1]]]
    moves = [(source, target) for target in chunks for source in busiest]
    moves += [(source, source + step) for source in reversed(chunks) for step in (1, -1)]
    for source, target in dict.fromkeys(moves):
        if source != target and 0 <= target < placement.chunks and counts[source] > 1:
            moved = [count - (chunk == source) + (chunk == target) for chunk, count in enumerate(counts)]
            yield replace(prediction, cut=tuple(spans(moved)))


def _resident_bytes(job: Job) -> list[int]:
    """By layer, what stays in memory whatever the schedule."""
    copies = 1 + (job.workload.optimizer_states if job.workload else 2)
    return [layer.parameter_bytes + copies * layer.trained for layer in job.cluster.profiles[0].layers]


def _most_layers(job: Job) -> int | None:
    if None in job.cluster.memory:
        return None
    limit = USABLE_SHARE * max(size or 0 for size in job.cluster.memory)
    return sum(total <= limit for total in accumulate(sorted(_resident_bytes(job))))
