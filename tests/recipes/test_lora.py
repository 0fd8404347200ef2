import warnings

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, TrainingArguments

from hf_flashpipe import FlashPipeError, FlashPipePlugin, FlashPipeTrainer
from hf_flashpipe.recipes.finetune import finetune
from hf_flashpipe.schedules.catalogue import SCHEDULES
from hf_flashpipe.training.untrained_tokens import find_untrained
from hf_flashpipe.weights.adapters import add_adapters
from hf_flashpipe.weights.loading import Pretrained
from tests.data.marked import chat, write_jsonl
from tests.pipelines import accelerator_for, assert_same_step
from tests.recipes.runs import read_lines, recipe_in, run_on
from tests.sweeps import sampled
from tests.tiny import LAYERS, VOCABULARY, assert_same_weights, ragged_batch, tiny_model, tiny_tokenizer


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
        (True, "training.bf16=false", torch.float32, 1e-5),
    ],
)
@pytest.mark.sample(2)
def test_a_merged_model_loads_without_peft(tied, override, dtype, tolerance, ranks, checkpoints, tmp_path):
    out = run_on(ranks(2), tmp_path, checkpoints[tied], "lora.merge=true", override)
    merged = AutoModelForCausalLM.from_pretrained(out, dtype="auto")
    assert {parameter.dtype for parameter in merged.parameters()} == {dtype} and not hasattr(merged, "peft_config")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(checkpoints[tied]), out / "adapter")
    logged = read_lines(out / "eval_metrics.jsonl")[-1]["eval_loss"]
    assert [held_out_loss(model, out) for model in (merged, adapted)] == pytest.approx([logged] * 2, rel=tolerance)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["lora.target_modules=[query]"], "can't add these adapters.*query"),
        (["lora.r=0"], "can't add these adapters.*positive"),
        (["lora.merge=true", "lora.modules_to_save=[lm_head]"], "ties its head to its embedding"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_adapters_that_cannot_work_are_refused_from_the_config(overrides, message, checkpoints, tmp_path):
    lora = recipe_in(tmp_path, checkpoints[True], *overrides).lora
    with pytest.raises(FlashPipeError, match=message):
        lora.check(Pretrained(checkpoints[True]))


def test_an_untrained_token_is_near_zero_or_like_another():
    embedding = torch.randn(50, 32, generator=torch.Generator().manual_seed(0))
    embedding[3], embedding[4] = embedding[3] * 1e-20, embedding[40] * 1.1 + 1e-3
    assert find_untrained(embedding, [2, 3, 4, 5]) == [3, 4]


def warnings_of(recipe):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        finetune(recipe)
    return [str(warning.message) for warning in caught if "untrained" in str(warning.message)]


def test_lora_warns_of_template_tokens_that_a_base_model_never_trained(ranks, tmp_path):
    model, tokenizer, token = tiny_model(), tiny_tokenizer(), VOCABULARY - 1
    tokenizer.add_tokens(["<|eot|>"], special_tokens=True)
    model.get_input_embeddings().weight.data[token] = 0
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")
    (tmp_path / "chat.jinja").write_text("{% for turn in messages %}{{ turn.content }}<|eot|>{% endfor %}")
    chats = write_jsonl(tmp_path / "base", chat("Q", "A"))

    def run(*overrides):
        common = f"data={{train: {chats}, chat_template: {tmp_path / 'chat.jinja'}}}", "training.max_steps=1"
        return ranks(2).run(warnings_of, recipe_in(tmp_path, tmp_path / "base", "overwrite=true", *common, *overrides))

    [warning], [] = run("lora.r=2")
    assert "<|eot|>" in warning and str({"embed_tokens": [token], "lm_head": [token]}) in warning
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [2, token]
    assert run(f"lora.trainable_token_indices={{embed_tokens: [{token}], lm_head: [{token}]}}") == [[], []]
    assert run("lora.r=2", "data.chat_template=default") == [[], []]
    assert run("lora.modules_to_save=[embed_tokens]") == [[], []]


def trainer_warnings(folder):
    rows, config = [{"input_ids": [1, 9, 2], "labels": [1, 9, 2]}], LoraConfig(r=2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        FlashPipeTrainer(
            folder,
            TrainingArguments(folder / "out"),
            train_dataset=rows,
            processing_class=tiny_tokenizer(),
            peft_config=config,
            flashpipe=FlashPipePlugin(partition="even"),
        )
    return [str(warning.message) for warning in caught if "untrained" in str(warning.message)]


def test_a_trainer_warns_of_an_end_token_that_is_untrained_in_the_head_alone(ranks, tmp_path):
    (model := tiny_model()).lm_head.weight.data[2] = 0
    model.save_pretrained(tmp_path)
    [warning], [] = ranks(2).run(trainer_warnings, tmp_path)
    assert "</s>" in warning and "'lm_head': [2]" in warning
