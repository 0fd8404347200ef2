"""Slices of documents under every schedule that flushes."""

import random
from dataclasses import replace

import pytest

from hf_flashpipe.schedules.actions import Backward, Forward
from hf_flashpipe.schedules.build import build_program
from hf_flashpipe.schedules.catalogue import SCHEDULES
from hf_flashpipe.schedules.program import Window
from hf_flashpipe.schedules.verifier import ScheduleError, verify
from tests.schedules.test_schedules import FLUSHING, computes, most_alive, spelled, ticks
from tests.schedules.test_verifier import edited, moving


def sliced(name, replicas, chains, window=Window.step, deferrals=(), in_two_passes=False):
    schedule = SCHEDULES[name].in_two_passes if in_two_passes else SCHEDULES[name]
    placement = replace(schedule.placement(replicas), chains=tuple(chains))
    return build_program(schedule, placement, window(placement.chunks, sum(chains)), deferrals)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("1f1b", "F0 F1 F2 B2 F3 B1 F4 B0 F5 B5 B4 B3"),
        ("naive", "F0 F1 F2 B2 B1 B0 F3 F4 F5 B5 B4 B3"),
        ("gpipe", "F0 F1 F2 F3 F4 F5 B5 B4 B3 B2 B1 B0"),
    ],
)
def test_the_last_stage_runs_each_chain_s_backwards_in_reverse(name, expected):
    assert spelled(sliced(name, [1, 1], [3, 3]), 1) == expected


@pytest.mark.parametrize("name", FLUSHING)
def test_any_chains_on_any_placement_pass_the_verifier(name):
    draw = random.Random(0)
    for _ in range(60):
        stages = draw.randint(1, 4)
        replicas = [draw.randint(1, 3) for _ in range(stages)]
        replicas = replicas if SCHEDULES[name].takes_unequal_replicas and draw.random() < 0.5 else replicas[:1] * stages
        chains = [draw.choice([1, 1, 1, 2, 3, 7, 25]) for _ in range(draw.randint(1, 6))]
        deferrals = tuple(draw.choice([None, 0, 1]) for _ in range(stages))
        verify(sliced(name, replicas, chains, deferrals=deferrals))
        verify(sliced(name, replicas, chains, Window.evaluation))
        verify(sliced(name, replicas, chains, Window.backward, in_two_passes=True))


def test_one_document_fills_the_pipeline_as_so_many_would():
    assert ticks(sliced("1f1b", [1] * 4, [16])) == ticks(sliced("1f1b", [1] * 4, [4] * 4)) == 3 * (16 + 3)


def test_a_stage_holds_one_chain_and_its_warm_up_however_many_follow():
    program = sliced("1f1b", [1] * 4, [5] * 6)
    assert [most_alive(program, rank) for rank in range(4)] == [8, 7, 6, 5]


def test_a_chain_that_fills_the_pipeline_by_itself_is_held_alone():
    assert most_alive(sliced("1f1b", [1, 1], [23, 23]), 0) == most_alive(sliced("1f1b", [1, 1], [24, 24]), 0) == 24


def test_a_replica_with_a_long_chain_leaves_the_short_ones_to_the_others():
    program = sliced("1f1b", [2], [4, 1, 1, 1, 1])
    assert [{action.microbatch for action in computes(program, rank)} for rank in (0, 1)] == [
        {0, 1, 2, 3},
        {4, 5, 6, 7},
    ]


@pytest.mark.parametrize(("action", "before"), [(Forward(0, 1), Forward(0, 0)), (Backward(0, 1), Backward(0, 2))])
def test_the_verifier_refuses_slices_out_of_order(action, before):
    with pytest.raises(ScheduleError, match=r"Rank 0 has .* before"):
        verify(edited(sliced("1f1b", [1], [3]), 0, moving(action, before)))
