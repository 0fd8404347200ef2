"""The benchmarks run and report; how fast anything is belongs to them, not here."""

import json

import pytest
import torch

from benchmarks import attention, expert_layer, finetune, planned_step, preference, schedules, training_step
from benchmarks.attention_contenders import Case
from benchmarks.measure import DEVICE, peak_bytes
from hf_flashpipe.kernels.tiles import SPECIALISED_TILES, Tiles, active_table, read_table
from hf_flashpipe.kernels.tuning.cases import KINDS
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.schedules.catalogue import SCHEDULES
from tests.kernels.reference import interpreted, needs_triton

TOY = ["--tokens", "40", "--document", "16", "--window", "9", "--heads", "2", "--key_heads", "1", "--rounds", "1"]


def test_operations_are_counted_over_visible_pairs_only():
    for kind in KINDS:
        case = Case(kind, 40, document=16, window=9)
        assert case.forward_flops() == 4 * 32 * 128 * case.square_mask().sum()


def test_peak_memory_counts_what_is_held_at_once():
    assert peak_bytes(lambda: [torch.empty(2**18, device=DEVICE).numel() for _ in range(3)]) == 2**20


@pytest.mark.exhaustive
def test_the_attention_benchmark_gives_each_contender_s_time_over_ours(tmp_path, monkeypatch):
    seconds = {"flashpipe": 2.0, "eager": 6.0, "sdpa": 1.0}
    monkeypatch.setattr(attention, "median_seconds", lambda works, _: {name: seconds[name] for name in works})
    attention.main([*TOY, "--contenders", "eager", "sdpa", "--json", str(tmp_path / "rows.json")])
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert [(row["contender"], row["time_over_ours"]) for row in rows] == [
        ("flashpipe", 1),
        ("eager", 3),
        ("sdpa", 0.5),
    ] * 7


@needs_triton
@interpreted
@pytest.mark.exhaustive
def test_each_of_our_own_kernels_is_a_contender():
    case = Case("dense", 40, heads=2, key_heads=1, dim=16)
    rows = list(attention.compare(case, ["split", "atomic", "specialised"], rounds=1))
    assert [row.get("skipped") for row in rows if "ms" not in row] == ["it is a forward alone"] and len(rows) == 8


def test_the_targets_are_judged_by_stock_sdpa_the_best_peer_and_our_best_forward():
    ratios = {"flashpipe": 1, "sdpa": 1.3, "flex": 1.1, "atomic": 1.01}
    rates = {"flashpipe": 700, "sdpa": 690, "split": 480, "specialised": 560}
    rows = [{"pass": "forward+backward", "contender": name, "time_over_ours": ratio} for name, ratio in ratios.items()]
    rows += [{"pass": "forward", "contender": name, "tflops": rate} for name, rate in rates.items()]
    rows += [{"pass": "forward+backward", "contender": "flash-attn", "skipped": "not installed"}]

    def verdicts(kind, card):
        return [(one["measured"], one["meets_target"]) for one in attention.judge(Case(kind, 8), rows, card)]

    assert verdicts("dense", "NVIDIA H100 PCIe") == [(1.3, True), (560, True)]
    assert verdicts("dense", "NVIDIA L40S") == [(1.3, True)] and verdicts("packed", "NVIDIA L40S") == [(1.1, False)]


@needs_triton
@interpreted
def test_a_sweep_writes_the_tiles_that_it_timed_fastest(tmp_path, monkeypatch):
    def fewer_warps_win(works, rounds):
        return {"": sum(tile.warps for tile in works[""].args[-1].values())}

    monkeypatch.setattr("hf_flashpipe.kernels.tuning.tile_sweep.median_seconds", fewer_warps_win)
    attention.main([*TOY, "--cases", "dense", "decode", "--dim", "16", "--sweep", str(tmp_path / "tiles.json")])
    tiles = {kernel: tile._replace(warps=4) for kernel, tile in active_table()["sm_90"][64].by_kernel().items()}
    expected = Tiles(**tiles, specialised_forward=SPECIALISED_TILES["sm_90"][0])
    assert read_table(tmp_path / "tiles.json") == {"sm_90": {64: expected}}


def test_the_training_benchmark_finds_the_same_loss_under_both_attentions(tmp_path):
    training_step.main(["--toy", "--layers", "1", "--tokens", "32", "--json", str(tmp_path / "rows.json")])
    ours, sdpa, *_ = json.loads((tmp_path / "rows.json").read_text())
    assert abs(ours["loss"] - sdpa["loss"]) < 0.01


@pytest.mark.exhaustive
def test_every_contender_in_the_race_finds_the_same_loss(checkpoints, tmp_path):
    rows = [{"question": "say " + "a" * (3 * number), "answer": "b" * (9 - number)} for number in range(4)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    options = ["--model", str(checkpoints[True]), "--rows", "4", "--rounds", "1", "--heats", "plain"]
    assert finetune.main([str(tmp_path / "rows.json"), *options, "--json", str(tmp_path / "runs.json")]) == 0
    ours, *peers = (run["losses"] for run in json.loads((tmp_path / "runs.json").read_text()))
    assert ours and peers == [pytest.approx(ours, rel=1e-4)] * 6


def test_the_schedule_benchmark_reports_every_schedule_and_says_that_it_emulates(capsys):
    schedules.main(["--stages", "2", "--microbatches", "2", "--ms", "0.1"])
    output = capsys.readouterr().out
    assert output.count("Emulated") == 2 and all(f"| {name} " in output for name in SCHEDULES)


def test_a_plan_is_emulated_and_takes_no_less_than_its_work(checkpoints, capsys):
    sizes = ["--stages", "2", "--rows", "4", "--tokens", "16", "--schedules", "zero_bubble_v", "--slowdowns", "1"]
    planned_step.main(["--model", str(checkpoints[False]), *sizes])
    assert 0 < float(capsys.readouterr().out.split("|")[-2].strip(" %")) < 100


def test_a_plan_with_slices_is_emulated_slice_by_slice(capsys):
    sizes = "--device rtx-4090 --lora 16 --stages 2 --rows 1 --tokens 2048 --schedules 1f1b --slowdowns 1"
    planned_step.main(sizes.split())
    planned, emulated = (float(cell) for cell in capsys.readouterr().out.splitlines()[-1].split("|")[3:5])
    assert emulated >= 0.9 * planned > 0


def test_peak_memory_counts_the_weights_that_are_loaded(checkpoints):
    pretrained = Pretrained(checkpoints[False])
    model = pretrained.empty_model()
    assert peak_bytes(lambda: pretrained.load_into(model, DEVICE)) >= sum(p.nbytes for p in model.parameters())


@pytest.mark.exhaustive
def test_every_contender_in_dpo_finds_the_same_gradient(checkpoints, tmp_path):
    rows = [{"question": "say " + "a" * (3 * number), "answer": "b" * (9 - number)} for number in range(4)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    options = ["--model", str(checkpoints[True]), "--pairs", "4", "--rounds", "1"]
    assert preference.main([str(tmp_path / "rows.json"), *options]) == 0


def test_the_expert_benchmark_gives_peft_its_weights_in_bfloat16():
    stock = expert_layer._layers(experts=2, rank=4)["PEFT"]
    assert {weight.dtype for weight in stock.parameters() if not weight.requires_grad} == {torch.bfloat16}
