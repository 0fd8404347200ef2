import json
from pathlib import Path

import pytest

from hf_flashpipe.cli import main
from hf_flashpipe.planner.hardware import DEVICES, GIB, USABLE_SHARE

LLAMA = str(Path(__file__).parents[2] / "configs" / "llama-3-8b.json")
EIGHT = f"{LLAMA} --workers 8 --device a100-40gb --max_length 4096 --num_stages 8"


@pytest.fixture
def plan(capsys, tmp_path, monkeypatch):
    """Runs `flashpipe plan` in a folder that holds `profile.json`, and returns its status and what it printed."""
    monkeypatch.chdir(tmp_path)
    sizes = {"output_bytes": 1000, "parameter_bytes": 10**6}
    layers = [
        {"name": f"l{n}", "forward_ms": ms, "backward_ms": 2 * ms, **sizes} for n, ms in enumerate([4, 1, 1, 1, 1])
    ]
    Path("profile.json").write_text(json.dumps({"layers": layers}))

    def run(flags):
        try:
            status = main(["plan", *flags.split()])
        except SystemExit as exit:
            status = exit.code
        output = capsys.readouterr()
        return status, output.err if status else output.out

    return run


def test_llama_3_8b_is_counted_whole_and_fits_eight_cards(plan):
    stages = json.loads(plan(f"{EIGHT} --json")[1])["stages"]
    layers = [f"model.layers.{index}" for index in range(32)]
    assert [name for stage in stages for name in stage["modules"]] == [
        "model.embed_tokens",
        *layers,
        "model.norm",
        "lm_head",
    ]
    assert sum(stage["memory"]["weights"] for stage in stages) == 4 * 8_030_261_248
    assert all(0 < stage["peak_bytes"] <= USABLE_SHARE * 39.5 * GIB and stage["seconds"] > 0 for stage in stages)


def test_the_report_is_labelled_an_estimate_and_compares_the_plan(plan):
    status, report = plan(f"{EIGHT} --plot plan.png")
    assert status == 0 and Path("plan.png").read_bytes().startswith(b"\x89PNG")
    for expected in ("An estimate", "of 39.5 GiB", "even split into 8, every layer checkpointed", "DDP", "FSDP"):
        assert expected in report


def test_a_device_and_a_link_of_your_own_are_taken(plan):
    preset = DEVICES["a100-40gb"]
    halved = {name: getattr(preset, name) / 2 for name in ("bf16_flops", "float32_flops", "memory_bandwidth")}
    Path("card.json").write_text(json.dumps({"memory_bytes": preset.memory_bytes, **halved}))
    Path("link.json").write_text('{"bandwidth": 1e8}')
    stock, card, link = (
        json.loads(plan(f"{EIGHT} --json {flags}")[1])["step_seconds"]
        for flags in ("", "--device card.json", "--link link.json")
    )
    assert card == pytest.approx(2 * stock, rel=0.05) and link > 2 * stock


def test_a_profile_file_is_cut_where_its_slowest_stage_is_fastest(plan):
    stages = json.loads(plan("--profile profile.json --workers 2 --num_stages 2 --bandwidth 1e9 --json")[1])["stages"]
    assert [stage["modules"] for stage in stages] == [["l0"], ["l1", "l2", "l3", "l4"]]
    assert [stage["seconds"] for stage in stages] == [0.012, 0.012]


def test_fixed_equal_replicas_take_a_batch_each_and_chosen_ones_share_one(plan):
    common = f"{LLAMA} --workers 4 --device a100-80gb --lora --num_stages 2 --batch_size 8 --json --replicas"
    assert [json.loads(plan(f"{common} {replicas}")[1])["batches"] for replicas in ("equal", "2,2", "auto")] == [
        2,
        2,
        1,
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{LLAMA} --workers 2 --device rtx-4090", "or train LoRA adapters"),
        (f"{LLAMA} --workers 2", "needs --device"),
        (f"{LLAMA} --workers 0 --device l40s", "--workers: it is 0. It must be a positive whole number"),
        (f"{LLAMA} --workers 2 --device l40s --partition 9,x", "it is 9,x. It must be a list of positive whole"),
        (f"{LLAMA} --workers 2 --device l40s --labelled_share 2", "above 0 and up to 1"),
        (f"{LLAMA} --workers 2 --device v100", "There is no device v100. Use one of a100-40gb"),
        (f"{LLAMA} --workers 2 --device profile.json", "profile.json is not a device file"),
        (f"{LLAMA} --workers 2 --device l40s --num_stages 3", "--num_stages is 3, but --workers is 2"),
        (f"{LLAMA} --workers 2 --device l40s --replicas 2,1", "--replicas adds up to 3"),
        (f"{LLAMA} --workers 2 --device l40s --partition 9,9", "add up to 32"),
        (f"{LLAMA} --workers 2 --device l40s --vertical_sync", "belongs to the pipedream schedule"),
        (f"{EIGHT} --plot missing/plan.png", "Can't write the plot"),
        ("profile.json --workers 2 --device l40s", "profile.json is a model (model_type None)"),
        ("--profile missing.json --workers 2", "missing.json is not a profile file"),
        ("--profile profile.json --workers 2 --lora", "--lora can't change a --profile"),
        ("--profile profile.json --workers 2 --max_length 9", "has no `tokens`"),
        ("--profile profile.json --workers 2 --bandwidth -1", "it is -1. It must be a number above 0"),
        ("--profile profile.json --workers 8 --num_stages 8", "only 5 layers"),
        ("--profile profile.json --workers 2 --memory 1e6", "Nothing fits"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_the_cause(flags, message, plan):
    status, error = plan(flags)
    assert status != 0 and message in error


def test_selective_recomputation_is_refused_for_a_profile_that_does_not_know_it(tmp_path, capsys):
    layer = {"name": "a", "forward_ms": 1, "backward_ms": 2, "output_bytes": 10, "parameter_bytes": 10}
    (tmp_path / "profile.json").write_text(json.dumps({"layers": [layer]}))
    flags = ["--profile", str(tmp_path / "profile.json"), "--workers", "1", "--recompute", "selective"]
    assert main(["plan", *flags]) == 1 and "selective_saved_bytes" in capsys.readouterr().err
