import random

import pytest

from hf_flashpipe.schedules.build import build_program
from hf_flashpipe.schedules.catalogue import SCHEDULES
from hf_flashpipe.schedules.stream import Stream
from hf_flashpipe.schedules.verifier import verify
from tests.schedules.test_schedules import spelled

VARIANTS = [("pipedream", False), ("pipedream", True), ("pipedream_2bw", False)]


def calls(name, vertical_sync, replicas, sizes):
    """Each call's program, the drain's too, and what turns its numbering into the whole run's."""
    schedule, placement = SCHEDULES[name], SCHEDULES[name].placement(replicas)
    stream, waiting = Stream(placement, schedule.lags(len(replicas), vertical_sync)), list(sizes)
    while waiting or stream.sizes:
        draining = not waiting
        if waiting:
            stream.admit(waiting.pop(0))
        offset = sum(sizes) - sum(waiting) - sum(stream.sizes) - stream.first
        yield build_program(schedule, placement, stream.advance(draining=draining)), offset


def test_after_the_start_up_each_call_is_one_forward_and_one_backward():
    programs = [program for program, _ in calls("pipedream", False, [1] * 3, [1] * 5)]
    # Micro-batch 0 is always the oldest unfinished one.
    assert [spelled(program, 0) for program in programs] == ["F0", "F1", "F2 B0", "F2 B0", "F2 B0", "B0", "B0"]
    assert [spelled(program, 2) for program in programs] == ["F0", "", "B0", *["F0 B0"] * 4]


def test_four_stages_see_the_updates_that_the_papers_say():
    assert [4 - lag for lag in SCHEDULES["pipedream"].lags(4)] == [1, 2, 3, 4]
    assert [4 - lag for lag in SCHEDULES["pipedream"].lags(4, vertical_sync=True)] == [1] * 4
    assert [4 - lag for lag in SCHEDULES["pipedream_2bw"].lags(4)] == [3] * 4


@pytest.mark.parametrize(("name", "vertical_sync"), VARIANTS)
def test_random_streams_pass_the_verifier_and_run_each_micro_batch_once_on_one_replica(name, vertical_sync):
    draw = random.Random(f"{name} {vertical_sync}")
    for depth, most in [*((draw.randint(1, 6), draw.randint(1, 9)) for _ in range(60)), (16, 2), (16, 64)]:
        replicas = [draw.randint(1, draw.choice([1, 4])) for _ in range(depth)]
        sizes = [draw.randint(1, most) for _ in range(draw.randint(1, depth + 4))]
        lags = SCHEDULES[name].lags(depth, vertical_sync)
        batch_of = [batch for batch, size in enumerate(sizes) for _ in range(size)]
        forwards, backwards, updates = [[] for _ in replicas], [[] for _ in replicas], 0
        for program, offset in calls(name, vertical_sync, replicas, sizes):
            verify(program)
            assert all(offset % count == 0 for count in replicas)
            for stage, lag in enumerate(lags):
                forwards[stage] += [index + offset for index in program.window.forwards[stage]]
                backwards[stage] += [index + offset for index in program.window.backwards[stage]]
                assert batch_of[forwards[stage][-1]] - lag <= updates, "that weight version doesn't exist yet"
                assert all(batch_of[index + offset] == updates for index in program.window.backwards[stage])
            updates += program.window.updates
        assert forwards == backwards == [list(range(sum(sizes)))] * depth and updates == len(sizes)
