"""Decides a job's open choices: the dynamic programme proposes a cut for each option, and the simulator decides."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, product

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.planner.costs import units_of
from hf_flashpipe.planner.cuts.folding import folded
from hf_flashpipe.planner.cuts.partition import Partitioner, cut_from_counts, even_partition, shares_a_layer, spans
from hf_flashpipe.planner.hardware import USABLE_SHARE
from hf_flashpipe.planner.job import Job, Option
from hf_flashpipe.planner.prediction import Prediction, Predictor
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.planner.slices import SHORT_DOCUMENT
from hf_flashpipe.schedules.catalogue import DEFAULT_SCHEDULE

_MARGIN = 1.02  # by which "auto" must gain before it leaves 1F1B or equal replicas
_HALVES_MARGIN = 1.01  # and a cut inside a layer
_SLICES_MARGIN = 1.05  # and slices, which only our own attention kernels take
_SHORTER_MARGIN = 1.01  # and shorter slices
_LEAST_BUBBLE = 0.1  # below which slices are not tried for speed
_HOPELESS = 1.1  # an option whose ideal time is this far behind is not tried
_LARGER_MARGIN = 1.03  # nor larger micro-batches this far behind smaller ones, as they need more memory too
_FINALISTS = 3
_MOST_REFINED = 1.07  # a finalist further behind than this is not refined
# For improving one cut. A count keeps the plan the same on every machine, as a time limit would not.
_MOST_SIMULATED, _MOST_FITTED = 20_000, 2_000  # micro-batches times chunks; chunks


def search(job: Job) -> Prediction:
    """The fastest way to run the job that fits. If none does, the one that comes closest."""
    if not job.chooses_slices:
        closest = leanest(job)
        return _fastest_of_any_cut(job, math.inf) or closest
    closest, whole = leanest(job), _fastest_of_any_cut(replace(job, slice_tokens=None), math.inf)
    whole = whole or (closest if closest.excess <= 0 and not closest.predictor.job.slice_tokens else None)
    if whole is None:
        return (closest.excess <= 0 and _fastest_in_slices(job, job.slice_choices(), math.inf)) or closest
    bound = whole.step_seconds / _SLICES_MARGIN
    sliced = _fastest_in_slices(job, _sizes_for_speed(whole), bound)
    return sliced if sliced and sliced.step_seconds < bound else whole


def leanest(job: Job) -> Prediction:
    """The way that needs the least memory: the longest pipeline, the smallest micro-batches, and the cut to match."""
    if not job.chooses_slices:
        return _leanest_of_any_cut(job)
    found = []
    # The shortest slices are not always the leanest, as each has a recurrent layer's state.
    for size in (None, *job.slice_choices()[-1::-2][:2]):
        found.append(_leanest_of_any_cut(replace(job, slice_tokens=size)))
        if found[-1].excess <= 0:
            break
    return min(found, key=lambda prediction: prediction.excess)


def _sizes_for_speed(whole: Prediction) -> list[int]:
    """A number of micro-batches that the user has given is the most that they may make."""
    job = whole.predictor.job
    if not (job.slicer and job.workload) or whole.timeline.bubble < _LEAST_BUBBLE:
        return []
    if job.workload.document_length < SHORT_DOCUMENT * job.slicer.least_tokens:
        return []
    sizes = (size for size in job.slice_choices() if size >= job.slicer.least_tokens)
    counts = {size: len(replace(job, slice_tokens=size).typical_slices()) for size in sizes}
    most = (job.num_microbatches or math.inf) / job.workload.documents
    return [size for size, count in counts.items() if 1 < count <= most]


def _fastest_in_slices(job: Job, sizes: Sequence[int], below: float) -> Prediction | None:
    """From the longest slices down, for as long as that gains."""
    best = None
    for size in sizes:
        if best and job.slicer and size < job.slicer.least_tokens:
            break
        found = _fastest_of_any_cut(replace(job, slice_tokens=size), best.step_seconds if best else below)
        if best and not (found and _score(found) * _SHORTER_MARGIN < _score(best)):
            break
        best = found
    return best


def _fastest_of_any_cut(job: Job, best: float) -> Prediction | None:
    whole = _fastest(replace(job, cuts_layers=False), best)
    if not _may_cut_layers(job):
        return whole
    # Halves double the places to cut, so they are tried only on the best layout and on the longest, which gains most.
    longest = _leanest_option(job).replicas or job.replicas
    layouts = dict.fromkeys([whole.placement.replicas, longest] if whole else [job.replicas])
    best = whole.step_seconds if whole else best
    found = (_fastest(replace(job, cuts_layers=True, replicas=replicas), best) for replicas in layouts)
    halved = min(filter(None, found), key=_score, default=None)
    is_worth_it = halved and not (whole and _score(whole) <= _score(halved) * _HALVES_MARGIN)
    return halved if is_worth_it else whole


def _leanest_of_any_cut(job: Job) -> Prediction:
    whole = _leanest(replace(job, cuts_layers=False))
    if whole.excess <= 0 or whole.placement.stages == 1 or not _may_cut_layers(job):
        return whole
    return min(whole, _leanest(replace(job, cuts_layers=True)), key=lambda prediction: prediction.excess)


def _may_cut_layers(job: Job) -> bool:
    return job.partition is None and all(profile.has_halves for profile in set(job.cluster.profiles))


def _fastest(job: Job, best: float) -> Prediction | None:
    """Of those that fit, and come near `best` seconds."""
    found: list[Prediction] = []
    first: dict[Option, tuple[int, float]] = {}  # by all else in an option: the likeliest micro-batches, and promise
    options = (option for option in job.options() if not (job.cuts_layers and len(option.replicas or ()) == 1))
    predictors = (Predictor(job, option) for option in options)
    # The likeliest go first, as a good time to beat spares the others most of their search.
    for predictor in sorted(predictors, key=lambda one: (one.option.replicas is None, _promise(one))):
        option, promise = predictor.option, _promise(predictor)
        most, likeliest = first.setdefault(replace(option, microbatches=0), (option.microbatches, promise))
        if promise > best * _HOPELESS or (option.microbatches < most and promise > likeliest * _LARGER_MARGIN):
            continue
        # A cut that is a little behind may yet win once it is refined.
        prediction = _propose(predictor, below=best * _MARGIN)
        if prediction and prediction.excess <= 0 and prediction.least_seconds <= best * _MARGIN:
            found.append(prediction)
            best = min(best, prediction.step_seconds)
    finalists = [one for one in sorted(found, key=_score)[:_FINALISTS] if one.step_seconds <= best * _MOST_REFINED]
    # With no batch to simulate, the cut stays the one of the highest throughput.
    return min(map(_refined, finalists) if job.workload else finalists, key=_score, default=None)


def _leanest_option(job: Job) -> Option:
    options = [option for option in job.options() if option.replicas and _allowed_cut(job, option) != []]
    if not options:
        raise FlashPipeError(
            f"The {job.schedule} schedule can't run {job.cluster.layers} layers on {job.cluster.workers} workers with "
            "these settings. Use the 1f1b schedule, or leave the stages, replicas and micro-batches to the planner."
        )
    return max(options, key=lambda one: (len(one.replicas or ()), one.microbatches, one.recompute == "stage"))


def _leanest(job: Job) -> Prediction:
    option = _leanest_option(job)
    assert option.replicas is not None
    predictor, placement = Predictor(job, option), option.schedule.placement(option.replicas, job.chunks)
    if cut := _allowed_cut(job, option):
        return predictor.predict(option.replicas, cut)

    even = predictor.predict(option.replicas, job.in_units(even_partition(job.cluster.layers, placement.chunks)))
    if even.excess <= 0 or None in job.cluster.memory:
        return even
    if placement.chunks > placement.stages:
        return _refined(even)

    frugal = Predictor(job, replace(option, recompute="layer")) if option.recompute == "auto" else predictor

    def fullness(span: range, ranks: range) -> float:
        fit = frugal.fit((frugal.table(ranks)[span],), frugal.place(ranks, placement), deferring=False)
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
    work = [predictor.count * min(seconds) for seconds in zip(*by_device, strict=True)]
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
    if option.replicas and option.schedule.shape == "v":
        return folded(predictor, option.replicas, below)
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
        return job.in_units(even_partition(job.cluster.layers, placement.chunks))
    return job.in_units(cut_from_counts(job.partition, job.cluster.layers, placement) or [])


def _promise(predictor: Predictor) -> float:
    """The step time with equal stages on the fastest device, and neither recomputation nor transfers."""
    option, schedule, workers = predictor.option, predictor.option.schedule, predictor.cluster.workers
    seconds = min(table.seconds for table in predictor.tables)
    if option.replicas is None or not schedule.flushes:
        return seconds * predictor.count / workers
    placement = schedule.placement(option.replicas, predictor.job.chunks)
    bubble = (placement.stages - 1) / placement.chunks / (3 if schedule.splits_backward else 1)
    return seconds * (predictor.count / workers + bubble)


def _score(prediction: Prediction) -> float:
    job, unequal = prediction.predictor.job, len(set(prediction.placement.replicas)) > 1
    is_fancy = unequal or (job.schedule == "auto" and prediction.schedule.name != DEFAULT_SCHEDULE.name)
    return prediction.step_seconds * (_MARGIN if is_fancy else 1)


def _refined(prediction: Prediction, until_it_fits: bool = False) -> Prediction:
    """The slowest stage is not the whole story: the ends of a step, and a rank's chunks together, count too."""
    if prediction.predictor.job.partition is not None:
        return prediction
    placement = prediction.placement
    size = prediction.predictor.count * placement.chunks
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
    """A layer or a half moved: from the most loaded stage to any chunk, or between neighbouring chunks."""
    placement, counts = prediction.placement, [len(span) for span in prediction.cut]
    stages = zip(prediction.times_by_stage, placement.replicas, strict=True)
    loads = [sum(times.forward + times.backward for times in own) / replicas for own, replicas in stages]
    if prediction.excess > 0:
        loads = [fit.excess for fit in prediction.fits]
    chunks = sorted(range(placement.chunks), key=lambda chunk: loads[placement.stage_of[chunk]])
    busiest = [chunk for chunk in chunks if placement.stage_of[chunk] == placement.stage_of[chunks[-1]]]
    moves = [(source, target) for target in chunks for source in busiest]
    moves += [(source, source + step) for source in reversed(chunks) for step in (1, -1)]
    units_per_layer = prediction.predictor.job.units_per_layer
    for (source, target), size in product(dict.fromkeys(moves), range(1, units_per_layer + 1)):
        if source != target and 0 <= target < placement.chunks and counts[source] > size:
            cut = spans([count + size * ((chunk == target) - (chunk == source)) for chunk, count in enumerate(counts)])
            if not shares_a_layer(cut, placement, units_per_layer):
                yield replace(prediction, cut=tuple(cut))


def _resident_bytes(job: Job) -> list[int]:
    """By unit, what stays in memory under any schedule and replicas."""
    profile, state = job.cluster.profiles[0], (job.workload or Workload(1, 1)).optimizer_state
    most_replicas = job.cluster.workers + 1 - (job.num_stages or 1)
    shards = 1 if not job.shards_optimizer else max(job.replicas) if isinstance(job.replicas, tuple) else most_replicas
    copies = 1 + state.bytes_for(1, copy_size=profile.trained_size) / profile.trained_size / shards
    return [unit.parameter_bytes + int(copies * unit.trained) for unit in units_of(profile, job.units_per_layer)]


def _most_layers(job: Job) -> int | None:
    if None in job.cluster.memory:
        return None
    limit = USABLE_SHARE * max(size or 0 for size in job.cluster.memory)
    return sum(total <= limit for total in accumulate(sorted(_resident_bytes(job))))
