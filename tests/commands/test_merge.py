import json
from unittest import mock

import pytest
import torch
from peft import IA3Config, LoHaConfig, LoraConfig, PeftModel, PromptTuningConfig, VeraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

from hf_flashpipe.cli import main
from hf_flashpipe.models.weights.loading import Pretrained
from tests.models.exactness.architectures import tiny_whole
from tests.recipes.runs import loaded_as_the_card_says, run_on
from tests.tiny import ragged_batch, tiny_model, tiny_tokenizer

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}


def save_adapter(folder, model, config=None, loader=AutoModelForCausalLM, safe=True, **fields):
    for part in (model, tiny_tokenizer()):
        part.save_pretrained(folder / "base")
    config = config or LoraConfig(**{"task_type": "CAUSAL_LM", "r": 2, "target_modules": "all-linear"} | fields)
    adapted = get_peft_model(loader.from_pretrained(folder / "base"), config)
    for weight in adapted.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained(folder / "adapter", safe_serialization=safe)
    return adapted.eval()


def merge(folder, *flags):
    return main(["merge", str(folder / "adapter"), str(folder / "merged"), "--max_shard_size", "60KB", *flags])


@pytest.mark.parametrize(
    ("family", "config", "fields", "four_bit"),
    [
        ("llama", {}, {"use_dora": True}, False),
        ("llama", {"tie_word_embeddings": True}, {}, False),
        ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head", "q_proj"]}, False),
        (
            "llama",
            {"tie_word_embeddings": True},
            {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
            False,
        ),
        (
            "llama",
            {"tie_word_embeddings": True},
            {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
            False,
        ),
        ("llama", {}, {"layer_replication": [(0, 3), (2, 5)]}, False),
        ("mixtral", {"num_local_experts": 4}, {}, False),
        ("llama", WIDE, {}, True),
    ],
    ids=str,
)
@pytest.mark.sample(3)
def test_the_merged_model_computes_what_the_adapted_one_does(family, config, fields, four_bit, tmp_path):
    save_adapter(tmp_path, tiny_model(family, **config), **fields)
    assert merge(tmp_path, *["--quantization", "nf4"] * four_bit) == 0
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=nf4 if four_bit else None)
    expected = PeftModel.from_pretrained(base, tmp_path / "adapter").train()(**ragged_batch()).logits
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(**ragged_batch()).logits, expected, rtol=1e-4, atol=2e-5)
    assert (tmp_path / "merged/tokenizer.json").exists()


OTHERS = {
    "the text model of a vision model": lambda: {
        "model": tiny_whole("qwen3_5"),
        "rank_pattern": {"model.layers.0.mlp.up_proj": 4},
    },
    "IA3": lambda: {"config": IA3Config(task_type="CAUSAL_LM")},
    "a classifier": lambda: {"loader": AutoModelForSequenceClassification, "task_type": "SEQ_CLS"},
    "a pickle": lambda: {"safe": False},
    "LoHa": lambda: {"config": LoHaConfig(target_modules=["q_proj"])},
    "VeRA": lambda: {"config": VeraConfig(r=4, target_modules=["q_proj"])},
    "a model that can't be cut": lambda: {"model": tiny_model("opt", layerdrop=0.1, ffn_dim=48, pad_token_id=0)},
}


@pytest.mark.parametrize("case", OTHERS)
@pytest.mark.sample(3)
def test_it_takes_what_stock_peft_merges(case, tmp_path):
    adapted, ids = save_adapter(tmp_path, **{"model": tiny_model()} | OTHERS[case]()), torch.tensor([[1, 5, 9, 4]])
    assert merge(tmp_path) == 0
    merged = loaded_as_the_card_says(tmp_path / "merged")
    torch.testing.assert_close(merged(input_ids=ids).logits, adapted(input_ids=ids).logits, rtol=1e-4, atol=2e-5)


def test_it_removes_nothing_from_a_folder_that_held_no_model(tmp_path):
    save_adapter(tmp_path, tiny_model(num_hidden_layers=2))
    (tmp_path / "merged").mkdir()
    for path in (own := [tmp_path / "merged" / name for name in ("vocab.json", "loss.svg")]):
        path.touch()
    assert merge(tmp_path) == 0 and all(path.exists() for path in own)


def test_a_learned_prompt_is_refused(tmp_path, capsys):
    save_adapter(tmp_path, tiny_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert merge(tmp_path) == 1 and "learned prompt" in capsys.readouterr().err


def test_it_knows_that_a_run_was_quantized_and_goes_on_with_its_card(ranks, tmp_path):
    for part in (tiny_model(num_hidden_layers=2, **WIDE), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "base")
    settings = "lora.r=2", "quantization=fp4", "training.bf16=false", "training.max_steps=1", "data.eval=null"
    run_on(ranks(2), tmp_path, tmp_path / "base", *settings).rename(tmp_path / "adapter")
    expected = loaded_as_the_card_says(tmp_path / "adapter").train()(**ragged_batch()).logits

    def error():
        return (loaded_as_the_card_says(tmp_path / "merged")(**ragged_batch()).logits - expected).abs().max()

    assert merge(tmp_path) == 0 and error() < 1e-4
    card = (tmp_path / "merged/README.md").read_text()
    assert "rounded to fp4" in card and "## Loss" in card and str(tmp_path) not in card
    assert merge(tmp_path, "--overwrite", "--quantization", "none") == 0 and error() > 0.1


def test_it_holds_one_shard_at_a_time(tmp_path):
    save_adapter(tmp_path, tiny_model())
    held, load = [], Pretrained.load_into

    def watched(self, model, device):
        load(self, model, device)
        held.append(sum(weight.nbytes for weight in torch.nn.Module.parameters(model)))

    with mock.patch.object(Pretrained, "load_into", watched):
        merge(tmp_path)
    index = json.loads((tmp_path / "merged/model.safetensors.index.json").read_text())
    assert max(held) <= 60_000 < sum(held) == index["metadata"]["total_size"]


def test_it_replaces_a_model_only_when_told_to_and_refuses_another_base(tmp_path, capsys):
    save_adapter(tmp_path, tiny_model())
    tiny_model(intermediate_size=24).save_pretrained(tmp_path / "other")
    assert [merge(tmp_path), merge(tmp_path)] == [0, 1] and "--overwrite" in capsys.readouterr().err
    assert merge(tmp_path, "--overwrite", "--model", str(tmp_path / "other")) == 1
    assert "doesn't fit" in capsys.readouterr().err
    assert merge(tmp_path, "--overwrite", "--max_shard_size", "1GB") == 0
    assert [path.name for path in (tmp_path / "merged").glob("model*")] == ["model.safetensors"]
