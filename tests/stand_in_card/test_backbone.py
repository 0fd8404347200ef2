"""Logits, other heads, fp16, 8-bit weights and GRPO, on two ranks with a stand-in card each."""

from unittest import mock

import pytest
import torch
from transformers import AutoModelForSequenceClassification, BitsAndBytesConfig, TrainingArguments

from hf_flashpipe import FlashPipePlugin, FlashPipeTrainer
from tests.integrations.launch.launches import launched
from tests.integrations.launch.test_trl_scripts import command, log_of, run_script, save_models
from tests.models.weights.test_quantization import WIDE, lora
from tests.pipeline.test_backbone import entropy, unlabelled
from tests.pipelines import accelerator_for
from tests.ranks import Ranks
from tests.stand_in_card.test_features import on_card
from tests.tiny import assert_same_gradients, ragged_batch, relative_error, rows, tiny_config, tiny_model


def loss_on_outputs(head):
    def build():
        if head == "logits":
            return tiny_model(num_hidden_layers=2)
        torch.manual_seed(0)
        return AutoModelForSequenceClassification.from_config(tiny_config(num_hidden_layers=2, pad_token_id=0))

    stage, whole = accelerator_for(num_microbatches=2).prepare(build()), build().cuda()
    for model in (stage, whole):
        outputs = model(**on_card(unlabelled()), output_hidden_states=True)
        (entropy(outputs.logits) + outputs.hidden_states[1].square().mean()).backward()
    assert_same_gradients(stage, whole)


@pytest.mark.parametrize("head", ["logits", "classes"])
def test_a_loss_on_the_outputs_gives_the_unsplit_model_s_gradients(head, cards):
    cards.run(loss_on_outputs, head)


def trained_in_float16(folder, optim):
    settings = {"max_steps": 8, "save_steps": 6, "logging_steps": 1, "per_device_train_batch_size": 2, "optim": optim}
    args = TrainingArguments(folder, fp16=True, disable_tqdm=True, learning_rate=1e-3, **settings)
    results = []
    for checkpoint in (None, str(folder / "checkpoint-6")):
        model, plugin = tiny_model(num_hidden_layers=2), FlashPipePlugin(partition="even", num_microbatches=1)
        trainer = FlashPipeTrainer(model, args, train_dataset=rows(), flashpipe=plugin)
        vars(trainer.accelerator.scaler)["_init_scale"] = 2.0**22
        trainer.train(checkpoint)
        log = [[entry["loss"], entry["grad_norm"]] for entry in trainer.state.log_history[:8]]
        results.append((trainer.accelerator.scaler.get_scale(), torch.tensor(log).nan_to_num(-1, -1).tolist()))
    return results


@pytest.mark.parametrize("optim", ["adamw_torch_fused", pytest.param("sgd", marks=pytest.mark.exhaustive)])
def test_fp16_has_one_loss_scale_which_falls_until_updates_are_made_and_resumes(optim, cards, tmp_path):
    first, second = cards.run(trained_in_float16, tmp_path, optim)
    (scale, log), resumed = first
    skipped = sum(norm == -1 for _, norm in log)
    assert first == second and resumed == (scale, log) and 3 < skipped < 7 and scale == 2.0 ** (22 - skipped)


def float16_errors():
    """Of the gradient of a tiny loss, with a loss scale and without."""
    accelerator = accelerator_for(num_microbatches=2, accelerate={"mixed_precision": "fp16"})
    stage, whole = accelerator.prepare(tiny_model(num_hidden_layers=2)), tiny_model(num_hidden_layers=2).cuda()
    batch, errors = on_card(ragged_batch()) | {"num_items_in_batch": 10**8}, []
    whole(**batch).loss.backward()
    for scale in (2.0**24, 1.0):
        stage.zero_grad()
        (stage(**batch).loss * scale).backward()
        name, weight = next((name, weight) for name, weight in stage.named_parameters() if "up_proj" in name)
        errors.append(relative_error(weight.grad / scale, whole.get_parameter(name).grad))
    return errors


def test_the_single_pass_runs_under_the_loss_scale_so_that_small_gradients_survive(cards):
    for scaled, unscaled in cards.run(float16_errors):
        assert scaled < 0.01 and unscaled > 0.5


def step_on_8_bits(source):
    accelerator, settings = accelerator_for(num_microbatches=2), BitsAndBytesConfig(load_in_8bit=True)
    stage = accelerator.prepare(accelerator.load_model(source, peft_config=lora(), quantization_config=settings))
    (loss := stage.train()(**on_card(ragged_batch())).loss).backward()
    return loss.item(), all(weight.grad.any() for weight in stage.parameters() if weight.requires_grad)


def test_adapters_train_on_8_bit_weights(cards, tmp_path):
    tiny_model(**WIDE, num_hidden_layers=2).save_pretrained(tmp_path)
    first, second = cards.run(step_on_8_bits, tmp_path)
    assert first == second and first[0] > 0 and first[1]


def without_trl_s_kernels():
    """They call libdevice, which Triton's interpreter lacks."""
    return mock.patch("trl.kernels.chunked_logprob._TRITON_AVAILABLE", False)


@pytest.mark.usefixtures("cards")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.exhaustive
def test_trl_s_grpo_script_generates_scores_and_trains(precision, tmp_path):
    models = save_models(tmp_path, num_hidden_layers=2)
    arguments = [word for word in command("grpo", "full", models, tmp_path / "out") if word != "--use_cpu"]
    arguments += [f"--{precision}", "true", "--gradient_accumulation_steps", "1", "--max_completion_length", "3"]
    with Ranks(2, stand_in=True, timeout=300) as fresh:  # a launch changes a process for good
        fresh.run(launched, run_script, "grpo", arguments, without_trl_s_kernels, num_microbatches=2)
    assert [entry["step"] for entry in log_of(tmp_path / "out") if entry["entropy"] > 0] == [1, 2, 3]
