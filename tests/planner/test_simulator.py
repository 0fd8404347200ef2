"""Against closed forms, with a forward of 1 and a backward of 2."""

import pytest

from hf_flashpipe.planner.hardware import Link
from hf_flashpipe.planner.search import search
from hf_flashpipe.planner.simulator import ChunkTimes, simulate
from hf_flashpipe.schedules.catalogue import SCHEDULES
from tests.planner.jobs import job_on


def timeline(name, replicas, microbatches, **times):
    placement = SCHEDULES[name].placement(replicas)
    return simulate(SCHEDULES[name], placement, microbatches, [ChunkTimes(1, 2, 1, **times)] * placement.chunks)


@pytest.mark.parametrize(("stages", "microbatches"), [(1, 3), (2, 4), (4, 8), (4, 12), (8, 32)])
def test_each_schedule_idles_as_long_as_its_paper_says(stages, microbatches):
    def idle(name):
        return timeline(name, [1] * stages, microbatches).bubble

    assert idle("1f1b") == idle("gpipe") == pytest.approx((stages - 1) / (microbatches + stages - 1))
    assert idle("naive") == pytest.approx(1 - 1 / stages)
    assert idle("interleaved") == pytest.approx((stages - 1) / (2 * microbatches + stages - 1))
    assert idle("zero_bubble") == pytest.approx((stages - 1) / (3 * microbatches + stages - 1))
    assert idle("zero_bubble_v") == pytest.approx((stages - 1) / (6 * microbatches + stages - 1))


@pytest.mark.parametrize(("name", "microbatches"), [("pipedream", 1), ("pipedream", 3), ("pipedream_2bw", 4)])
def test_without_a_flush_the_steady_state_has_no_bubble(name, microbatches):
    assert timeline(name, [1] * 4, microbatches).step_seconds == pytest.approx(3 * microbatches)


def test_a_lone_micro_batch_pays_for_every_transfer_both_ways():
    assert timeline("1f1b", [1] * 3, 1, transfer=0.25).step_seconds == 9 + 4 * 0.25


def test_a_slow_link_sets_the_pace():
    few, many = (timeline("gpipe", [1, 1], count, transfer=10).step_seconds for count in (4, 5))
    assert many - few == 2 * 10 + 2  # a gradient's receive is posted only once the backward before it has ended


def test_a_stage_is_rerun_unless_its_backward_comes_next():
    reruns = [span for span in timeline("1f1b", [1, 1], 4, rerun=1).spans if span.kind == "recompute"]
    assert [span.rank for span in reruns] == [0] * 4


def test_gradient_sync_hides_behind_the_last_backward_but_for_its_tail():
    assert timeline("1f1b", [2], 4, sync=1.5, sync_tail=0.25).step_seconds == 6.25
    assert timeline("1f1b", [2], 4, sync=5, sync_tail=0.25).step_seconds == 4 + 5


def test_the_tied_sum_and_the_optimizer_follow_the_last_backward():
    assert timeline("1f1b", [1, 1], 1, tied_sync=0.5, update=0.25).step_seconds == 6.75


def test_three_replicas_keep_pace_with_a_stage_three_times_as_fast():
    schedule, times = SCHEDULES["1f1b"], [ChunkTimes(3, 6), ChunkTimes(1, 2)]
    few, many = (simulate(schedule, schedule.placement([3, 1]), count, times).step_seconds for count in (24, 48))
    assert many - few == 24 * 3


@pytest.mark.parametrize(("replicas", "tolerance"), [((4, 4, 4), 1e-9), ((8, 4, 4), 1e-9), ((5, 4, 4), 0.02)])
def test_one_copy_of_a_large_pipeline_stands_for_all(replicas, tolerance, monkeypatch):
    monkeypatch.setattr("hf_flashpipe.planner.prediction._MOST_SIMULATED", 200)
    job = job_on(sum(replicas), link=Link(1e9), documents=240, num_stages=3, replicas=replicas, partition="even")
    prediction = search(job)
    whole = simulate(prediction.schedule, prediction.placement, 240, prediction.times)
    assert prediction.timeline.placement.workers <= 4 and prediction.least_seconds <= whole.step_seconds
    assert prediction.step_seconds == pytest.approx(whole.step_seconds, rel=tolerance)


@pytest.mark.parametrize("name", [name for name, schedule in SCHEDULES.items() if schedule.flushes])
@pytest.mark.parametrize("replicas", [(4,), (2, 2), (1, 1, 1)])
@pytest.mark.parametrize("bandwidth", [1e7, 1e11])
def test_the_bound_that_spares_a_simulation_is_never_above_it(name, replicas, bandwidth):
    prediction = search(job_on(sum(replicas), link=Link(bandwidth), documents=24, replicas=replicas, schedule=name))
    assert prediction.update_seconds < prediction.least_seconds <= prediction.step_seconds * (1 + 1e-9)
