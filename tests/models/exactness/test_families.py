"""One model of each kind. `make architectures` tries them all."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, ModernBertConfig, ModernBertModel

from hf_flashpipe import FlashPipeError
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.planner.plan import Plan
from tests.data.marked import write_jsonl
from tests.models.exactness.architectures import (
    assert_attention_matches,
    assert_same_gradients,
    assert_saved_as_it_came,
    padded_batch,
    tiny_whole,
    train_and_save,
)
from tests.pipelines import accelerator_for, assert_same_step, stage_and_whole
from tests.recipes.runs import loaded_as_the_card_says, read_lines, run_on
from tests.tiny import VOCABULARY, ragged_batch, tiny_model, tiny_tokenizer

KINDS = {
    "scaled embeddings and logits": ("granite", {}, (True, False)),
    "a bias on the head": ("phi", {"schedule": "zero_bubble_v"}, (True, False)),
    "learned positions": ("gpt2", {"partition": "profile"}, (True, False)),
    "latent attention": ("minicpm3", {"recompute": "selective"}, (True, False)),
    "a vision checkpoint": ("gemma3", {"partition": "profile"}, (True, False)),
    "recurrent layers": ("qwen3_5", {"recompute": "layer", "num_microbatches": 2}, (False, False)),
    "attention of its own": ("bloom", {"recompute": "stage"}, (False, True)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_the_unsplit_gradients_and_is_saved_as_it_came(kind, ranks, tmp_path):
    model_type, plugin, way = KINDS[kind]
    tiny_whole(model_type).save_pretrained(tmp_path / "model")
    family, _ = ranks(2).run(train_and_save, tmp_path, plugin)
    assert (family.packs, family.keeps_attention) == way
    assert_saved_as_it_came(tmp_path)


@pytest.mark.parametrize("model_type", ["minicpm3", "gemma3"])
def test_the_attention_name_takes_narrow_values_and_a_vision_checkpoint(model_type):
    assert_attention_matches(tiny_whole(model_type))


def test_a_window_that_looks_both_ways_is_as_wide_as_eager_attention_s():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    outputs = []
    for name in ("flashpipe", "eager"):
        torch.manual_seed(0)
        config = ModernBertConfig(**sizes, local_attention=4, initializer_range=1.0, attn_implementation=name)
        outputs.append(ModernBertModel(config).eval()(torch.arange(12)[None]).last_hidden_state)
    torch.testing.assert_close(*outputs, rtol=1e-5, atol=1e-5)


def too_long_a_step():
    stage = accelerator_for().prepare(tiny_whole("gpt2", n_positions=32))
    with pytest.raises(FlashPipeError, match="position 33, but the model has learned 32"):
        stage(**ragged_batch((33, 4)) | {"input_ids": torch.ones(2, 33).long(), "labels": torch.full((2, 33), -100)})


def test_a_row_past_the_learned_positions_is_refused_on_every_rank(ranks):
    ranks(2).run(too_long_a_step)


def recurrent_step_with_holes():
    stage, whole = accelerator_for(num_microbatches=2).prepare(tiny_whole("lfm2")), tiny_whole("lfm2")
    batch = padded_batch()
    batch["attention_mask"][0, 4:7], batch["labels"][0, 4:8] = 0, -100
    for model in (stage, whole):
        model(**batch, use_cache=False).loss.backward()
    assert_same_gradients(stage, whole)


def test_a_convolution_sees_padding_inside_a_document_as_the_unsplit_model_does(ranks):
    ranks(2).run(recurrent_step_with_holes)


def steps_of_changing_length(family, config):
    stage, whole = stage_and_whole(accelerator_for(num_microbatches=3, recompute="stage"), family, **config)
    # Dynamic scaling remembers its longest batch, until one is short again.
    for lengths in [(5, 9, 4), (30, 5, 8), (20, 6, 3), (7, 5, 6)]:
        assert_same_step(stage, whole, ragged_batch(lengths))
    padded = {name: torch.nn.functional.pad(rows, (0, 20)) for name, rows in ragged_batch((5, 9, 4)).items()}
    assert_same_step(stage, whole, padded | {"labels": padded["labels"].where(padded["attention_mask"] > 0, -100)})


DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 4.0, 6.0, 8.0]}
BY_LAYER_TYPE = {"full_attention": DYNAMIC, "sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 12}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 12, "max_position_embeddings": 48}),
        ("gemma3_text", {"rope_parameters": BY_LAYER_TYPE, "max_position_embeddings": 12, "sliding_window_pattern": 2}),
    ],
    ids=["dynamic", "longrope", "by layer type"],
)
def test_rotary_frequencies_follow_the_whole_batch(family, config, ranks):
    ranks(2).run(steps_of_changing_length, family, config)


@pytest.mark.parametrize("lora", [[], ["lora.target_modules=all-linear", "training.bf16=false"]], ids=["full", "lora"])
@pytest.mark.sample(1)
def test_a_recipe_trains_the_text_of_a_vision_checkpoint_and_resumes(lora, ranks, tmp_path, monkeypatch):
    whole, source = tiny_whole("qwen3_5"), tmp_path / "model"
    whole.resize_token_embeddings(VOCABULARY, mean_resizing=False)
    for part in (whole, tiny_tokenizer()):
        part.save_pretrained(source)
    (source / "preprocessor_config.json").write_text('{"size": 3}')
    ids = torch.randint(3, 60, (4, 12), generator=torch.Generator().manual_seed(0))
    data = write_jsonl(source, *({"input_ids": row} for row in ids.tolist()))
    settings = [*lora, f"data={{train: {data}, eval: {data}}}", "training.max_steps=2", "training.save_steps=1"]
    out = run_on(ranks(2), tmp_path, source, *settings)
    before, after = (line["eval_loss"] for line in read_lines(out / "eval_metrics.jsonl"))
    run_on(ranks(2), tmp_path, source, *settings, f"training.resume_from_checkpoint={out / 'checkpoint-1'}")

    monkeypatch.chdir(tmp_path)
    result = loaded_as_the_card_says(out)
    assert result(ids, labels=ids).loss.item() == pytest.approx(after, rel=1e-5) and after < before
    assert "model.visual" in Plan.load(out / "plan.json").stages[0].modules
    if not lora:
        torch.testing.assert_close(result.model.visual.state_dict(), whole.model.visual.state_dict(), rtol=0, atol=0)
        assert (out / "preprocessor_config.json").read_text() == '{"size": 3}'


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer


class ShiftingConfig(LlamaConfig):
    model_type = "shifting"


class ShiftingLayer(LlamaDecoderLayer):
    def forward(self, hidden_states, *args, **kwargs):
        earlier = hidden_states.new_zeros(hidden_states.shape)
        earlier[:, 1:] = hidden_states[:, :-1]
        return super().forward(hidden_states + earlier / 2, *args, **kwargs)


class ShiftingForCausalLM(LlamaForCausalLM):
    config_class = ShiftingConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[1] = ShiftingLayer(config, 1)
"""


def remote_step(folder):
    accelerator = accelerator_for(num_microbatches=2)
    stage = accelerator.prepare(accelerator.load_model(folder / "model", trust_remote_code=True))
    accelerator.save_model(stage, folder / "saved")
    whole = AutoModelForCausalLM.from_pretrained(folder / "saved", trust_remote_code=True, attn_implementation="eager")
    assert type(whole).__name__ == "ShiftingForCausalLM"
    assert_same_step(stage, whole, ragged_batch())


def test_remote_code_runs_only_if_trusted_and_is_saved_with_the_model(ranks, tmp_path):
    tiny_model().save_pretrained(source := tmp_path / "model")
    (source / "shifting.py").write_text(REMOTE_CODE)
    classes = {"AutoConfig": "shifting.ShiftingConfig", "AutoModelForCausalLM": "shifting.ShiftingForCausalLM"}
    config = json.loads((source / "config.json").read_text()) | {"model_type": "shifting", "auto_map": classes}
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(FlashPipeError, match="set trust_remote_code"):
        Pretrained(source)
    ranks(2).run(remote_step, tmp_path)
