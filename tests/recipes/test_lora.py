import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_flashpipe import FlashPipeError
from hf_flashpipe.models.weights.adapters import add_adapters
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.schedules.catalogue import SCHEDULES
from tests.pipelines import accelerator_for, assert_same_step
from tests.recipes.runs import read_lines, recipe_in, run_on
from tests.sweeps import sampled
from tests.tiny import LAYERS, VOCABULARY, assert_same_weights, ragged_batch, tiny_config


def adapt_a_stage(source, fields):
    def config():
        return LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False, **fields)

    accelerator = accelerator_for()
    stage = accelerator.prepare(add_adapters(accelerator.load_model(source), config(), seed=7))
    whole = AutoModelForCausalLM.from_pretrained(source)
    torch.manual_seed(7)
    whole = get_peft_model(whole, config())
    assert stage.peft_config == whole.peft_config
    assert_same_weights(stage, whole, tolerance=0)
    return assert_same_step(stage, whole, ragged_batch()), set(dict(whole.named_parameters()))


@pytest.mark.parametrize(
    ("tied", "fields"),
    [
        (False, {"target_modules": "all-linear", "use_dora": True}),
        (False, {"layers_to_transform": [2]}),
        (False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (False, {"trainable_token_indices": {"embed_tokens": [*range(5, 15)], "lm_head": [5, 6]}}),
        (True, {"trainable_token_indices": [5, 6]}),
    ],
    ids=str,
)
def test_stages_get_the_adapters_and_gradients_of_the_whole_model(tied, fields, ranks, checkpoints):
    held, expected = zip(*ranks(3).run(adapt_a_stage, checkpoints[tied], fields), strict=True)
    assert set.union(*held) == expected[0]


def held_out_loss(model, folder):
    ids = AutoTokenizer.from_pretrained(folder)([f"say {digit}\ngood</s>" for digit in range(8)], return_tensors="pt")
    return model(ids.input_ids, labels=ids.input_ids.index_fill(1, torch.arange(7), -100)).loss.item()


@pytest.mark.parametrize(("schedule",), sampled([(name,) for name in SCHEDULES], [("zero_bubble_v",), ("pipedream",)]))
def test_every_schedule_saves_an_adapter_of_all_layers_that_plain_peft_loads(schedule, ranks, checkpoints, tmp_path):
    out = run_on(ranks(2), tmp_path, checkpoints[True], "lora.r=4", f"flashpipe.schedule={schedule}")
    adapter = load_file(out / "adapter_model.safetensors")
    assert len(adapter) == LAYERS * 4 and all(
        tensor.any() and tensor.dtype == torch.float32 for tensor in adapter.values()
    )
    before, after = (line["eval_loss"] for line in read_lines(out / "eval_metrics.jsonl"))
    assert after < before - 0.2
    # bfloat16 keeps three digits.
    assert held_out_loss(AutoPeftModelForCausalLM.from_pretrained(out), out) == pytest.approx(after, rel=1e-2)


@pytest.mark.parametrize(
    ("tied", "override", "dtype", "tolerance"),
    [
        (True, "lora.trainable_token_indices=[2]", torch.bfloat16, 1e-2),
        (False, "lora.modules_to_save=[lm_head]", torch.bfloat16, 1e-2),
        (True, "lora={merge: true, modules_to_save: [embed_tokens], ensure_weight_tying: true}", torch.bfloat16, 1e-2),
        (True, "lora.modules_to_save=[lm_head]", torch.bfloat16, 1e-2),
        (True, "lora.target_modules=[embed_tokens]", torch.bfloat16, 1e-2),
        (True, "training.bf16=false", torch.float32, 1e-5),
    ],
)
@pytest.mark.sample(2)
def test_a_merged_model_loads_without_peft(tied, override, dtype, tolerance, ranks, checkpoints, tmp_path):
    out = run_on(ranks(2), tmp_path, checkpoints[tied], "lora.merge=true", override)
    merged = AutoModelForCausalLM.from_pretrained(out, dtype="auto")
    assert {parameter.dtype for parameter in merged.parameters()} == {dtype} and not hasattr(merged, "peft_config")
    parts_the_tie = "[lm_head]" in override or "target_modules" in override
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == (tied and not parts_the_tie)
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(checkpoints[tied]), out / "adapter")
    logged = read_lines(out / "eval_metrics.jsonl")[-1]["eval_loss"]
    assert [held_out_loss(model, out) for model in (merged, adapted)] == pytest.approx([logged] * 2, rel=tolerance)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("target_modules=[q_proj, v_porj]", "target_modules has 'v_porj'.* v_proj, o_proj"),
        ("target_modules=q_proj,v_proj", "Give a list in brackets"),
        ("target_modules=[mlp]", "can't add these adapters"),
        ("modules_to_save=[embed_token]", "modules_to_save has 'embed_token'"),
        ("exclude_modules=[qproj]", "exclude_modules has 'qproj'"),
        ("target_parameters=[experts.down_proj]", "target_parameters has"),
        ("rank_pattern={query: 4}", "rank_pattern has 'query'"),
        ("alpha_pattern={'(': 4}", "no valid pattern"),
        ("trainable_token_indices={embedding: [4]}", "names are: embed_tokens, lm_head"),
        ("layers_to_transform=[0, 5]", "has 5, but the model's go from 0 to 4"),
    ],
)
def test_a_name_that_matches_nothing_is_refused_from_the_config(override, message, checkpoints, tmp_path):
    with pytest.raises(FlashPipeError, match=message):
        recipe_in(tmp_path, checkpoints[True], f"lora.{override}").lora.check(Pretrained(checkpoints[True]))


def test_the_rows_of_new_tokens_may_be_named_but_no_others_beyond_the_table(checkpoints, tmp_path):
    lora = recipe_in(tmp_path, checkpoints[True], f"lora.trainable_token_indices=[{VOCABULARY}]").lora
    lora.check(pretrained := Pretrained(checkpoints[True]))
    with pytest.raises(FlashPipeError, match=f"has {VOCABULARY}, but the model's go from 0 to {VOCABULARY - 1}"):
        lora.for_data([], pretrained)
    pretrained.resize(VOCABULARY + 1)
    assert lora.for_data([VOCABULARY], pretrained) == lora


def test_fused_experts_are_found_by_the_names_that_they_had_as_layers(tmp_path):
    tiny_config("qwen3_moe", num_experts=4, moe_intermediate_size=8, num_experts_per_tok=2).save_pretrained(tmp_path)
    names = "q_proj, gate_proj, up_proj, down_proj"
    recipe_in(tmp_path, tmp_path, f"lora.target_modules=[{names}]").lora.check(Pretrained(tmp_path))
    with pytest.raises(FlashPipeError, match="has 'dwn_proj'"):
        recipe_in(tmp_path, tmp_path, f"lora.target_modules=[{names}, dwn_proj]").lora.check(Pretrained(tmp_path))
