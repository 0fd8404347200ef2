import pytest

from hf_flashpipe import FlashPipeError
from hf_flashpipe.planner.plan import Plan, StagePlan

# Users keep these files: this text must open in every later release.
VERSION_1 = """{"format_version": 1, "step_seconds": 4.5, "stages": [
    {"modules": ["model.embed_tokens", "model.layers.0"], "replicas": 1, "seconds": 0.5, "peak_bytes": null},
    {"modules": ["model.layers.1", "model.norm", "lm_head"], "replicas": 1, "seconds": null, "peak_bytes": null}]}"""


def test_a_version_1_plan_opens_whole_and_survives_a_round_trip(tmp_path):
    first = StagePlan(("model.embed_tokens", "model.layers.0"), seconds=0.5)
    expected = Plan((first, StagePlan(("model.layers.1", "model.norm", "lm_head"))), step_seconds=4.5)
    (tmp_path / "old.json").write_text(VERSION_1)
    expected.save(tmp_path / "new.json")
    assert Plan.load(tmp_path / "old.json") == Plan.load(tmp_path / "new.json") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not a plan file"),
        ("[]", "not a plan file"),
        ('{"format_version": 1}', "lacks 'stages'"),
        ('{"format_version": 2}', "format_version 2.*Upgrade"),
    ],
)
def test_a_malformed_plan_is_refused(text, message, tmp_path):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(FlashPipeError, match=message):
        Plan.load(tmp_path / "plan.json")
