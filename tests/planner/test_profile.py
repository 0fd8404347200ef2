import json
import re
from dataclasses import replace

import pytest

from hf_flashpipe import FlashPipeError
from hf_flashpipe.planner.profile import Layer, Profile
from hf_flashpipe.planner.stored import to_json

LEAST = {"name": "conv", "forward_ms": 2, "backward_ms": 4.5, "output_bytes": 100, "parameter_bytes": 1e3}
# Users keep these files: this text must open in every later release.
VERSION_1 = """{"format_version": 1, "tokens": 100, "tied": false, "cast_ratio": 0.5, "embedding": [], "head": [],
    "layers": [{"name": "a", "forward_ms": 3, "backward_ms": 6, "output_bytes": 10, "parameter_bytes": 80,
        "trainable_bytes": 8, "weight_backward_ms": 2, "recompute_ms": 2, "update_ms": 1, "saved_bytes": 50,
        "put_off_bytes": 30, "working_bytes": 1000, "chunk_tokens": 400}],
    "longer": [{"tokens": 300, "layers": [{"name": "a", "forward_ms": 7, "backward_ms": 14, "output_bytes": 30,
        "parameter_bytes": 80, "trainable_bytes": 8, "weight_backward_ms": 6, "recompute_ms": 4, "update_ms": 1,
        "saved_bytes": 150, "put_off_bytes": 90, "working_bytes": 3000, "chunk_tokens": 400}]}]}"""


def load(content, folder):
    (folder / "profile.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return Profile.load(folder / "profile.json")


def test_a_profile_with_only_the_required_keys_opens(tmp_path):
    assert load({"layers": [LEAST]}, tmp_path) == Profile((Layer("conv", 2.0, 4.5, 100, 1000),))


def test_a_version_1_profile_opens_and_survives_a_round_trip(tmp_path):
    profile = load(VERSION_1, tmp_path)
    assert profile.longer[0].layers[0].deferred_bytes == 90 and load(to_json(profile), tmp_path) == profile


def test_costs_follow_the_line_through_two_lengths_but_a_chunked_loss_stops_growing(tmp_path):
    profile = load(VERSION_1, tmp_path)
    assert profile.at(200).layers == (Layer("a", 5, 10, 20, 80, 8, 4, 3, 1, 100, 60, 2000, 400),)
    assert profile.at(1200).layers == (Layer("a", 25, 50, 120, 80, 8, 24, 13, 1, 600, 360, 4000, 400),)
    assert replace(profile, longer=()).at(50).layers[0].forward_ms == 1.5


def test_noise_never_makes_a_longer_micro_batch_cheaper():
    short, long = (Profile((Layer("a", time, 1, 1, 1),), tokens=tokens) for time, tokens in ((5, 100), (4, 200)))
    assert replace(short, longer=(long,)).at(9000).layers[0].forward_ms == 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is not a profile file"),
        ([], "must be an object"),
        ({}, "lacks 'layers'"),
        ({"layers": []}, "layers is empty"),
        ({"layers": {}}, "layers is {}. It must be a list"),
        ({"layers": [LEAST, {"name": "x"}]}, "lacks 'layers[1].forward_ms'"),
        ({"layers": [LEAST | {"forward_ms": -1}]}, "layers[0].forward_ms is -1"),
        ({"layers": [LEAST | {"backward_ms": float("nan")}]}, "layers[0].backward_ms is NaN"),
        ({"layers": [LEAST | {"output_bytes": "9"}]}, 'layers[0].output_bytes is "9"'),
        ({"layers": [LEAST | {"output_bytes": None}]}, "layers[0].output_bytes is null"),
        ({"layers": [LEAST | {"parameter_bytes": 0.5}]}, "layers[0].parameter_bytes is 0.5"),
        ({"layers": [LEAST | {"saved_byte": 1}]}, "Did you mean layers[0].saved_bytes?"),
        ({"layers": [LEAST | {"weight_backward_ms": 5}]}, "layers[0].weight_backward_ms is 5"),
        ({"layers": [LEAST], "tokens": 9, "longer": [{"layers": [LEAST], "tokens": 9}]}, "longer[0].tokens"),
        ({"layers": [LEAST], "tokens": 9, "longer": [{"layers": [LEAST] * 2, "tokens": 20}]}, "longer[0].layers"),
        ({"layers": [LEAST], "format_version": 2}, "format_version 2"),
    ],
)
def test_a_malformed_profile_is_refused_with_the_field_named(content, message, tmp_path):
    with pytest.raises(FlashPipeError, match=re.escape(message)):
        load(content, tmp_path)
