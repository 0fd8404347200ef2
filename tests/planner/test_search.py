import re
from dataclasses import replace

import pytest

from hf_flashpipe.planner.advice import explain_misfit
from hf_flashpipe.planner.costs import CostTable, Recomputation
from hf_flashpipe.planner.cuts.partition import shares_a_layer
from hf_flashpipe.planner.hardware import USABLE_SHARE, Link
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.planner.search import search
from hf_flashpipe.planner.summary import summarize
from hf_flashpipe.reports.plan_table import format_forecast
from tests.planner.jobs import FAST, MB, divisions, in_halves, job_on, lengths, transformer


def memory_of(job):
    return [fit.memory for fit in search(job).fits]


def test_a_head_worth_eight_layers_takes_layers_off_the_last_stage():
    assert lengths(search(job_on(2, transformer(30, head_ms=240)))) == [19, 11]


def test_a_device_half_as_fast_gets_half_as_many_layers():
    job = job_on(2, documents=64)
    unequal = replace(job.cluster, profiles=(transformer(slowdown=2), transformer()))
    assert lengths(search(replace(job, cluster=unequal))) == [4, 8]


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "zero_bubble"])
def test_no_other_cut_is_simulated_to_be_faster(schedule):
    chosen = search(job_on(3, transformer(head_ms=70), memory=450, documents=6, schedule=schedule))
    others = [replace(chosen, cut=tuple(cut)) for cut in divisions(12, 3)]
    assert chosen.excess <= 0 < sum(other.excess > 0 for other in others)
    assert chosen.step_seconds == pytest.approx(min(other.step_seconds for other in others if other.excess <= 0))


def test_only_as_many_layers_are_recomputed_as_must_be_and_later_stages_need_fewer():
    prediction = search(job_on(4, transformer(24), memory=480, partition="even"))
    recomputed = [stage.layers for stage in prediction.recomputed]
    assert prediction.excess <= 0 and recomputed == sorted(recomputed, reverse=True)
    assert recomputed[0] > recomputed[2] > recomputed[3] == 0
    for stage, fit in enumerate(prediction.fits[:3]):
        freed_by_one = (4 - stage) * 19 * MB
        assert fit.memory.total <= USABLE_SHARE * 480 * MB < fit.memory.total + freed_by_one


@pytest.mark.parametrize(
    ("schedule", "in_flight"),
    [("1f1b", [4, 3, 2, 1]), ("gpipe", [16] * 4), ("naive", [1] * 4), ("pipedream", [4, 3, 2, 1])],
)
def test_activations_are_those_of_the_micro_batches_that_the_schedule_has_in_flight(schedule, in_flight):
    held = memory_of(job_on(4, schedule=schedule, partition="even", recompute="none"))
    each = [60 * MB] * 3 + [61 * MB]  # the last also keeps the loss's gradient
    assert [memory.activations for memory in held] == [
        count * size for count, size in zip(in_flight, each, strict=True)
    ]


@pytest.mark.parametrize(
    ("settings", "older"),
    [
        ({"schedule": "1f1b"}, [0] * 4),
        ({"schedule": "pipedream"}, [3, 2, 1, 0]),
        ({"schedule": "pipedream", "vertical_sync": True}, [3] * 4),
        ({"schedule": "pipedream_2bw"}, [1] * 4),
    ],
)
def test_stashed_weight_versions_are_counted(settings, older):
    held = memory_of(job_on(4, partition="even", **settings))
    assert [memory.stashed / memory.weights for memory in held] == older
    assert all(memory.optimizer == 2 * memory.weights for memory in held)


def test_a_tied_weight_is_held_at_both_ends_unless_one_rank_has_both():
    def weights(schedule):
        return sum(held.weights for held in memory_of(job_on(2, transformer(tied=True), schedule=schedule)))

    assert (weights("1f1b"), weights("zero_bubble_v")) == (140 * MB, 130 * MB)


def test_gpipe_recomputes_whole_stages_where_the_inputs_of_all_layers_are_too_much():
    modes = [search(job_on(2, schedule="gpipe", documents=64, memory=size)).predictor.option for size in (9000, 600)]
    assert [option.recompute for option in modes] == ["auto", "stage"]


def test_auto_picks_a_schedule_with_a_smaller_bubble_but_never_one_without_a_flush():
    plain, auto, stale = (
        search(job_on(4, transformer(16), documents=8, schedule=name)) for name in ("1f1b", "auto", "pipedream")
    )
    assert auto.schedule.flushes and stale.step_seconds < auto.step_seconds < plain.step_seconds


def test_a_fixed_cost_per_micro_batch_is_weighed_against_the_bubble():
    def count(overhead_ms):
        def sample(tokens):
            layers = (
                replace(layer, forward_ms=overhead_ms + tokens / 10, backward_ms=tokens / 5)
                for layer in transformer().layers
            )
            return replace(transformer(), layers=tuple(layers), tokens=tokens)

        job = job_on(4, replace(sample(100), longer=(sample(200),)), documents=32, num_microbatches=None)
        return search(job).predictor.option.microbatches

    assert count(0) == 32 and count(45) == 8


def test_stages_follow_the_links():
    def replicas(**links):
        return search(job_on(4, num_stages=None, **links)).placement.replicas

    assert replicas(link=FAST) == (4,)
    assert replicas(link=Link(1e8)) == (1, 1, 1, 1)
    assert replicas(link=FAST, nodes=(2, Link(1e8))) == (2, 2)


def test_layers_that_are_slow_but_light_are_replicated_and_heavy_ones_are_not():
    light, heavy, *_ = transformer().layers
    profile = replace(transformer(), layers=(replace(light, forward_ms=70), replace(heavy, parameter_bytes=2000 * MB)))
    assert search(job_on(4, profile, link=Link(1e9), documents=48, num_stages=None)).placement.replicas == (3, 1)


def test_the_report_says_when_plain_data_parallelism_would_be_faster():
    fast, slow = (format_forecast(summarize(search(job_on(4, link=link)), "")) for link in (FAST, Link(1e8)))
    assert "data parallelism would be faster" in fast and "would be faster" not in slow


def test_traffic_counts_activations_both_ways_the_replicas_sum_and_the_tie():
    plan = summarize(search(job_on(4, transformer(tied=True), num_stages=2, replicas="equal")), "")
    assert plan.traffic.pipeline == (2 * 16 + 3 * 120 + 2 * 3 * 10 + 2 * 10) * MB
    assert (plan.traffic.ddp, plan.traffic.fsdp) == (2 * 3 * 130 * MB, 3 * 3 * 130 * MB)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"recompute": "none"}, 'set recompute to "auto"'),
        ({"num_microbatches": 1}, 'set num_microbatches to "auto"'),
        ({"partition": (10, 2)}, 'set partition to "profile"'),
        ({"num_stages": 1}, 'set num_stages and replicas to "auto"'),
        ({"num_microbatches": 1, "recompute": "none"}, 'set recompute to "auto" and set num_microbatches to "auto"'),
    ],
)
def test_a_setting_that_keeps_a_model_from_fitting_is_named(settings, advice):
    closest = search(job_on(2, memory=400, **settings))
    assert closest.excess > 0 and f"To make it fit, {advice}; or use devices" in explain_misfit(closest)


def test_when_nothing_fits_each_change_that_is_offered_is_the_smallest_that_would():
    def job(workers=2, length=1000, memory=600):
        return replace(job_on(workers, memory=memory), workload=Workload(16, length))

    message = explain_misfit(search(job()))
    # 7 layers and the head with gradients and AdamW, 6 inputs, one layer's activations and 2 buffers: 600 MB of 540.
    assert "is 57.2 MiB over on stage 1" in message
    length, workers, size = re.search(r"to (\d+) tokens; or use (\d+) workers; or .* ([\d.]+) MiB", message).groups()
    for name, enough, too_little in (
        ("length", int(length), int(length) + 128),
        ("workers", int(workers), int(workers) - 1),
        ("memory", float(size) * 2**20 / MB, 0.99 * float(size) * 2**20 / MB),
    ):
        assert search(job(**{name: enough})).excess <= 0 < search(job(**{name: too_little})).excess


def selective_transformer(layers):
    """Selectively, a layer saves 9 MB of its 20, for 1 ms."""
    profile = transformer(layers)
    selective = {"selective_saved_bytes": 9 * MB, "selective_ms": 1.0}
    return replace(profile, layers=tuple(replace(layer, **selective) for layer in profile.layers))


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_no_layer_is_recomputed_whole_until_all_on_its_rank_are_selective(schedule):
    seen = set()
    for memory in range(420, 1300, 80):
        prediction = search(job_on(4, selective_transformer(24), memory=memory, partition="even", schedule=schedule))
        own = [prediction.recomputed[stage] for stage in prediction.placement.chunks_of(0)]
        whole, selective = map(sum, zip(*own, strict=True))
        assert prediction.excess <= 0 and (not whole or whole + selective == 6)
        seen.add((bool(whole), bool(selective)))
    assert seen >= {(False, False), (False, True), (True, True)}


def test_each_level_of_recomputation_costs_what_its_layers_add_up_to():
    cost = CostTable(*[selective_transformer(12)] * 2)[range(2, 8)]
    assert len(cost.levels) == 13
    for level, (whole, selective) in enumerate(cost.levels):
        kept = [MB] * whole + [9 * MB] * selective + [20 * MB] * (6 - whole - selective)
        revived = [sum(kept[:layer]) + 20 * MB for layer in range(whole + selective)]
        assert cost.kept[level] == sum(kept) and cost.backward_start[level] == max([sum(kept), *revived])
        assert cost.recompute[level] == pytest.approx(0.01 * whole + 0.001 * selective)


def test_casts_are_kept_where_they_fit_and_paid_for_in_time_where_they_do_not():
    profile = transformer(4)
    profile = replace(profile, layers=tuple(replace(layer, cast_bytes=5 * MB, cast_ms=2) for layer in profile.layers))
    roomy = search(job_on(1, profile, memory=1000, recompute="none"))
    just_short = (roomy.fits[0].memory.total - MB) / USABLE_SHARE / MB
    tight = search(job_on(1, profile, memory=just_short, recompute="none"))
    assert tight.excess <= 0 and roomy.fits[0].memory.total - tight.fits[0].memory.total == 4 * 5 * MB
    assert tight.step_seconds - roomy.step_seconds == pytest.approx(16 * 4 * 0.002)


def test_a_plan_file_s_whole_layers_do_not_displace_the_selective_ones_that_a_batch_needs():
    assert Recomputation(1, 0).at_least(Recomputation(0, 10)) == (1, 9)
    assert Recomputation(0, 3).at_least(Recomputation(5, 11)) == (5, 11)


def test_a_layer_is_cut_in_half_only_where_that_pays():
    def modules(head_ms):
        plan = summarize(search(job_on(2, in_halves(transformer(4, head_ms)), documents=64)), "")
        return plan.stages[0].modules[-1], plan.stages[1].modules[0]

    assert modules(head_ms=20) == ("layers.2.a", "layers.2.m")  # 70 ms each
    assert modules(head_ms=0) == ("layers.1", "layers.2")


@pytest.mark.parametrize("schedule", ["zero_bubble_v", "zero_bubble_v_half"])
def test_a_v_is_cut_within_a_percent_of_the_best_of_all_cuts(schedule):
    chosen = search(job_on(2, in_halves(transformer(5, head_ms=50)), schedule=schedule, partition=(1.5, 1.5, 1, 1)))
    cuts = (cut for cut in divisions(10, 4) if not shares_a_layer(cut, chosen.placement, 2))
    best = min(replace(chosen, cut=tuple(cut)).step_seconds for cut in cuts)
    assert best <= search(replace(chosen.predictor.job, partition=None)).step_seconds <= 1.01 * best


def test_zero_bubble_fits_wherever_1f1b_does_and_defers_as_much_as_is_left():
    def planned(schedule, memory):
        return search(job_on(4, transformer(16), memory=memory, schedule=schedule, partition="even", recompute="layer"))

    least = max(fit.memory.total for fit in planned("1f1b", 1000).fits) / USABLE_SHARE / MB + 0.01
    tight, roomier, roomy = (planned("zero_bubble", memory) for memory in (least, least + 70, 1000))
    assert [[fit.most_deferred for fit in one.fits] for one in (tight, roomier, roomy)] == [
        [0, 1, 1, 0],  # the two in the middle hold no table
        [None, None, 2, 1],
        [None] * 4,
    ]
    assert tight.excess <= 0 and roomier.excess <= 0
    assert planned("1f1b", least).step_seconds >= tight.step_seconds > roomier.step_seconds > roomy.step_seconds


def test_a_layer_is_recomputed_selectively_where_that_makes_room_for_dearer_casts():
    profile = selective_transformer(4)
    profile = replace(profile, layers=tuple(replace(layer, cast_bytes=MB, cast_ms=2) for layer in profile.layers))
    just_short = (search(job_on(1, profile, memory=1000)).fits[0].memory.total - MB) / USABLE_SHARE / MB
    tight = search(job_on(1, profile, memory=just_short))
    assert tight.fits[0].keeps_casts and tight.recomputed == [Recomputation(selective=1)]
