import itertools
import random

import pytest

from hf_flashpipe.planner.partition import balanced_partition, even_partition
from hf_flashpipe.planner.profile import Profile, Timing


def cut(profile, stages, recompute="none"):
    return balanced_partition(len(profile.layers), stages, lambda _, span: profile.stage_seconds(span, recompute))


@pytest.mark.parametrize("recompute", ["none", "layer", "stage"])
def test_the_cut_equals_brute_force(recompute):
    draw = random.Random(0)
    for _ in range(100):
        layers = draw.randint(1, 9)
        stages = draw.randint(1, layers)
        embedding, head, *timings = (Timing(draw.uniform(0, 3), draw.uniform(0, 9)) for _ in range(layers + 2))
        profile = Profile(embedding, tuple(timings), head)
        best = min(
            max(profile.stage_seconds(range(*ends), recompute) for ends in itertools.pairwise([0, *cuts, layers]))
            for cuts in itertools.combinations(range(1, layers), stages - 1)
        )
        spans = cut(profile, stages, recompute)
        assert len(spans) == stages and all(spans) and [*itertools.chain(*spans)] == [*range(layers)]
        assert max(profile.stage_seconds(span, recompute) for span in spans) == best


@pytest.mark.parametrize(("recompute", "expected"), [("none", [19, 11]), ("layer", [18, 12]), ("stage", [16, 14])])
def test_a_head_worth_eight_layers_takes_layers_off_the_last_stage(recompute, expected):
    profile = Profile(Timing(0, 0), (Timing(1, 2),) * 30, Timing(8, 16))
    assert [len(span) for span in cut(profile, 2, recompute)] == expected


def test_the_other_stages_stay_even_when_the_head_sets_the_pace():
    profile = Profile(Timing(0, 0), (Timing(1, 2),) * 10, Timing(100, 200))
    assert [len(span) for span in cut(profile, 4)] == [3, 3, 3, 1]


def test_an_even_cut_spares_the_last_stage():
    assert even_partition(8, 3) == [range(3), range(3, 6), range(6, 8)]
