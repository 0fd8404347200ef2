"""Stock LoRA on 8-bit weights in one process is the oracle. In training on a CPU, bitsandbytes dequantizes them."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hf_flashpipe.commands.merge import run_merge
from hf_flashpipe.commands.plan import run_plan
from hf_flashpipe.runtime.layers.quantized import is_8bit, stored_bytes
from tests.models.weights.test_quantization import WIDE, loaded, lora, stock_qlora
from tests.pipelines import accelerator_for, assert_same_step
from tests.recipes.runs import loaded_as_the_card_says, read_lines, run_on
from tests.recipes.test_lora import held_out_loss
from tests.tiny import ragged_batch, tiny_model, tiny_tokenizer

INT8 = BitsAndBytesConfig(load_in_8bit=True)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("eight bits")
    tiny_model(**WIDE).save_pretrained(root / "plain")
    tiny_tokenizer().save_pretrained(root / "plain")
    AutoModelForCausalLM.from_pretrained(root / "plain", quantization_config=INT8).save_pretrained(root / "stored")
    return root


def step(folders, source):
    options = {"dtype": torch.float32} | ({} if source == "stored" else {"quantization_config": INT8})
    folder, accelerator = folders / source.split()[0], accelerator_for(partition="profile", recompute="selective")
    whole = stock_qlora(folder, lora(), **options)
    if source == "plain and loaded whole":
        stage = stock_qlora(folder, lora(), **options)
        stage(**ragged_batch())  # which moves the scales away from their weights
    else:
        torch.manual_seed(7)
        stage = accelerator.load_model(folder, peft_config=lora(), **options)
    assert_same_step((stage := accelerator.prepare(stage)).train(), whole, ragged_batch())
    return sum(map(is_8bit, stage.parameters())), sum(map(stored_bytes, stage.parameters()))


@pytest.mark.parametrize("source", ["plain", "stored", "plain and loaded whole"])
@pytest.mark.sample(2)
def test_adapter_gradients_equal_the_stock_ones_in_the_planned_memory(source, ranks, folders, capsys):
    counts, held = zip(*ranks(2).run(step, folders, source), strict=True)
    flags = "--workers 2 --num_stages 2 --device rtx-4090 --lora 4 --quantization int8 --precision float32 --json"
    capsys.readouterr()
    run_plan([str(folders / "plain"), *flags.split()])
    planned = sum(stage["memory"]["weights"] for stage in json.loads(capsys.readouterr().out)["stages"])
    assert sum(counts) == 5 * 7 and planned == pytest.approx(sum(held), rel=0.05)  # it leaves out the rows' scales


def test_a_recipe_resumes_and_its_adapter_merges_into_the_weights_that_it_met(ranks, folders, tmp_path):
    settings = "quantization=int8", "lora.target_modules=all-linear", "training.bf16=false"
    out = run_on(ranks(2), tmp_path, folders / "plain", *settings, "training.save_steps=2")
    unbroken, logged = load_file(out / "adapter_model.safetensors"), read_lines(out / "eval_metrics.jsonl")
    run_on(ranks(2), tmp_path, folders / "plain", *settings, f"training.resume_from_checkpoint={out / 'checkpoint-2'}")
    torch.testing.assert_close(load_file(out / "adapter_model.safetensors"), unbroken, rtol=0, atol=0)

    run_merge([str(out), str(tmp_path / "merged"), "--dtype", "float32"])
    adapted = held_out_loss(loaded_as_the_card_says(out).train(), out)
    assert held_out_loss(loaded(tmp_path / "merged"), out) == pytest.approx(adapted, rel=1e-5)
    # An evaluation rounds the activations to 8 bits too.
    assert logged[-1]["eval_loss"] == pytest.approx(adapted, rel=1e-2) and adapted < logged[0]["eval_loss"] - 0.2
