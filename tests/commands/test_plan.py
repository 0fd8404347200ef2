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
    names = [name.removesuffix(".mlp") for stage in stages for name in stage["modules"] if "self_attn" not in name]
    assert names == ["model.embed_tokens", *(f"model.layers.{index}" for index in range(32)), "model.norm", "lm_head"]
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
        (f"{EIGHT} --lora --whole_experts", "--whole_experts needs --quantization"),
        (f"{EIGHT} --pictures 1", "takes no pictures: it has no vision tower"),
        (f"{EIGHT} --plot missing/plan.png", "Can't write the plot"),
        (f"{LLAMA} --workers 1000000 --device l40s", "--workers is 1,000,000, which is above the limit"),
        (f"{EIGHT} --batch_size 1000000000", "--batch_size is 1,000,000,000, which is above the limit"),
        ("profile.json --workers 2 --device l40s", "profile.json has no model_type"),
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


def test_a_recipe_gives_the_plan_of_its_flags_and_the_time_of_its_run(plan):
    recipe = {"model": str(LLAMA), "data": {"train": "absent.jsonl", "max_length": 1024}, "lora": {"r": 8}}
    recipe["training"] = {"output_dir": "out", "per_device_train_batch_size": 4, "max_steps": 900}
    Path("recipe.yaml").write_text(json.dumps(recipe))
    flags = f"{LLAMA} --workers 2 --num_stages 2 --max_length 1024 --batch_size 8 --lora 8"
    given = "recipe.yaml training.per_device_train_batch_size=8 --device rtx-5090"
    found = json.loads(plan(f"{given} --json")[1])
    assert found == json.loads(plan(f"{flags} --device rtx-5090 --json")[1])
    seconds = found["step_seconds"]
    expected = (
        f"{8192 / seconds:,.0f} tokens a second. The whole run of 900 updates would take about {15 * seconds:.1f} min"
    )
    assert expected in plan(given)[1]


def test_a_recipe_s_data_gives_the_lengths_and_the_steps(plan, checkpoints):
    Path("rows.txt").write_text("ab\n" * 9 + "abcdefghijkl\n")
    training = "{output_dir: out, per_device_train_batch_size: 4, num_train_epochs: 2}"
    Path("recipe.yaml").write_text(f"model: {checkpoints[True]}\ndata: {{train: rows.txt}}\ntraining: {training}")
    workload = json.loads(plan("recipe.yaml --device h200 --json")[1])["workload"]
    assert (workload["document_length"], workload["longest_document"], workload["labelled_share"]) == (5, 14, 0.8)
    assert "run of 6 updates" in plan("recipe.yaml --device a6000")[1]


@pytest.mark.parametrize(
    ("cards", "most_idle", "gain"), [("8 --device a100-40gb", 0.12, 1.65), ("4 --device a100", 0.04, 1.4)]
)
@pytest.mark.sample(1)
def test_llama_3_8b_keeps_its_cards_busy(cards, most_idle, gain, plan):
    flags = f"--workers {cards} --num_stages {cards[0]} --max_length 4096 --batch_size 64 --schedule auto --json"
    found = json.loads(plan(f"{LLAMA} {flags}")[1])
    assert found["bubble"] < most_idle and found["even_split"]["step_seconds"] > gain * found["step_seconds"]


def test_llama_3_8b_fits_four_small_cards_in_fewer_bits_and_the_advice_says_so_first(plan):
    small = f"{LLAMA} --workers 4 --device rtx-4090 --max_length 2048"
    status, advice = plan(small)
    assert status == 1 and advice.index("--optim adamw_8bit") < advice.index("workers;") < advice.index("LoRA")
    stages = json.loads(plan(f"{small} --num_stages 4 --dtype bfloat16 --optim adamw_8bit --json")[1])["stages"]
    weights, states = (sum(stage["memory"][part] for stage in stages) for part in ("weights", "optimizer"))
    embedding, every = 128256 * 4096, 8_030_261_248  # the Trainer keeps the embedding's states in float32
    assert weights == 2 * every and states == pytest.approx(8 * embedding + 2 * (1 + 4 / 256) * (every - embedding))


def test_replicas_are_planned_with_their_share_of_the_optimizer(plan):
    def states(flags):
        found = json.loads(plan(f"{LLAMA} --workers 8 --device h200 --num_stages 2 --partition even --json {flags}")[1])
        return found["stages"][1]["memory"]["optimizer"], found["stages"][1]["memory"]["weights"]

    for flags, copies in (("", 2 / 4), ("--no-shard_optimizer", 2), ("--gradient_accumulation", 1 + 2 / 4)):
        optimizer, weights = states(f"--replicas equal {flags}")
        assert optimizer == pytest.approx(copies * weights)


LONG = f"{LLAMA} --workers 4 --num_stages 4 --device rtx-4090 --lora"


@pytest.mark.parametrize(("rows", "tokens", "idle"), [(1, 131072, 0.15), (4, 4096, 0.22)])
def test_long_rows_fit_and_fill_four_small_cards(rows, tokens, idle, plan):
    found = json.loads(plan(f"{LONG} --batch_size {rows} --max_length {tokens} --json")[1])
    assert found["bubble"] <= idle and found["num_microbatches"] >= rows * tokens / found["slice_tokens"] > rows
    assert all(stage["peak_bytes"] <= USABLE_SHARE * stage["device_bytes"] for stage in found["stages"])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--batch_size 16 --max_length 1024", "micro-batches 16, recompute auto"),
        ("--batch_size 1 --max_length 8192 --slice_tokens none", "micro-batches 1, recompute auto"),
        ("--batch_size 1 --max_length 8192 --slice_tokens 3000", "micro-batches 3, slices of up to 3,000 tokens"),
        ("--slice_tokens 0", "must be a positive whole number. Or give auto or none"),
        ("--slice_tokens 512 --schedule pipedream", "slices need a flush"),
        ("--slice_tokens 1 --max_length 1000000", "more than the limit of 16,384 slices"),
    ],
)
def test_slice_tokens_is_followed_or_refused(flags, expected, plan):
    assert expected in plan(f"{LONG} {flags}")[1]


def test_slices_are_refused_for_a_profile_that_cannot_price_them(plan):
    assert "needs `slicer` and `tokens`" in plan("--profile profile.json --workers 2 --slice_tokens 64")[1]
