import pytest
import torch
from transformers import TrainerCallback, TrainingArguments

from hf_flashpipe import FlashPipeError, FlashPipePlugin, FlashPipeTrainer
from tests.models.exactness.architectures import tiny_whole
from tests.pipelines import accelerator_for, stage_and_whole, with_lora
from tests.tiny import rows, tiny_model

IDS = torch.tensor([[0, 0, 5, 9, 14], [7, 30, 8, 21, 11]])
PROMPTS = {"input_ids": IDS, "attention_mask": (IDS > 0).long(), "max_new_tokens": 12, "pad_token_id": 0}


def same_tokens(plugin, family, config):
    stage, whole = stage_and_whole(accelerator_for(**plugin), family, **config)
    widths, layer = [], next(module for module in stage.modules() if hasattr(module, "self_attn"))
    layer.register_forward_hook(lambda _, inputs, output: widths.append(output.shape[1]))
    for options in ({}, {"num_beams": 3}, {"use_cache": False}, {"do_sample": True, "num_return_sequences": 2}):
        found = []
        for model in (stage, whole):
            torch.manual_seed(0)
            found.append(model.generate(**PROMPTS, **options, return_dict_in_generate=True, output_logits=True))
        assert torch.equal(found[0].sequences, found[1].sequences), options
        torch.testing.assert_close(found[0].logits, found[1].logits, rtol=1e-4, atol=1e-4)
    return widths[:3]


@pytest.mark.parametrize(
    ("processes", "plugin", "family", "config"),
    [
        (1, {}, "llama", {}),
        (2, {"schedule": "zero_bubble_v"}, "gemma2", {"sliding_window": 4}),
        (3, {"num_stages": 2, "replicas": [1, 2]}, "mixtral", {"num_local_experts": 4}),
    ],
    ids=str,
)
def test_it_gives_the_unsplit_model_s_tokens_with_a_cache_on_each_stage(processes, plugin, family, config, ranks):
    assert ranks(processes).run(same_tokens, plugin, family, config)[:2] == [[5, 1, 1]] * min(2, processes)


def other_families():
    for model_type in ("gpt2", "lfm2", "gemma3", "bloom", "longcat_flash"):
        stage, whole = accelerator_for().prepare(tiny_whole(model_type)), tiny_whole(model_type)
        assert torch.equal(stage.generate(**PROMPTS), whole.generate(**PROMPTS)), model_type


def test_it_works_with_learned_positions_recurrent_layers_a_tower_and_two_attentions_a_layer(ranks):
    ranks(2).run(other_families)


def widths_in_a_hybrid(model_type):
    stage, whole, widths = accelerator_for().prepare(tiny_whole(model_type)), tiny_whole(model_type), []
    stage.model.rotary_emb.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    for options in ({}, {"num_beams": 2}):
        assert torch.equal(stage.generate(**PROMPTS, **options), whole.generate(**PROMPTS, **options))
    return widths[:3]


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "lfm2"])
@pytest.mark.sample(1)
def test_recurrent_layers_keep_their_state_on_their_stage(model_type, ranks):
    assert ranks(2).run(widths_in_a_hybrid, model_type) == [[5, 1, 1]] * 2


def long_prompts():
    """Their requests take two messages."""
    accelerator = accelerator_for()
    stage, whole = stage_and_whole(accelerator)
    ids = torch.randint(3, 100, (24, 40 + accelerator.process_index), generator=torch.Generator().manual_seed(0))
    assert torch.equal(stage.generate(ids, max_new_tokens=3), whole.generate(ids, max_new_tokens=3))


def test_three_ranks_follow_each_other_with_large_batches(ranks):
    ranks(3).run(long_prompts)


def own_prompts_and_mistakes(**plugin):
    accelerator = accelerator_for(**plugin)
    stage, whole = accelerator.prepare(with_lora()), with_lora()
    own = {"input_ids": IDS[1:, accelerator.process_index :], "max_new_tokens": 3 + accelerator.process_index}
    assert torch.equal(stage.generate(**own), whole.generate(**own))
    for options, kind, message in [
        ({"cache_implementation": "static"}, FlashPipeError, "dynamic cache"),
        ({"guidance_scale": 2.0}, FlashPipeError, "guidance_scale"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, FlashPipeError, "output_hidden_states"),
        ({"temperatur": 1}, ValueError, "temperatur"),
    ]:
        with pytest.raises(kind, match=message):
            stage.generate(**PROMPTS, **options)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_each_rank_may_ask_for_its_own_and_an_error_reaches_all(schedule, ranks):
    ranks(2).run(own_prompts_and_mistakes, schedule=schedule)


def generating_in_a_callback(folder, alone):
    class Sample(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.is_world_process_zero or not alone:
                found.append(model.generate(**PROMPTS))
                assert model.training

    found, args = [], TrainingArguments(folder, max_steps=2, learning_rate=0.01, gradient_checkpointing=True)
    trainer = FlashPipeTrainer(
        tiny_model(), args, train_dataset=rows(), callbacks=[Sample()], flashpipe=FlashPipePlugin(partition="even")
    )
    trainer.train()
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    expected = type(trainer.model).from_pretrained(folder).generate(**PROMPTS)
    assert torch.equal(trainer.model.generate(**PROMPTS), expected)
    return [torch.equal(tokens, expected) for tokens in found]


@pytest.mark.parametrize("alone", [False, True])
def test_a_callback_may_generate_on_all_ranks_or_on_the_first_alone(alone, ranks, tmp_path):
    assert ranks(2).run(generating_in_a_callback, tmp_path, alone) == [[False, True], [] if alone else [False, True]]
