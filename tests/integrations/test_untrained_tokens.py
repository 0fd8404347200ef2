import json
import warnings

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, TrainingArguments

from hf_flashpipe import FlashPipePlugin, FlashPipeTrainer
from hf_flashpipe.integrations.trainer.untrained_tokens import find_untrained
from hf_flashpipe.runtime.layers.trained_rows import spare_table_copies
from tests.data.marked import chat, write_jsonl
from tests.recipes.runs import loaded_as_the_card_says, read_lines, run_on
from tests.tiny import VOCABULARY, assert_same_gradients, ragged_batch, tiny_model, tiny_tokenizer

EVEN = FlashPipePlugin(partition="even")


def test_an_untrained_token_is_near_zero_or_like_another():
    embedding = torch.randn(50, 32, generator=torch.Generator().manual_seed(0))
    embedding[3], embedding[4] = embedding[3] * 1e-20, embedding[40] * 1.1 + 1e-3
    assert find_untrained(embedding, [2, 3, 4, 5]) == [3, 4]


def save_base(folder, token, tied=False):
    model, tokenizer = tiny_model(num_hidden_layers=2, tie_word_embeddings=tied), tiny_tokenizer()
    tokenizer.add_tokens(["<|eot|>"], special_tokens=True)
    model.lm_head.weight.data[token] = 0
    for part in (model, tokenizer):
        part.save_pretrained(folder / "base")
    return folder / "base"


def trained_rows(folder):
    return json.loads((folder / "adapter_config.json").read_text())["trainable_token_indices"]


END = VOCABULARY - 1


@pytest.mark.parametrize(
    ("tied", "lora", "expected"),
    [
        (False, "{}", {"embed_tokens": [END], "lm_head": [END]}),
        (True, "{trainable_token_indices: [7]}", [7, END]),
        (True, "{}", [END]),
        (False, "{trainable_token_indices: [7]}", {"embed_tokens": [7, END], "lm_head": [END]}),
        (False, "{modules_to_save: [embed_tokens]}", {"lm_head": [END]}),
        (False, "{modules_to_save: [lm_head]}", None),
    ],
    ids=str,
)
@pytest.mark.sample(2)
def test_a_recipe_trains_the_rows_of_an_end_token_that_the_base_never_did(tied, lora, expected, ranks, tmp_path):
    base = save_base(tmp_path, END, tied)
    (base / "chat.jinja").write_text("{% for turn in messages %}{{ turn.content }}<|eot|>{% endfor %}")
    data = f"data={{train: {write_jsonl(base, chat('Q', 'A'))}, chat_template: {base / 'chat.jinja'}}}"
    settings = data, f"lora={lora}", "training.learning_rate=0.1", "training.max_steps=12", "training.save_steps=11"
    out = run_on(ranks(2), tmp_path, base, *settings)
    assert trained_rows(out) == expected and GenerationConfig.from_pretrained(out).eos_token_id == [2, END]
    asked = torch.tensor(
        [[*tiny_tokenizer()("Q", add_special_tokens=False).input_ids, END, *tiny_tokenizer()("A").input_ids[1:]]]
    )
    assert loaded_as_the_card_says(out)(input_ids=asked).logits[0, -1].argmax() == END
    log = read_lines(out / "metrics.jsonl")
    run_on(ranks(2), tmp_path, base, *settings, "training.resume_from_checkpoint=true")
    assert read_lines(out / "metrics.jsonl")[-1]["loss"] == log[-1]["loss"]


def train(kind, base, out, checkpoint=None, own_optimizer=False):
    """Returns its warnings."""
    options = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.1, "disable_tqdm": True, "bf16": False}
    (tokenizer := AutoTokenizer.from_pretrained(base)).pad_token = "<unk>"
    common = {"processing_class": tokenizer, "flashpipe": EVEN}
    with warnings.catch_warnings(record=True, action="always") as caught:
        if kind == "dpo":
            from trl import DPOConfig

            from hf_flashpipe import FlashPipeDPOTrainer

            model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(task_type="CAUSAL_LM"))
            rows = Dataset.from_list([{"prompt": "a", "chosen": "b<|eot|>", "rejected": "c"}])
            trainer = FlashPipeDPOTrainer(model, args=DPOConfig(out, **options), train_dataset=rows, **common)
        else:
            args, rows = TrainingArguments(out, **options), [{"input_ids": [1, 9, 2], "labels": [1, 9, 2]}]
            trainer = FlashPipeTrainer(base, args, train_dataset=rows, peft_config=LoraConfig(), **common)
        if own_optimizer:
            trainer.create_optimizer()
        trainer.train(checkpoint)
        trainer.save_model()
    assert not any(".ref" in name and weight.requires_grad for name, weight in trainer.model.named_parameters())
    return [str(warning.message) for warning in caught if "untrained" in str(warning.message)]


@pytest.mark.parametrize(("kind", "token"), [("plain", 2), ("dpo", END)])
def test_our_trainers_train_them_too(kind, token, ranks, tmp_path):
    base = save_base(tmp_path, token)
    assert ranks(2).run(train, kind, base, tmp_path / "out") == [[], []]
    merged = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "out").merge_and_unload()
    assert merged.lm_head.weight[token].any()


def test_a_run_that_began_without_them_resumes_as_it_was_with_a_warning(ranks, tmp_path):
    base, out = save_base(tmp_path, 2), tmp_path / "out"
    for how in ({"own_optimizer": True}, {"checkpoint": str(out / "checkpoint-1")}):
        [warning], [] = ranks(2).run(train, "plain", base, out, **how)
        assert "</s>" in warning and "'lm_head': [2]" in warning and trained_rows(out) is None


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("gemma3_text", True), ("phi", False)])
def test_trained_rows_give_peft_s_gradients_without_a_copy_of_the_table(family, tied, monkeypatch):
    def adapted():
        rows = [*range(5, 50)] if tied else {"embed_tokens": [*range(5, 50)], "lm_head": [9, 5]}
        config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False, trainable_token_indices=rows)
        return get_peft_model(tiny_model(family, num_hidden_layers=1, tie_word_embeddings=tied), config)

    ours, stock = adapted(), adapted()
    stock(**ragged_batch()).loss.backward()
    spare_table_copies(ours)
    monkeypatch.setattr("peft.tuners.trainable_tokens.TrainableTokensLayer.get_merged_weights", None)
    ours(**ragged_batch()).loss.backward()
    assert any("trainable_tokens" in name for name in assert_same_gradients(ours, stock))
