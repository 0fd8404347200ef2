import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import Trainer, TrainingArguments

from hf_flashpipe import FlashPipePlugin, FlashPipeTrainer
from hf_flashpipe.models.objectives.token_losses import from_loss_func
from tests.pipelines import accelerator_for, stage_and_whole
from tests.tiny import VOCABULARY, assert_same_gradients, ragged_batch, rows, tiny_model


def with_z_loss(logits, targets):
    return cross_entropy(logits, targets, reduction="none") + 0.1 * logits.logsumexp(-1).square()


def labelled(logits, labels):
    kept = labels[:, 1:] != -100
    return logits[:, :-1][kept], labels[:, 1:][kept]


def loss_func(outputs, labels, num_items_in_batch):
    return with_z_loss(*labelled(outputs.logits, labels)).sum() / num_items_in_batch


def step_with_own_loss():
    stage, whole = stage_and_whole(accelerator_for(num_microbatches=3), "gemma2", final_logit_softcapping=2.0)
    batch = ragged_batch()
    expected = with_z_loss(*labelled(whole(**batch).logits, batch["labels"])).mean()
    (loss := stage(**batch, token_loss=with_z_loss).loss).backward()
    expected.backward()
    torch.testing.assert_close(loss, expected)
    assert_same_gradients(stage, whole)


def test_a_loss_per_token_gives_the_gradients_of_the_whole_logits(ranks):
    ranks(2).run(step_with_own_loss)


@pytest.mark.parametrize(
    "function",
    [
        lambda outputs, labels, num_items_in_batch: cross_entropy(*labelled(outputs.logits, labels)),
        lambda outputs, labels, num_items_in_batch: outputs.logits.square().sum() / num_items_in_batch,
    ],
    ids=["a mean of its own", "unlabelled positions"],
)
def test_a_loss_function_that_is_no_sum_over_labelled_tokens_is_kept_out_of_the_single_pass(function):
    assert from_loss_func(function, VOCABULARY) is None


def accuracy(prediction):
    found = prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions
    found, expected = labelled(found if found.ndim == 2 else found.argmax(-1), prediction.label_ids)
    return {"accuracy": (found == expected).mean(), "sum": found.sum()}


def best_two(logits, labels):
    return logits.argmax(-1), logits.amax(-1)


def evaluated(folder, plugin, settings, options):
    args = TrainingArguments(
        folder,
        max_steps=2,
        per_device_train_batch_size=2 if plugin and plugin.get("num_stages") == 1 else 4,
        per_device_eval_batch_size=5,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        **settings,
    )
    options = options | ({} if plugin is None else {"flashpipe": FlashPipePlugin(partition="even", **plugin)})
    kind = Trainer if plugin is None else FlashPipeTrainer
    trainer = kind(tiny_model(), args, train_dataset=rows(16), eval_dataset=rows(), compute_metrics=accuracy, **options)
    trainer.train()
    unlabelled = trainer.predict([{name: row[name] for name in ("input_ids", "attention_mask")} for row in rows(3)])
    found = unlabelled.predictions[1] if isinstance(unlabelled.predictions, tuple) else unlabelled.predictions
    real = torch.stack([row["attention_mask"] for row in rows(3)]).bool()
    metrics = {name: value for name, value in trainer.evaluate().items() if name.endswith(("loss", "accuracy", "sum"))}
    losses = [entry[name] for entry in trainer.state.log_history[:2] for name in ("loss", "grad_norm")]
    return losses, metrics, torch.tensor(found)[real], sorted(unlabelled.metrics)


@pytest.mark.parametrize(
    ("plugin", "settings", "options"),
    [
        ({}, {"label_smoothing_factor": 0.2}, {}),
        ({"num_stages": 1}, {}, {"compute_loss_func": loss_func, "preprocess_logits_for_metrics": best_two}),
    ],
    ids=["label smoothing", "functions"],
)
def test_losses_metrics_and_predictions_are_the_stock_trainer_s(plugin, settings, options, ranks, tmp_path):
    [expected] = ranks(1).run(evaluated, tmp_path, None, settings, options)
    for found in ranks(2).run(evaluated, tmp_path, plugin, settings, options):
        assert found[:2] == (pytest.approx(expected[0], rel=1e-5), pytest.approx(expected[1], rel=1e-5))
        torch.testing.assert_close(found[2], expected[2], rtol=1e-4, atol=1e-5)
        assert found[3] == expected[3]


def embedding_noise(folder):
    args = TrainingArguments(folder, max_steps=1, learning_rate=0, neftune_noise_alpha=5)
    trainer = FlashPipeTrainer(tiny_model(), args, train_dataset=rows(), flashpipe=FlashPipePlugin(partition="even"))
    model, seen = trainer.model.model, []
    model.embed_tokens.register_forward_hook(lambda _, __, output: seen.append(output.detach()))
    model.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(seen.pop() - inputs[0].detach()))
    trainer.train()
    in_training = max(float(noise.abs().max()) for noise in seen)
    trainer.evaluate(rows(2))
    return in_training, float(seen[-1].abs().max())


def test_neftune_s_noise_goes_by_the_padded_length_and_only_in_training(ranks, tmp_path):
    bound = 5 / (len(rows()[0]["input_ids"]) * 32) ** 0.5
    assert ranks(1).run(embedding_noise, tmp_path) == [(pytest.approx(bound, rel=0.01), 0)]
