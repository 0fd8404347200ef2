import json

import pytest

from hf_flashpipe import FlashPipeError
from hf_flashpipe.planner.plan import Plan, StagePlan

# Users keep these files: this text must open in every later release.
VERSION_1 = """{"format_version": 1, "step_seconds": 4.5, "stages": [
    {"modules": ["model.embed_tokens", "model.layers.0"], "replicas": 1, "seconds": 0.5, "peak_bytes": null},
    {"modules": ["model.layers.1", "model.norm", "lm_head"], "replicas": 1, "seconds": null, "peak_bytes": null}]}"""

VERSION_1_IN_FULL = """{"format_version": 1, "step_seconds": 4.5, "schedule": "gpipe", "num_microbatches": 4,
    "batches": 2, "recompute": "auto", "bubble": 0.1, "basis": "estimate", "hidden_size": 8, "vocab_size": 9,
    "workload": {"documents": 4, "document_length": 5, "labelled_share": 1, "longest_document": 7,
        "optimizer_states": 2},
    "even_split": {"stages": 2, "recompute": "layer", "step_seconds": 6, "bubble": 0.2, "fits": true},
    "data_parallel": null, "traffic": {"pipeline": 1, "ddp": 2, "fsdp": 3},
    "stages": [{"modules": ["a"], "replicas": 2, "seconds": 1, "peak_bytes": 21, "recomputed_layers": 1,
        "memory": {"weights": 1, "gradients": 2, "optimizer": 3, "stashed": 4, "activations": 5, "working": 6},
        "device_bytes": 30}]}"""


def test_a_version_1_plan_with_every_key_is_saved_as_it_was_read(tmp_path):
    (tmp_path / "old.json").write_text(VERSION_1_IN_FULL)
    Plan.load(tmp_path / "old.json").save(tmp_path / "new.json")
    assert json.loads((tmp_path / "new.json").read_text()) == json.loads(VERSION_1_IN_FULL)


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
        ('{"stages": [{"modules": ["a"], "replicas": 0}]}', r"stages\[0\].replicas is 0"),
        ('{"stages": [{"modules": ["a"]}], "schedule": "fast"}', 'schedule is "fast". It must be one of: 1f1b'),
        ('{"stages": [{"modules": ["a"]}], "batches": 2}', "batches is 2"),
        ('{"format_version": 2}', "format_version 2.*Upgrade"),
    ],
)
def test_a_malformed_plan_is_refused(text, message, tmp_path):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(FlashPipeError, match=message):
        Plan.load(tmp_path / "plan.json")
