"""Families whose layers pass on more than one residual stream. The unsplit model is the oracle."""

import json
import resource

import pytest
import torch

from hf_flashpipe.commands.plan import run_plan
from tests.models.exactness.architectures import (
    assert_same_step,
    assert_saved_as_it_came,
    padded_batch,
    tiny_whole,
    train_and_save,
)
from tests.pipelines import accelerator_for
from tests.ranks import Ranks
from tests.stand_in_card.faults import allow_waits
from tests.tiny import tiny_model

FAMILIES = ["gemma3n_text", "qwen4_moe_text", "deepseek_v4", "gemma4_text", "qwen4_text"]
SHARING_KEYS = ["gemma3n_text", "gemma4_text"]


def every_kind_of_call(folder, plugin):
    family = train_and_save(folder, plugin)
    assert not family.passes_only_a_stream
    accelerator = accelerator_for(**plugin)
    stage = accelerator.prepare(accelerator.load_model(folder / "model"))
    whole = type(stage).from_pretrained(folder / "model", attn_implementation="eager")
    assert_same_step(stage, whole, padded_batch(), reads_logits=True)
    prompts = {"input_ids": padded_batch()["input_ids"][:2, :6] + 1, "max_new_tokens": 5, "do_sample": False}
    prompts |= {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    torch.testing.assert_close(*(model.generate(**prompts).logits for model in (stage, whole)), atol=1e-4, rtol=1e-4)
    return family.decodes_with_a_cache


@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.sample(2)
def test_the_newest_families_train_and_generate_exactly(model_type, ranks, tmp_path):
    tiny_whole(model_type).save_pretrained(tmp_path / "model")
    assert all(ranks(2).run(every_kind_of_call, tmp_path, {"partition": "profile"}))
    assert_saved_as_it_came(tmp_path)


@pytest.mark.parametrize(
    "plugin",
    [
        {"partition": [1, 2, 1], "recompute": "layer"},
        {"partition": [2, 1, 1], "slice_tokens": 6},
        {"partition": [1, 1, 2], "recompute": "selective", "schedule": "zero_bubble"},
    ],
    ids=str,
)
@pytest.mark.parametrize("model_type", SHARING_KEYS)
@pytest.mark.sample(1)
def test_shared_keys_pass_through_any_cut(model_type, plugin, ranks, tmp_path):
    tiny_whole(model_type).save_pretrained(tmp_path / "model")
    ranks(3).run(every_kind_of_call, tmp_path, plugin)


def step_on_a_card(folder):
    accelerator = accelerator_for(num_microbatches=2)
    stage = accelerator.prepare(accelerator.load_model(folder))
    batch = {name: values[:2, :8] for name, values in padded_batch().items()}
    batch["labels"] = batch["input_ids"].where(batch["attention_mask"] > 0, -100)
    (loss := stage(**batch).loss).backward()
    torch.testing.assert_close(loss.cpu(), type(stage).from_pretrained(folder)(**batch).loss)
    allow_waits("masking_utils")  # in Qwen4's own mask
    allow_waits("a grouped product")  # of float32 experts


@pytest.mark.parametrize("model_type", ["gemma3n_text", "deepseek_v4", "qwen4_text"])
@pytest.mark.exhaustive
def test_they_train_on_a_card(model_type, cards, tmp_path):
    tiny_whole(model_type).save_pretrained(tmp_path)
    cards.run(step_on_a_card, tmp_path)


@pytest.mark.parametrize("embedding_width", [64, 32], ids=["as wide as the layers", "projected"])
def test_the_tiny_copy_of_opt_has_the_projections_that_it_has(embedding_width, ranks, tmp_path):
    sizes = {
        "hidden_size": 64,
        "ffn_dim": 32,
        "word_embed_proj_dim": embedding_width,
        "dropout": 0.0,
        "pad_token_id": 1,
    }
    tiny_model("opt", **sizes).save_pretrained(tmp_path / "model")
    [family, _] = ranks(2).run(train_and_save, tmp_path, {"partition": "profile"})
    assert ("model.decoder.project_in" in family.before) == (embedding_width != 64)


def plan_in_little_memory(folder):
    resource.setrlimit(resource.RLIMIT_AS, (12 * 10**9,) * 2)
    return run_plan([str(folder), "--workers=4", "--device=h100-80gb", "--lora", "--quantization=nf4"])


def test_planning_allocates_no_weight(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v3", "num_hidden_layers": 5}))
    with Ranks(1) as alone:
        assert alone.run(plan_in_little_memory, tmp_path) == [0]
