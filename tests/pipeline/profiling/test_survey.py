import os
from unittest import mock

import pytest
import torch

from hf_flashpipe.distributed.ranks import own_rank
from hf_flashpipe.pipeline.profiling.survey import survey, survey_file
from hf_flashpipe.planner.profile import Layer, Profile
from tests.pipelines import accelerator_for


def one_layer(milliseconds):
    return Profile((Layer("a", milliseconds[own_rank()], 0, 1, 1),))


def surveyed(measure, subject=None, confirm=lambda _: True):
    cpu = torch.device("cpu")
    cluster = survey(measure, lambda: [1] * 3, cpu, subject and survey_file(subject, cpu), confirm)
    return [profile.layers[0].forward_ms for profile in cluster.profiles], cluster.links


def placed(places):
    return mock.patch("hf_flashpipe.pipeline.profiling.survey.locate_device", lambda _: places[own_rank()])


def pooled(places, measurements):
    accelerator_for()  # which joins the processes
    profiles = map(one_layer, measurements)
    with placed(places):
        times, _ = surveyed(lambda: next(profiles))
    assert not list(profiles)
    return times


@pytest.mark.parametrize(
    ("places", "measurements", "times"),
    [
        pytest.param("abc", [[10, 11, 12]], [11, 11, 11], id="noise"),
        pytest.param("abc", [[10, 11, 20], [10, 11, 21]], [10.5, 10.5, 20], id="a slow device"),
        pytest.param("abc", [[10, 11, 20], [30, 11, 12]], [11, 11, 11], id="slow spells"),
        pytest.param("aaa", [[10, 12, 20]], [14, 14, 14], id="one shared device"),
        pytest.param("aba", [[10, 30, 20]] * 2, [15, 30, 15], id="a shared device and a slow one"),
    ],
)
def test_like_devices_are_unequal_only_if_they_are_apart_and_differ_twice(places, measurements, times, ranks):
    assert ranks(3).run(pooled, places, measurements) == [times] * 3


def surveys(folder):
    measured = []

    def measure():
        measured.append(True)
        return one_layer([10, 11, 12])

    def times(subject):
        return surveyed(measure, subject)

    accelerator = accelerator_for()
    with mock.patch.dict(os.environ, FLASHPIPE_CACHE=str(folder)):
        first = times("model")
        assert times("model") == first and len(measured) == 1
        times("another model")
        with mock.patch.dict(os.environ, {"FLASHPIPE_BACKEND": "torch"} if own_rank() == 2 else {}):
            times("model")
        assert len(measured) == 3
        if accelerator.is_main_process:
            for path in folder.iterdir():
                path.write_text("{")
        assert times("model")[0] == first[0] and len(measured) == 4
        surveyed(measure, "model", confirm=lambda _: own_rank() != 1)
        assert len(measured) == 5
    return first


def test_a_survey_is_kept_until_something_that_it_depends_on_changes_or_a_rank_belies_it(ranks, tmp_path):
    (times, links), *others = ranks(3).run(surveys, tmp_path)
    assert times == [11] * 3 and others == [(times, links)] * 2
    assert len(links) == 2 and all(link.bandwidth > 0 and link.latency > 0 for link in links)
