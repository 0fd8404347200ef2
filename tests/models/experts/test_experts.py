import pytest
import torch
from accelerate.state import AcceleratorState
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Mxfp4Config

from hf_flashpipe import FlashPipeError
from hf_flashpipe.models.experts.casting import cast_experts
from hf_flashpipe.models.shape import shape_of
from hf_flashpipe.planner.estimate import Method, estimate_profile
from hf_flashpipe.planner.hardware import DEVICES
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.runtime.layers.products import WeightCasts
from tests.models.exactness.architectures import assert_saved_as_it_came, train_and_save
from tests.models.experts.test_four_bits import save_tiny, store_in_mxfp4
from tests.observers import PeakBytes
from tests.pipelines import accelerator_for, assert_same_step, stage_and_whole
from tests.recipes.runs import read_lines, run_on
from tests.tiny import (
    assert_same_weights,
    empty_model,
    ragged_batch,
    relative_error,
    tiny_config,
    tiny_model,
    tiny_tokenizer,
)

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
QWEN = {**EXPERTS, "moe_intermediate_size": 16}


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_experts_are_loaded_and_saved_under_their_stored_names(family, ranks, tmp_path):
    tiny_model(family, **EXPERTS).save_pretrained(tmp_path / "model")
    ranks(2).run(train_and_save, tmp_path, output_router_logits=True)
    assert_saved_as_it_came(tmp_path)
    assert family != "mixtral" or any("3.w2" in name for name in load_file(tmp_path / "model/model.safetensors"))


def balanced_step(plugin, checkpointing=False):
    settings = {**QWEN, "output_router_logits": True, "mlp_only_layers": [0, 1]}  # a stage may have no router
    stage, whole = stage_and_whole(accelerator_for(num_microbatches=3, **plugin), "qwen3_moe", **settings)
    if checkpointing:
        stage.train().gradient_checkpointing_enable()
    batch = ragged_batch()
    batch["attention_mask"][0, 4:7], batch["labels"][0, 4:8] = 0, -100
    assert_same_step(stage, whole, batch)
    with torch.no_grad():
        ours, expected = stage(**batch), whole(**batch)
    torch.testing.assert_close((ours.loss, ours.aux_loss), (expected.loss, expected.aux_loss))


@pytest.mark.parametrize(
    ("processes", "plugin", "checkpointing"),
    [
        (2, {"partition": [2, 3], "recompute": "stage"}, False),
        (2, {"schedule": "zero_bubble_v", "recompute": "selective"}, False),
        (3, {"num_stages": 2, "replicas": [1, 2]}, True),
    ],
    ids=str,
)
def test_the_balancing_loss_and_its_gradient_are_the_whole_batch_s(processes, plugin, checkpointing, ranks):
    ranks(processes).run(balanced_step, plugin, checkpointing)


def refused_steps():
    stage = accelerator_for(schedule="pipedream").prepare(tiny_model("mixtral", **EXPERTS))
    with pytest.raises(FlashPipeError, match=r"balancing loss .* pipedream .* output_router_logits"):
        stage(**ragged_batch(), output_router_logits=True)


def test_the_balancing_loss_is_refused_without_a_flush(ranks):
    ranks(2).run(refused_steps)


def adapted_step(folder, fields):
    def config():
        return LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False, **fields)

    accelerator = accelerator_for(num_microbatches=3, partition="profile")
    torch.manual_seed(7)
    stage = accelerator.prepare(accelerator.load_model(folder / "model", peft_config=config()))
    whole = AutoModelForCausalLM.from_pretrained(folder / "model")
    torch.manual_seed(7)
    assert_same_weights(stage, whole := get_peft_model(whole, config()), tolerance=0)
    names = assert_same_step(stage, whole, ragged_batch() | {"output_router_logits": True})
    assert any("experts" in name and "lora_B" in name for name in names)
    accelerator.save_model(stage, folder / "saved")
    saved = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder / "model"), folder / "saved")
    assert_same_weights(saved, whole, tolerance=0)


@pytest.mark.parametrize(
    "fields",
    [{"target_modules": "all-linear"}, {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}],
    ids=["all-linear", "target_parameters"],
)
def test_lora_reaches_fused_experts(fields, ranks, tmp_path):
    tiny_model("qwen3_moe", **QWEN).save_pretrained(tmp_path / "model")
    ranks(2).run(adapted_step, tmp_path, fields)


def test_a_recipe_counts_the_balancing_loss_once_in_an_update(ranks, tmp_path):
    for part in (tiny_model("mixtral", **EXPERTS), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    settings = "training.max_steps=1", "training.gradient_accumulation_steps=2", "overwrite=true", "data.eval=null"
    losses = []
    for coefficient in (0, 1):
        out = run_on(ranks(2), tmp_path, tmp_path / "model", *settings, f"router_aux_loss_coef={coefficient}")
        losses.append(read_lines(out / "metrics.jsonl")[0]["loss"])
    assert 2 <= losses[1] - losses[0] < 2.5  # even routing gives the number of experts per token


def mxfp4_step(folder):
    accelerator = accelerator_for()
    stage = accelerator.prepare(accelerator.load_model(folder / "model"))
    options = {"quantization_config": Mxfp4Config(dequantize=True), "attn_implementation": "eager"}
    whole = AutoModelForCausalLM.from_pretrained(folder / "model", **options).float()
    assert_same_step(stage, whole, ragged_batch())
    accelerator.save_model(stage, folder / "saved")
    saved = AutoModelForCausalLM.from_pretrained(folder / "saved")
    torch.testing.assert_close(saved.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_gpt_oss_is_dequantized_from_its_published_form(ranks, tmp_path):
    store_in_mxfp4(save_tiny(tmp_path / "model", "gpt_oss"))
    ranks(2).run(mxfp4_step, tmp_path)


def with_a_coefficient_of_zero(plugin):
    """Returns how often a layer ran."""
    stage, whole = stage_and_whole(
        accelerator_for(num_microbatches=3, **plugin), "mixtral", **EXPERTS | {"router_aux_loss_coef": 0.0}
    )
    batch, calls = ragged_batch() | {"output_router_logits": True}, []
    next(module for name, module in stage.named_modules() if name.endswith("q_proj")).register_forward_hook(
        lambda *_: calls.append(1)
    )
    assert_same_step(stage, whole, batch)
    runs = len(calls)
    torch.testing.assert_close(stage(**batch).aux_loss, whole(**batch).aux_loss)
    return runs


def test_a_balancing_loss_of_no_weight_is_measured_without_a_second_pass(ranks):
    assert ranks(2).run(with_a_coefficient_of_zero, {"recompute": "none"}) == [3, 3]
    assert ranks(2).run(with_a_coefficient_of_zero, {"recompute": "stage"})[0] > 3


def test_the_estimate_counts_active_experts_for_time_and_all_for_memory():
    def layer(experts, per_token):
        sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 1}
        model = empty_model(tiny_config("mixtral", **sizes, num_local_experts=experts, num_experts_per_tok=per_token))
        profile = estimate_profile(shape_of(model), Method(2, 2), DEVICES["a100-80gb"], Workload(1, 8192)).at(8192)
        assert profile.layers[0].parameter_bytes == 2 * sum(p.numel() for p in model.model.layers[0].parameters())
        return profile.layers[0]

    assert layer(16, 2).forward_ms == pytest.approx(layer(8, 2).forward_ms, rel=0.01)
    assert layer(8, 4).forward_ms == pytest.approx(2 * layer(8, 2).forward_ms, rel=0.05)


def saved_for_the_backward(in_flight):
    """By float32 experts under autocast, beside their weights."""
    experts = tiny_model("mixtral", **EXPERTS, intermediate_size=512).model.layers[0].mlp.experts
    cast_experts(experts, WeightCasts())
    hidden, chosen = torch.randn(3, 32, requires_grad=True), torch.tensor([[0, 1], [1, 2], [3, 0]])
    with PeakBytes() as memory, torch.autocast("cpu", torch.bfloat16):
        outputs = [experts(hidden, chosen, torch.ones(3, 2)) for _ in range(in_flight)]
    weights = {weight.untyped_storage() for weight in experts.parameters()}
    held = sum(size for storage, size in memory.alive.items() if storage not in weights)
    sum(outputs).sum().backward()
    return held / experts.down_proj.nbytes, experts.down_proj.grad


def test_micro_batches_in_flight_keep_no_cast_of_the_experts_of_their_own():
    (_, gradient), (held, thrice) = saved_for_the_backward(1), saved_for_the_backward(3)
    assert held < 0.5  # a cast of one matrix
    assert thrice.dtype == torch.float32 and torch.allclose(thrice, 3 * gradient)


def compiled_in_bfloat16():
    torch.compiler.reset()
    sizes, gradients = {**EXPERTS, "num_experts_per_tok": 4, "num_hidden_layers": 2}, []
    for backend in ("no", "aot_eager"):
        AcceleratorState._reset_state()
        accelerator = accelerator_for(accelerate={"mixed_precision": "bf16", "dynamo_backend": backend})
        stage = accelerator.prepare(tiny_model("mixtral", **sizes))
        stage(**ragged_batch((9, 5))).loss.backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in stage.parameters()]))
    return relative_error(*gradients)


@pytest.mark.exhaustive
def test_compiled_experts_follow_autocast_too(ranks):
    assert max(ranks(2).run(compiled_in_bfloat16)) < 0.02
