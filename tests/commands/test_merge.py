import json
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hf_flashpipe.cli import main
from hf_flashpipe.weights.loading import Pretrained
from tests.tiny import ragged_batch, tiny_model, tiny_tokenizer

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}


def save_adapter(folder, model, **fields):
    for part in (model, tiny_tokenizer()):
        part.save_pretrained(folder / "base")
    config = LoraConfig(**{"task_type": "CAUSAL_LM", "r": 2, "target_modules": "all-linear"} | fields)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(folder / "base"), config)
    for weight in adapted.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained(folder / "adapter")


def merge(folder, *flags):
    return main(["merge", str(folder / "adapter"), str(folder / "merged"), "--max_shard_size", "60KB", *flags])


@pytest.mark.parametrize(
    ("family", "config", "fields", "four_bit"),
    [
        ("llama", {}, {"use_dora": True}, False),
        ("llama", {"tie_word_embeddings": True}, {}, False),
        ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head", "q_proj"]}, False),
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
