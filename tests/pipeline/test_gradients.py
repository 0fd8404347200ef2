"""The promise: the pipeline's raw gradients are those of the unsplit model."""

import itertools
import os
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_flashpipe import FlashPipeError
from tests.kernels.reference import interpreted, needs_triton
from tests.pipelines import accelerator_for, assert_same_step, stage_and_whole, with_lora
from tests.sweeps import sampled
from tests.tiny import assert_same_gradients, ragged_batch, relative_error


def loaded_step(folder, **plugin):
    accelerator = accelerator_for(**plugin)
    stage = accelerator.prepare(accelerator.load_model(folder))
    whole = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    names = assert_same_step(stage, whole, ragged_batch())

    for norm_type in (2, float("inf")):
        norm = accelerator.clip_grad_norm_(stage.parameters(), 0.01, norm_type)
        torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.01, norm_type))
        assert_same_gradients(stage, whole)
    return names, set(dict(whole.named_parameters()))


# With 7 micro-batches each row is alone, so one has no label. 1 and 2 are fewer than the stages.
GRID = list(itertools.product([1, 2, 3, 4], [False, True], ["none", "layer", "stage"], [1, 2, 7]))


@pytest.mark.parametrize(("processes", "tied", "recompute", "microbatches"), sampled(GRID, GRID[::4]))
@pytest.mark.sample(12)
def test_every_gradient_matches_the_unsplit_model(processes, tied, recompute, microbatches, ranks, checkpoints):
    results = ranks(processes).run(loaded_step, checkpoints[tied], recompute=recompute, num_microbatches=microbatches)
    held, everything = [names for names, _ in results], results[0][1]
    assert set().union(*held) == everything
    assert sum(map(len, held)) == len(everything) + (tied and processes > 1)


@pytest.mark.parametrize(
    "plugin",
    [
        {"partition": "profile"},
        {"partition": [1, 3, 1], "num_microbatches": 50},
        {"schedule": "gpipe", "recompute": "stage"},
    ],
    ids=str,
)
def test_other_settings_give_the_same_gradients(plugin, ranks, checkpoints):
    ranks(3).run(loaded_step, checkpoints[True], **{"num_microbatches": 3, **plugin})


def step_through_triton(folder):
    with mock.patch.dict(os.environ, FLASHPIPE_BACKEND="triton"):
        loaded_step(folder, num_microbatches=2)


@needs_triton
@interpreted
def test_the_triton_kernels_give_the_same_gradients(ranks, checkpoints):
    ranks(2).run(step_through_triton, checkpoints[True])


def family_step(family, config):
    stage, whole = stage_and_whole(accelerator_for(num_microbatches=3), family, **config)
    batch = ragged_batch()
    batch["attention_mask"][0, 4:7] = batch["attention_mask"][2, :5] = 0  # padding in the middle and on the left
    batch["labels"][0, 4:8] = batch["labels"][2, :6] = -100
    assert_same_step(stage, whole, batch)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "pad_token_id": 7, "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 6}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 3}),
        ("qwen3", {}),
        ("gemma2", {"sliding_window": 6, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.0}),
        ("gemma3_text", {"sliding_window": 6, "sliding_window_pattern": 3, "final_logit_softcapping": 1.0}),
        ("phi3", {"sliding_window": 6, "partial_rotary_factor": 0.5}),
    ],
)
def test_each_family_matches_under_any_padding(family, config, ranks):
    ranks(2).run(family_step, family, config)


def packed_step():
    stage, whole = stage_and_whole(accelerator_for(num_microbatches=4))
    padded = ragged_batch((23, 5, 17, 3, 10, 30, 8))  # two rows of 48
    padded["labels"][:, 0] = -100
    real = padded["attention_mask"].bool()
    packed = {"position_ids": torch.arange(real.shape[1]).expand_as(real), **padded}
    stage(**{name: packed[name][real].view(2, -1) for name in ("input_ids", "labels", "position_ids")}).loss.backward()
    whole(**padded).loss.backward()
    assert_same_gradients(stage, whole)


def test_packed_rows_match_their_documents_padded(ranks):
    ranks(2).run(packed_step)


def step_with_no_label():
    stage, _ = stage_and_whole(accelerator_for(), tie_word_embeddings=True)
    loss = stage(**ragged_batch((4, 6), unlabelled=(0, 1))).loss
    loss.backward()
    assert loss == 0 and not any(parameter.grad.any() for parameter in stage.parameters())


def test_a_batch_with_no_label_gives_zeros_and_no_nan(ranks):
    ranks(2).run(step_with_no_label)


def step_with_frozen_first_stage():
    stage, whole = stage_and_whole(accelerator_for(partition=[1, 4], recompute="stage"), tie_word_embeddings=True)
    for model in (stage, whole):
        model.model.embed_tokens.requires_grad_(False)
        model.model.layers[0].requires_grad_(False)
    assert_same_step(stage, whole, ragged_batch())


def test_frozen_weights_get_no_gradient(ranks):
    ranks(2).run(step_with_frozen_first_stage)


def lora_step(options):
    stage = accelerator_for(num_microbatches=3).prepare(with_lora(**options))
    assert_same_step(stage, with_lora(**options), ragged_batch())


@pytest.mark.parametrize(
    "options",
    [{}, {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}, {"modules_to_save": ["embed_tokens", "lm_head"]}],
    ids=["default", "on the ends", "whole ends"],
)
def test_a_peft_model_matches_too(options, ranks):
    ranks(3).run(lora_step, options)


def uses_of_the_loss():
    stage, whole = stage_and_whole(accelerator_for(num_microbatches=2), tie_word_embeddings=True)
    first, second, third = (ragged_batch(seed=seed) for seed in range(3))
    for model in (stage, whole):
        model(**first).loss.backward()
        loss = model(**second).loss
        model.zero_grad()  # between the forward and the backward
        (0.3 * loss).backward()
        model(**first)  # never followed by a backward
        (model(**first).loss ** 2 - model(**third).loss / 4).backward()
    assert_same_gradients(stage, whole)

    output = stage(**first)
    output.loss.backward(retain_graph=True)
    with pytest.raises(FlashPipeError, match="one backward"):
        output.loss.backward()


def test_the_loss_can_be_scaled_summed_or_dropped(ranks):
    ranks(2).run(uses_of_the_loss)


def gradients_under_dropout(recompute, seed):
    stage, _ = stage_and_whole(accelerator_for(num_microbatches=4, recompute=recompute), attention_dropout=0.3)
    torch.manual_seed(seed)
    stage.train()(**ragged_batch()).loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in stage.parameters()]).tolist(), torch.rand(1).item()


def test_recomputation_replays_dropout_exactly(ranks):
    kept = ranks(3).run(gradients_under_dropout, "none", 0)
    assert ranks(3).run(gradients_under_dropout, "layer", 0) == kept
    assert ranks(3).run(gradients_under_dropout, "stage", 0) == kept
    assert ranks(3).run(gradients_under_dropout, "none", 1)[0][0] != kept[0][0]
    assert len({next_draw for _, next_draw in kept}) == 1, "the ranks' generators must stay in step for the data"


def mixed_precision_step(folder, has_bf16):
    accelerator = accelerator_for(num_microbatches=3, accelerate={"mixed_precision": "bf16"})
    with mock.patch("torch.cpu.get_capabilities", return_value={"avx512_bf16": has_bf16}):
        stage = accelerator.prepare(accelerator.load_model(folder, dtype=torch.bfloat16))
    assert {parameter.dtype for parameter in stage.parameters()} == {torch.float32}

    exact, stock = (AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).float() for _ in range(2))
    computed = set()
    for module in stage.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, inputs, output: computed.add(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        stock_loss = stock(**ragged_batch()).loss
    for loss in (stage(**ragged_batch()).loss, exact(**ragged_batch()).loss, stock_loss):
        loss.backward()
    for name, parameter in stage.named_parameters():
        expected = exact.get_parameter(name).grad
        assert relative_error(parameter.grad, expected) <= 3 * relative_error(stock.get_parameter(name).grad, expected)
    return computed


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_bf16_keeps_float32_master_weights_and_errs_like_stock_autocast(has_bf16, dtype, ranks, checkpoints):
    assert ranks(2).run(mixed_precision_step, checkpoints[True], has_bf16) == [{dtype}] * 2
