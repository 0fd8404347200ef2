import random
from itertools import accumulate

import pytest

from hf_flashpipe import FlashPipeError
from hf_flashpipe.schedules.actions import Compute, Forward, InputBackward, Receive, SyncGradients, producer
from hf_flashpipe.schedules.build import build_program
from hf_flashpipe.schedules.catalogue import SCHEDULES
from hf_flashpipe.schedules.program import Window
from hf_flashpipe.schedules.verifier import verify

FLUSHING = [name for name, schedule in SCHEDULES.items() if schedule.flushes]


def step(name, replicas, microbatches, chunks=2, deferrals=()):
    placement = SCHEDULES[name].placement(replicas, chunks)
    return build_program(SCHEDULES[name], placement, Window.step(placement.chunks, microbatches), deferrals)


def computes(program, rank):
    return [action for action in program.actions[rank] if isinstance(action, Compute)]


def spelled(program, rank):
    return " ".join(f"{type(action).__name__[0]}{action.microbatch}" for action in computes(program, rank))


def ticks(program):
    """The step's length if a forward and each half of a backward take one tick."""
    left = [computes(program, rank) for rank in range(program.placement.workers)]
    free, ends = [0] * len(left), {None: 0}
    while any(left):
        for rank, actions in enumerate(left):
            while actions and (source := producer(actions[0], program.placement.chunks, program.split)) in ends:
                whole_backward = not (actions[0].chunk in program.split or isinstance(actions[0], Forward))
                free[rank] = ends[actions.pop(0)] = max(free[rank], ends[source]) + 1 + whole_backward
    return max(free)


def most_alive(program, rank):
    freed = (action for action in computes(program, rank) if not isinstance(action, InputBackward))
    return max(accumulate(1 if isinstance(action, Forward) else -1 for action in freed))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("naive", "F0 B0 F1 B1 F2 B2 F3 B3 F4 B4"),
        ("gpipe", "F0 F1 F2 F3 F4 B4 B3 B2 B1 B0"),
        ("1f1b", "F0 F1 F2 B0 F3 B1 F4 B2 B3 B4"),
        ("zero_bubble", "F0 F1 F2 I0 F3 I1 W0 F4 I2 W1 I3 W2 I4 W3 W4"),
    ],
)
def test_the_second_of_four_stages_reads_like_the_textbook(name, expected):
    assert spelled(step(name, [1] * 4, 5), 1) == expected


def test_unequal_replicas_take_turns_and_admit_what_pipedream_says():
    program = step("1f1b", [3, 1], 9)
    assert spelled(program, 1) == "F1 F4 B1 F7 B4 B7"  # ⌈4 / 3⌉ before the first backward
    assert spelled(step("1f1b", [2, 1, 1], 6), 0) == "F0 F2 B0 F4 B2 B4"


@pytest.mark.parametrize("large", [2, pytest.param(20, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", FLUSHING)
def test_random_layouts_pass_the_verifier(name, large):
    draw, schedule = random.Random(name), SCHEDULES[name]
    small = [(depth, count) for depth in range(1, 6) for count in range(1, 13)]
    drawn = [(draw.randint(1, 16), draw.randint(1, 64)) for _ in range(large)]
    for depth, count in [*small, *drawn, (16, min(64, 8 * large))]:
        unequal = name in ("1f1b", "naive", "gpipe") and draw.random() < 0.6
        replicas = [draw.randint(1, 4) for _ in range(depth)] if unequal else [draw.randint(1, 3)] * depth
        placement = schedule.placement(replicas, chunks=draw.randint(2, 4))
        for window in (Window.step, Window.evaluation):
            verify(build_program(schedule, placement, window(placement.chunks, count)))
        if schedule.splits_backward:
            deferrals = tuple(draw.choice([0, 0, 1, 2, None]) for _ in range(depth))
            verify(build_program(schedule, placement, Window.step(placement.chunks, count), deferrals))


@pytest.mark.parametrize(("depth", "count"), [(2, 4), (3, 7), (4, 8), (4, 10), (8, 32)])
def test_each_schedule_idles_as_long_as_theory_says(depth, count):
    def idle(name, chunks):
        return ticks(step(name, [1] * depth, count, chunks)) - 3 * count * chunks

    assert idle("naive", 1) == 3 * count * (depth - 1)
    assert idle("gpipe", 1) == idle("1f1b", 1) == 3 * (depth - 1)
    assert idle("interleaved", 2) == idle("interleaved", 3) == 3 * (depth - 1)  # in ticks of a smaller chunk
    assert idle("zero_bubble", 1) == idle("zero_bubble_v", 2) == depth - 1


def test_zero_bubble_holds_no_more_micro_batches_than_1f1b():
    depth, count = 4, 16
    held = {name: [most_alive(step(name, [1] * depth, count), rank) for rank in range(depth)] for name in FLUSHING}
    assert held["1f1b"] == [4, 3, 2, 1]
    assert held["zero_bubble"] == [4] * depth
    assert held["zero_bubble_v"] == [8] * depth  # half-sized chunks


@pytest.mark.parametrize("depth", [2, 3, 4, 7, 8, 16])
def test_the_steeper_v_holds_about_half_as_much_for_less_than_1f1b_s_bubble(depth):
    program = step("zero_bubble_v_half", [1] * depth, 4 * depth)
    assert max(most_alive(program, rank) for rank in range(depth)) == depth + 2
    assert ticks(program) - 6 * 4 * depth == 3.5 * depth - (4.5 if depth % 2 else 2) < 6 * (depth - 1)  # 1F1B's


@pytest.mark.parametrize(
    ("most", "expected"),
    [
        (0, "F0 B0 F1 B1 F2 B2 F3 B3"),
        (2, "F0 I0 F1 I1 F2 W0 I2 F3 W1 I3 W2 W3"),
        (None, "F0 I0 F1 I1 F2 I2 F3 I3 W0 W1 W2 W3"),
    ],
)
def test_a_stage_defers_no_more_weight_gradients_than_it_has_room_for(most, expected):
    assert spelled(step("zero_bubble", [1] * 4, 4, deferrals=(None, 1, 0, most)), 3) == expected


def test_each_activation_but_the_first_arrives_during_the_compute_before_its_own():
    actions = step("1f1b", [1] * 4, 12).actions[1]
    for receive in (Receive(Forward(0, index), Forward(1, index)) for index in range(1, 12)):
        between = actions[actions.index(receive) : actions.index(receive.target)]
        assert any(isinstance(action, Compute) for action in between)


@pytest.mark.parametrize("name", FLUSHING)
def test_gradient_sync_overlaps_each_stage_s_last_backward(name):
    program = step(name, [2, 2, 2], 12)
    for rank, actions in enumerate(program.actions):
        for chunk in program.placement.chunks_of(rank):
            after = actions[actions.index(SyncGradients(chunk)) :]
            assert sum(isinstance(action, Compute) and action.chunk == chunk for action in after) == 1


@pytest.mark.parametrize("name", ["interleaved", "zero_bubble", "zero_bubble_v", "zero_bubble_v_half"])
def test_unequal_replicas_are_refused_with_the_schedule_that_takes_them(name):
    with pytest.raises(FlashPipeError, match="Use the 1f1b schedule"):
        SCHEDULES[name].placement([3, 1])
