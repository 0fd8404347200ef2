"""Each schedule as the compute actions of one rank. `transfers.add_transfers` supplies the rest."""

from collections import Counter, deque
from collections.abc import Sequence
from itertools import count, pairwise

from hf_flashpipe.schedules.actions import Backward, Compute, Forward, InputBackward, WeightBackward
from hf_flashpipe.schedules.placement import Worker

_V_PERIOD = 6  # a rank's actions for one micro-batch: three on each of its two chunks


def naive(worker: Worker) -> list[Compute]:
    """One micro-batch at a time, so one stage works while the others wait."""
    return [kind(worker.stage, index) for index in worker.microbatches for kind in (Forward, Backward)]


def gpipe(worker: Worker) -> list[Compute]:
    """Every forward, then every backward: all micro-batches are alive at once."""
    return [*_each(Forward, worker), *reversed(_each(Backward, worker))]


def forwards_then_backwards(worker: Worker) -> list[Compute]:
    """GPipe for any number of chunks a rank. The micro-batches move through the chunks as a wave, and then back."""
    places = [(place, chunk) for place in range(len(worker.microbatches)) for chunk in worker.chunks]
    wave = [(chunk, worker.microbatches[place]) for place, chunk in sorted(places, key=lambda one: (sum(one), one))]
    return [*(Forward(*step) for step in wave), *(Backward(*step) for step in reversed(wave))]


def one_forward_one_backward(worker: Worker) -> list[Compute]:
    """Fill the stages ahead, then alternate: at most `warmup + 1` micro-batches are ever alive."""
    return _alternate(_each(Forward, worker), _each(Backward, worker), worker.warmup)


def interleaved(worker: Worker) -> list[Compute]:
    """1F1B over several chunks per rank. A group of micro-batches passes one chunk before the rank turns to the next.

    A group must be large enough to keep the rank busy until its first member has gone round the pipeline.
    """
    total = len(worker.microbatches)
    rounds = max(1, total // worker.stages)
    bounds = [-(-total * turn // rounds) for turn in range(rounds + 1)]
    groups = [worker.microbatches[start:end] for start, end in pairwise(bounds)]
    forwards = [Forward(chunk, index) for group in groups for chunk in worker.chunks for index in group]
    backwards = [Backward(chunk, index) for group in groups for chunk in worker.chunks[::-1] for index in group]
    return _alternate(forwards, backwards, (len(worker.chunks) - 1) * len(groups[0]) + 2 * worker.warmup)


def zero_bubble(worker: Worker) -> list[Compute]:
    """ZB-H1 (Qi et al., 2024): 1F1B in which stage s defers s weight gradients, to fill its idle time at the end.

    No stage then holds more micro-batches than 1F1B's first stage does.
    """
    weights = _each(WeightBackward, worker)
    due = dict(zip(_each(InputBackward, worker)[worker.stage :], weights, strict=False))
    actions: list[Compute] = []
    for action in _alternate(_each(Forward, worker), _each(InputBackward, worker), worker.warmup):
        actions += [action, due[action]] if action in due else [action]
    return actions + weights[len(due) :]


def zero_bubble_v(worker: Worker) -> list[Compute]:
    """ZB-V (Qi et al., 2024): the model runs down the ranks and back up, so each holds two chunks at 1F1B's memory."""
    down, up = ([(kind, chunk) for kind in (Forward, InputBackward, WeightBackward)] for chunk in worker.chunks)
    before, after = worker.stage, worker.stages - worker.stage
    # With too few micro-batches to fill the V, the pattern is written for more, and the extra ones are left out.
    total = max(len(worker.microbatches), 2 * worker.stages - 1)
    warm_up = down[:1] * (2 * after - 1) + [up[0], down[0]] * before + up * after
    steady = (down + up) * (total - worker.stages)
    cool_down = [down[1], up[1]] * before + down[1:] * after + up[2:] * before + down[2:] * before

    actions: list[Compute] = []
    seen: Counter[tuple[type[Compute], int]] = Counter()
    for kind, chunk in warm_up + steady + cool_down:
        actions += [kind(chunk, index) for index in worker.microbatches[seen[kind, chunk] :][:1]]
        seen[kind, chunk] += 1
    return actions


def zero_bubble_v_half(worker: Worker) -> list[Compute]:
    """V-Half (Qi et al., 2024): a steeper V, on which a rank holds K + 2 chunks' activations in place of 2K.

    Each micro-batch repeats one pattern, six ticks after the last. A pass moves down the ranks at two ticks a rank, and
    up them at one. The turns wait for a tick that is free on every rank.
    """
    (down, up), rank, legs = worker.chunks, worker.stage, 3 * worker.stages
    is_even = worker.stages % 2 == 0
    ticks = {
        (Forward, down): 2 * rank,
        (Forward, up): legs - 2 - rank,
        (InputBackward, up): legs + 2 * is_even + 2 * rank,
        (InputBackward, down): 2 * legs - 2 + 3 * is_even - rank,
    }
    for chunk in (up, down):
        taken = {tick % _V_PERIOD for tick in ticks.values()}
        free = (tick for tick in count(ticks[InputBackward, chunk]) if tick % _V_PERIOD not in taken)
        ticks[WeightBackward, chunk] = next(free)
    timed = {
        tick + _V_PERIOD * place: kind(chunk, index)
        for (kind, chunk), tick in ticks.items()
        for place, index in enumerate(worker.microbatches)
    }
    return [timed[tick] for tick in sorted(timed)]


def deferring_at_most(order: list[Compute], most: int | None) -> list[Compute]:
    """Runs the oldest weight gradient early whenever more than `most` would wait. With 0, no backward is split."""
    if most is None:
        return order
    actions, waiting = list[Compute](), deque[Compute]()
    for action in order:
        if isinstance(action, InputBackward) and not most:
            actions.append(Backward(action.chunk, action.microbatch))
        elif isinstance(action, InputBackward):
            actions += [waiting.popleft(), action] if len(waiting) == most else [action]
            waiting.append(WeightBackward(action.chunk, action.microbatch))
        elif not isinstance(action, WeightBackward):
            actions.append(action)
        elif action in waiting:
            waiting.remove(action)
            actions.append(action)
    return actions


def _each(kind: type[Compute], worker: Worker) -> list[Compute]:
    return [kind(worker.stage, index) for index in worker.microbatches]


def _alternate(forwards: Sequence[Compute], backwards: Sequence[Compute], warmup: int) -> list[Compute]:
    actions = list(forwards[:warmup])
    for index, backward in enumerate(backwards):
        actions += [*forwards[warmup + index : warmup + index + 1], backward]
    return actions
