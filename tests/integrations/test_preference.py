import pytest
import torch
from datasets import Dataset
from transformers import TrainingArguments
from trl import KTOConfig, KTOTrainer

from hf_flashpipe import FlashPipePlugin, FlashPipeTrainer
from hf_flashpipe.integrations.trainer.preference import Preference
from hf_flashpipe.models.objectives.preferences import KTO
from hf_flashpipe.recipes.objective import WithMismatched, pad_judged
from tests.data.marked import corpus_of, write_jsonl
from tests.recipes.test_objectives import JUDGED
from tests.tiny import assert_same_gradients, tiny_model, tiny_tokenizer


def kto_step(folder):
    """TRL is given our batch, as it pairs prompts with other answers in its own way."""
    tokens = corpus_of(write_jsonl(folder, *JUDGED), label="label").parts["train"].tokens
    batch, settings = (
        pad_judged(list(map(WithMismatched(tokens, 64).__getitem__, range(8)))),
        {"beta": 0.3, "undesirable_weight": 2.0},
    )
    plugin = FlashPipePlugin(num_microbatches=3, partition="even")
    ours = FlashPipeTrainer(
        tiny_model(), TrainingArguments(folder), flashpipe=plugin, preference=Preference(KTO(**settings))
    )
    ours.ref_model = ours.accelerator.prepare_model(tiny_model(initializer_range=0.5))
    args = KTOConfig(folder, bf16=False, use_cpu=True, gradient_checkpointing=False, **settings)
    rows = Dataset.from_list(JUDGED)
    stock = KTOTrainer(
        tiny_model(), tiny_model(initializer_range=0.5), args, train_dataset=rows, processing_class=tiny_tokenizer()
    )
    masks = {
        "input_ids": batch["input_ids"],
        "attention_mask": batch["attention_mask"],
        "completion_mask": (batch["labels"] != -100).long(),
    }
    given = {
        prefix + name: values[half]
        for prefix, half in (("", slice(8)), ("KL_", slice(8, 16)))
        for name, values in masks.items()
    }
    losses = [
        trainer.compute_loss(trainer.model.train(), inputs)
        for trainer, inputs in ((ours, batch), (stock, given | {"label": batch["desirable"]}))
    ]
    torch.autograd.backward(losses)
    torch.testing.assert_close(*losses)
    assert_same_gradients(ours.model, stock.model)
    assert ours.losses.metrics["train"]["kl"][0] > 0
    stock._metrics["train"]["num_tokens"][0] /= ours.accelerator.num_processes  # each of which has had the same rows
    assert ours.losses.metrics["train"] == {
        name: pytest.approx(values, rel=1e-4) for name, values in stock._metrics["train"].items()
    }


def test_kto_has_trl_s_loss_gradients_and_metrics(ranks, tmp_path):
    ranks(2).run(kto_step, tmp_path)
