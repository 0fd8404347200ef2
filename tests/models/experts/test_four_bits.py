"""The oracle is the unsplit model under stock PEFT, with its experts rounded by bitsandbytes' own functions."""

import json
from unittest import mock

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from bitsandbytes.nn import Params4bit
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

from hf_flashpipe.commands.merge import run_merge
from hf_flashpipe.commands.plan import run_plan
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.models.weights.quantization import bitsandbytes_config
from hf_flashpipe.runtime.layers import grouped, quantized
from hf_flashpipe.runtime.layers.quantized import dequantize, dequantize_matrices, is_4bit, quantize_like
from tests.models.weights.test_quantization import lora, nf4
from tests.observers import PeakBytes
from tests.pipelines import accelerator_for, assert_same_step
from tests.recipes.runs import read_lines, run_on
from tests.recipes.test_lora import held_out_loss
from tests.stand_in_card.faults import allow_waits
from tests.tiny import ragged_batch, relative_error, tiny_model, tiny_tokenizer

SIZES = {"num_local_experts": 6, "num_experts_per_tok": 2, "num_hidden_layers": 3}
FAMILIES = {
    "qwen3_moe": {"moe_intermediate_size": 20},
    "gpt_oss": {"intermediate_size": 32},  # whose stacks are transposed, and have biases
    "granitemoe": {},
    "mixtral": {"intermediate_size": 12, "hidden_size": 40},  # whose blocks straddle the experts
}
ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def save_tiny(folder, family="qwen3_moe"):
    tiny_model(family, **SIZES | FAMILIES[family]).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def rounded(weight, nested=True):
    return dequantize_4bit(*quantize_4bit(weight.contiguous(), quant_type="nf4", compress_statistics=nested))


def with_rounded_weights(folder, experts=True, **options):
    whole = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **options).float()
    for name, module in whole.model.named_modules():
        for attribute, weight in module.named_parameters(recurse=False):
            if (weight.ndim == 3 and experts) or (type(module) is torch.nn.Linear and attribute == "weight"):
                assert "experts" in name or weight.ndim == 2
                weight.data = rounded(weight.data)
    return whole


def adapted_step(folder, fields=ON_EXPERTS, plugin=None, stock_options=None):
    accelerator = accelerator_for(**{"num_microbatches": 3, **(plugin or {})})
    torch.manual_seed(7)
    stage = accelerator.prepare(accelerator.load_model(folder, peft_config=lora(**fields), quantization_config=nf4()))
    whole = with_rounded_weights(folder, **stock_options or {})
    torch.manual_seed(7)
    whole = get_peft_model(whole, lora(**fields))
    with mock.patch.object(grouped, "VALUES_AT_A_TIME", 3000):
        assert_same_step(stage, whole, ragged_batch())
    assert stage.num_parameters() == whole.num_parameters()
    stacks = [weight for name, weight in stage.named_parameters() if name.endswith(("gate_up_proj", "down_proj"))]
    assert stacks and all(map(is_4bit, stacks))
    return stage, whole, accelerator


def only_a_step(*args):
    adapted_step(*args)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sample(2)
def test_gradients_are_those_of_the_dequantized_model(family, ranks, tmp_path):
    ranks(2).run(only_a_step, save_tiny(tmp_path, family))


@pytest.mark.parametrize(
    ("fields", "plugin"),
    [
        ({}, {"partition": "profile", "recompute": "layer"}),
        ({"target_modules": ["v_proj"]}, {"recompute": "selective", "slice_tokens": 8}),
        (ON_EXPERTS, {"schedule": "zero_bubble", "partition": [1.5, 1.5]}),
    ],
    ids=["all-linear, profiled", "beside the experts, in slices", "zero bubble"],
)
@pytest.mark.sample(1)
def test_they_are_so_however_the_step_is_run(fields, plugin, ranks, tmp_path):
    ranks(2).run(only_a_step, save_tiny(tmp_path), fields, plugin)


def test_they_are_so_on_a_card(cards, tmp_path):
    cards.run(step_on_a_card, save_tiny(tmp_path))


def step_on_a_card(folder):
    accelerator = accelerator_for(num_microbatches=2, accelerate={"mixed_precision": "bf16"})
    stage = accelerator.load_model(folder, peft_config=lora(**ON_EXPERTS), quantization_config=nf4())
    with mock.patch.object(grouped, "VALUES_AT_A_TIME", 3000):
        accelerator.prepare(stage)(**ragged_batch((9, 5))).loss.backward()
    assert all(weight.is_cuda for weight in stage.parameters())
    assert all(weight.grad.any() for weight in stage.parameters() if weight.requires_grad)
    allow_waits("tolist at layers/grouped.py")


def store_in_mxfp4(folder):
    """As gpt-oss is published. Returns what stock transformers needs to load that."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    return {"quantization_config": Mxfp4Config(dequantize=True)}


def test_gpt_oss_goes_from_its_published_form_to_nf4(ranks, tmp_path):
    ranks(2).run(only_a_step, tmp_path, ON_EXPERTS, None, store_in_mxfp4(save_tiny(tmp_path, "gpt_oss")))


@pytest.mark.parametrize("nested", [False, True])
def test_a_stack_is_quantized_and_read_in_parts_as_bitsandbytes_does_whole(nested):
    torch.manual_seed(0)
    values, like = torch.randn(7, 90, 70), Params4bit(torch.empty(0), quant_type="nf4", compress_statistics=nested)
    with mock.patch.object(quantized, "_BLOCKS_AT_A_TIME", 100):
        stack = quantize_like(like, values, values.device)
    assert torch.equal(dequantize(stack), rounded(values, nested))
    assert torch.equal(dequantize_matrices(stack, 3, 6), rounded(values, nested)[3:6])


def memory_of_a_layer(folder, quantization):
    """What its forward keeps, and its peak, as shares of the experts' weights in float32."""
    stage = accelerator_for().load_model(folder, peft_config=lora(**ON_EXPERTS, r=1), quantization_config=quantization)
    experts = accelerator_for().prepare(stage).base_model.model.model.layers[0].mlp.experts
    hidden, chosen = torch.randn(16, 128, requires_grad=True), torch.arange(32).view(16, 2)
    weights = {weight.untyped_storage(): weight.untyped_storage().nbytes() for weight in stage.parameters()}
    held, whole = sum(weights.values()), 32 * 3 * 128 * 128 * 4
    with mock.patch.object(grouped, "VALUES_AT_A_TIME", 2**15), PeakBytes() as memory:
        memory.alive.update(weights)  # or a view of one would count as new
        output = experts(hidden, chosen, torch.ones(16, 2))
        kept = sum(memory.alive.values())
        output.sum().backward()
    return (kept - held) / whole, (memory.peak - held) / whole


@pytest.mark.parametrize("quantization", [nf4(), None], ids=["in 4 bits", "unquantized"])
def test_adapted_experts_are_never_copied_whole(quantization, ranks, tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_local_experts": 32, "num_hidden_layers": 1}
    tiny_model("qwen3_moe", **SIZES | sizes).save_pretrained(tmp_path)
    [(kept, peak)] = ranks(1).run(memory_of_a_layer, tmp_path, quantization)
    assert kept < 0.1 and peak < 0.3  # a copy of the smaller stack is a third


def merged_by_peft(folder):
    stage, whole, accelerator = adapted_step(folder / "model")
    accelerator.save_model(stage.merge_and_unload(), folder / "saved")
    saved = AutoModelForCausalLM.from_pretrained(folder / "saved").model.layers[1].mlp.experts
    expected = whole.merge_and_unload().model.layers[1].mlp.experts
    assert relative_error(saved.down_proj.float(), rounded(expected.down_proj.data)) < 1e-2


def test_peft_s_own_merge_rounds_again_and_is_saved_so_that_transformers_loads_it(ranks, tmp_path):
    save_tiny(tmp_path / "model")
    ranks(2).run(merged_by_peft, tmp_path)


def test_a_recipe_s_adapter_is_peft_s_and_merges_into_the_weights_that_it_met(ranks, tmp_path):
    settings = "quantization=nf4", "lora.r=4", "lora.target_modules=all-linear", "training.bf16=false"
    out = run_on(ranks(2), tmp_path, base := save_tiny(tmp_path / "model"), *settings)
    logged = pytest.approx(read_lines(out / "eval_metrics.jsonl")[-1]["eval_loss"], rel=1e-5)
    assert held_out_loss(PeftModel.from_pretrained(with_rounded_weights(base), out), out) == logged
    assert "flashpipe merge" in (out / "README.md").read_text()
    run_merge([str(out), str(tmp_path / "merged")])
    assert held_out_loss(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), out) == logged

    # Earlier releases left the experts whole, and their adapters don't say so.
    fields = json.loads((record := out / "base_quantization.json").read_text())
    assert fields.pop("experts")
    record.write_text(json.dumps(fields))
    run_merge([str(out), str(tmp_path / "earlier")])
    met = held_out_loss(PeftModel.from_pretrained(with_rounded_weights(base, experts=False), out), out)
    assert met != logged
    assert held_out_loss(AutoModelForCausalLM.from_pretrained(tmp_path / "earlier"), out) == pytest.approx(
        met, rel=1e-5
    )


@pytest.mark.parametrize("fields", [{"experts": False}, {"llm_int8_skip_modules": ["lm_head", "experts"]}], ids=str)
def test_experts_can_be_left_whole(fields, tmp_path):
    model = Pretrained(
        save_tiny(tmp_path), quantization_config=bitsandbytes_config(fields, torch.float32)
    ).empty_model()
    layer = model.model.layers[0]
    assert is_4bit(layer.self_attn.q_proj.weight) and not is_4bit(layer.mlp.experts.down_proj)


@pytest.mark.parametrize(("model", "workers"), [("qwen3-30b-a3b", 2), ("gpt-oss-120b", 4)])
@pytest.mark.sample(1)
def test_the_planner_fits_the_large_mixtures_on_gaming_cards(model, workers, capsys):
    flags = "--device rtx-4090 --max_length 4096 --lora --quantization nf4 --json"
    run_plan([f"configs/{model}.json", f"--workers={workers}", *flags.split()])
    stages = json.loads(capsys.readouterr().out)["stages"]
    assert len(stages) == workers and all(stage["peak_bytes"] < stage["device_bytes"] for stage in stages)
