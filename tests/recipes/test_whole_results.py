"""A result has all that its base had, and the loader that its card names gives the model that was trained."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from hf_flashpipe import cli
from hf_flashpipe.models.weights.inheritance import save_tokenizer
from hf_flashpipe.recipes.finetune import finetune
from hf_flashpipe.recipes.result import Result
from tests.models.exactness.architectures import tiny_whole
from tests.recipes.runs import loaded_as_the_card_says, recipe_in, run_on
from tests.sweeps import sampled
from tests.tiny import VOCABULARY, tiny_model, tiny_tokenizer

IDS = torch.tensor([[1, 31, 13, 37, 9, 5, 19, 27]])
KINDS = {
    "adapter": ["lora.target_modules=all-linear"],
    "full": [],
    "merged": ["lora={target_modules: all-linear, merge: true}"],
    "added tokens": ["lora.target_modules=all-linear", f"data.added_tokens={[f'<{n}>' for n in range(200)]}"],
}
# With a tower, a tower whose layers have the text's names, fused experts, a recurrence, Conv1D, and none of those.
FAMILIES = "qwen3_5", "gemma3", "qwen3_moe", "qwen3_5_moe", "lfm2", "gpt2", "llama"
CASES = [(kind, family) for kind in KINDS for family in FAMILIES]


def finetune_and_ask(recipe):
    """Returns the trained model's logits."""
    save, found = Result.save, []

    def asking(result):
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        found.append(result.trainer.model.generate(input_ids=IDS, **options).logits[0][0])
        save(result)

    with mock.patch.object(Result, "save", asking):
        finetune(recipe)
    return found[0].tolist()


@pytest.mark.parametrize(("kind", "family"), sampled(CASES, [("adapter", "qwen3_5"), ("merged", "qwen3_moe")]))
def test_the_card_s_loader_gives_the_trained_logits(kind, family, ranks, tmp_path):
    (base := tiny_whole(family)).resize_token_embeddings(VOCABULARY, mean_resizing=False)
    base.save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    settings = *KINDS[kind], "training.bf16=false", "training.max_steps=1", "data.eval=null"
    trained = torch.tensor(ranks(2).run(finetune_and_ask, recipe_in(tmp_path, tmp_path / "base", *settings))[0])
    folders = [tmp_path / "out"]
    if "lora" in str(settings) and kind != "merged":
        assert cli.main(["merge", str(folders[0]), str(tmp_path / "merged")]) == 0
        folders.append(tmp_path / "merged")
    for folder in folders:
        torch.testing.assert_close(
            loaded_as_the_card_says(folder)(input_ids=IDS).logits[0, -1], trained, rtol=1e-4, atol=1e-4
        )
    untrained = base(input_ids=IDS).logits[0, -1]
    assert (untrained - trained[: len(untrained)]).abs().max() > 1e-2


@pytest.fixture
def base(tmp_path):
    """With next-token layers that Llama's class doesn't load, and a stored copy of its tied head."""
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5}
    for part in (tiny_model(num_hidden_layers=2, tie_word_embeddings=True, rope_parameters=rope), tiny_tokenizer()):
        part.save_pretrained(folder := tmp_path / "base")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors |= {"mtp.fc.weight": torch.randn(3, 4).bfloat16(), "model.layers.2.mlp.up_proj.weight": torch.randn(48, 32)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "tokenizer.model").write_bytes(b"pieces")
    return folder


def tensors_in(folder):
    return {
        name: tensor for path in Path(folder).glob("model*.safetensors") for name, tensor in load_file(path).items()
    }


@pytest.mark.parametrize("lora", ["null", "{merge: true}"])
def test_what_training_did_not_touch_is_carried_over(lora, base, ranks, tmp_path):
    folders = [out := run_on(ranks(2), tmp_path, base, f"lora={lora}", "training.max_steps=1", "data.eval=null")]
    if lora != "null":
        assert cli.main(["merge", str(out / "adapter"), str(tmp_path / "merged"), "--max_shard_size", "40KB"]) == 0
        folders.append(tmp_path / "merged")
    before = tensors_in(base)
    for folder in folders:
        after, config = tensors_in(folder), json.loads((folder / "config.json").read_text())
        assert before.keys() ^ after.keys() == {"lm_head.weight"}
        for name in ("mtp.fc.weight", "model.layers.2.mlp.up_proj.weight"):
            torch.testing.assert_close(after[name], before[name], rtol=0, atol=0)
        assert (folder / "tokenizer.model").read_bytes() == b"pieces" and (folder / "prompt_format.json").exists()
        assert (config["rope_theta"], config["rope_scaling"]) == (5e5, {"rope_type": "linear", "factor": 2.0})


def test_a_tokenizer_with_new_tokens_leaves_the_old_vocabulary_behind(base, tmp_path):
    (tokenizer := AutoTokenizer.from_pretrained(base)).add_tokens(["<new>"])
    save_tokenizer(tokenizer, tmp_path / "out")
    assert "<new>" in AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab()
    assert not (tmp_path / "out/tokenizer.model").exists()
