import math
import random
from dataclasses import replace

import pytest

from benchmarks.plan_search import pipedream_partitioner
from hf_flashpipe.planner.cuts.partition import even_partition
from hf_flashpipe.planner.hardware import Cluster, Link
from hf_flashpipe.planner.job import Job, Option
from hf_flashpipe.planner.prediction import Predictor
from hf_flashpipe.planner.profile import Layer, Profile
from hf_flashpipe.planner.search import partitioner
from hf_flashpipe.schedules.catalogue import SCHEDULES
from tests.planner.jobs import MB, divisions


def random_profile(draw, layers):
    def layer(index):
        output, weights, saved = (draw.randint(1, most) * MB for most in (9, 30, 60))
        return Layer(str(index), draw.uniform(1, 9), draw.uniform(1, 20), output, weights, saved_bytes=saved)

    return Profile(tuple(map(layer, range(layers))))


def brute_force(pace, layers, workers, stages=None):
    return min(
        max(map(pace, cut, shares))
        for count in ([stages] if stages else range(1, min(layers, workers) + 1))
        for cut in divisions(layers, count)
        for shares in divisions(workers, count)
    )


def test_the_search_equals_brute_force_with_replicas_memory_limits_nodes_and_unequal_devices():
    draw, outcomes = random.Random(0), []
    for _ in range(300):
        layers, workers = draw.randint(1, 7), draw.randint(1, 6)
        fast = random_profile(draw, layers)
        slow = Profile(tuple(replace(layer, backward_ms=2 * layer.backward_ms) for layer in fast.layers))
        links = Cluster.uniform(
            fast, workers, None, Link(1e10), (draw.randint(1, 3), Link(draw.choice([2e8, 2e9])))
        ).links
        profiles = tuple(draw.choice([fast, fast, slow]) for _ in range(workers))
        memory = tuple(draw.choice([250, 400, 900]) * MB for _ in range(workers))
        stages = draw.choice([None, draw.randint(1, min(layers, workers))])
        option = Option(SCHEDULES["1f1b"], None, draw.randint(1, 24), draw.choice(["auto", "auto", "none", "stage"]))
        predictor = Predictor(Job(Cluster(profiles, memory, links), None, num_stages=stages), option)

        found, expected = partitioner(predictor).best(), brute_force(predictor.pace, layers, workers, stages)
        assert (found.slowest if found else math.inf) == expected
        if found:
            prediction = predictor.predict(found.replicas, found.spans)
            assert sum(found.replicas) == workers and [index for span in found.spans for index in span] == [
                *range(layers)
            ]
            assert prediction.excess <= 0
            outcomes += ["unequal"] * (len(set(found.replicas)) > 1) + ["recomputes"] * any(prediction.levels)
        else:
            outcomes.append("no fit")
    assert all(outcomes.count(outcome) > 20 for outcome in ("unequal", "recomputes", "no fit"))


def test_it_equals_brute_force_under_pipedreams_cost_model_too():
    draw = random.Random(1)
    for _ in range(100):
        layers, workers = draw.randint(1, 7), draw.randint(1, 7)
        search = pipedream_partitioner(random_profile(draw, layers), workers, draw.choice([1e8, 1e9, 1e10]))
        assert search.best().slowest == brute_force(search.pace, layers, workers)


def test_the_other_stages_stay_even_when_one_layer_sets_the_pace():
    layers = [Layer("", 1, 2, 0, 0)] * 9 + [Layer("", 100, 200, 0, 0)]
    for order, expected in ((1, [3, 3, 3, 1]), (-1, [1, 3, 3, 3])):
        search = replace(pipedream_partitioner(Profile(tuple(layers[::order])), 4, 1e9), replicas=[1] * 4)
        assert [len(span) for span in search.best().spans] == expected


def test_in_granules_every_worker_is_still_used():
    search = replace(pipedream_partitioner(random_profile(random.Random(2), 9), 21, 1e9), granule=4)
    *others, last = search.best().replicas
    assert others and all(count % 4 == 0 for count in others) and sum(others) + last == 21


def test_a_bound_that_cannot_be_met_gives_nothing():
    search = pipedream_partitioner(random_profile(random.Random(3), 6), 3, 1e9)
    best = search.best()
    assert search.best(below=best.slowest * 0.999) is None
    assert search.best(below=best.slowest).slowest == pytest.approx(best.slowest)


def test_an_even_cut_spares_the_last_stage():
    assert even_partition(8, 3) == [range(3), range(3, 6), range(6, 8)]
