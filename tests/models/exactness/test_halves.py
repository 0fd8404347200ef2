"""A cut between a layer's attention and its MLP."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from hf_flashpipe import FlashPipeError
from hf_flashpipe.models.families import Family
from tests.models.exactness.architectures import assert_saved_as_it_came, tiny_whole, train_and_save
from tests.pipelines import accelerator_for, assert_same_step
from tests.tiny import accepted, ragged_batch, tiny_model


@pytest.mark.parametrize(
    ("model_type", "first", "second"),
    [
        ("llama", "input_layernorm self_attn", "post_attention_layernorm mlp"),
        ("olmo2", "self_attn post_attention_layernorm", "mlp post_feedforward_layernorm"),
        (
            "gemma2",
            "input_layernorm self_attn post_attention_layernorm",
            "pre_feedforward_layernorm mlp post_feedforward_layernorm",
        ),
    ],
)
def test_each_norm_goes_with_its_branch(model_type, first, second):
    halves = Family.of(accepted(tiny_model(model_type))).halves[1]
    assert [" ".join(half.modules).replace("model.layers.1.", "") for half in halves] == [first, second]


@pytest.mark.parametrize("model_type", ["cohere", "gpt_neox"])  # one norm for both, and one each
def test_branches_that_run_side_by_side_stay_together(model_type):
    assert Family.of(accepted(tiny_whole(model_type))).halves == ()


def refused():
    with pytest.raises(FlashPipeError, match="can't be cut in half exactly"):
        accelerator_for(partition=[2.5, 2.5]).prepare(tiny_model("cohere"))


def test_half_of_such_a_layer_is_refused(ranks):
    ranks(2).run(refused)


@pytest.mark.parametrize(("model_type", "inputs"), [("gemma2", {}), ("qwen3_moe", {"output_router_logits": True})])
def test_a_model_cut_there_trains_exactly_and_is_saved_as_it_came(model_type, inputs, ranks, tmp_path):
    (whole := tiny_whole(model_type)).save_pretrained(tmp_path / "model")
    partition = [0.5, whole.config.num_hidden_layers - 0.5]
    ranks(2).run(train_and_save, tmp_path, {"partition": partition}, **inputs)
    assert_saved_as_it_came(tmp_path)


def adapted_and_generating(source, target):
    accelerator = accelerator_for(partition=[2.5, 2.5], num_microbatches=2)
    config = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    stage = accelerator.prepare(get_peft_model(accelerator.load_model(source), config))
    accelerator.save_model(stage, target)
    whole = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(source), target, is_trainable=True)
    stage.train().gradient_checkpointing_enable()
    held = assert_same_step(stage, whole, ragged_batch())
    prompt = {"input_ids": torch.tensor([[5, 9, 7]]), "max_new_tokens": 8, "do_sample": False}
    assert torch.equal(stage.generate(**prompt), whole.generate(**prompt))
    return {name.split(".")[5] for name in held if ".layers.2." in name}


def test_each_rank_holds_only_its_half_and_adapters_and_generation_work(ranks, checkpoints, tmp_path):
    held = ranks(2).run(adapted_and_generating, checkpoints[True], tmp_path)
    assert held == [{"input_layernorm", "self_attn"}, {"post_attention_layernorm", "mlp"}]
