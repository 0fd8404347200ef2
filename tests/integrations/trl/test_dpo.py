"""TRL's `DPOTrainer` in one process is the oracle."""

from unittest import mock

import pytest
import torch
from datasets import Dataset, load_from_disk
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer

from hf_flashpipe import FlashPipeDPOTrainer, FlashPipePlugin
from hf_flashpipe.integrations.trainer.preference import Preference
from hf_flashpipe.kernels import loss
from hf_flashpipe.models.objectives.preferences import DPO, DPO_LOSSES
from hf_flashpipe.pipeline.pipeline import Pipeline
from tests.integrations.trl.test_sft import saved_tensors
from tests.tiny import assert_same_gradients, relative_error, tiny_model, tiny_tokenizer

PAIRS = [
    {"prompt": "ask " * (1 + n % 3) + f"{n}:", "chosen": "yes" * (1 + n % 2), "rejected": "no" * (1 + n % 4)}
    for n in range(8)
]


def trainer_for(source, target, plugin, reference="none", **settings):
    defaults = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2}
    defaults |= {"max_steps": 3, "optim": "sgd", "learning_rate": 0.3, "beta": 0.5, "logging_steps": 1}
    defaults |= {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "bf16": False, "use_cpu": True}
    model, lora = str(source), LoraConfig(r=4, target_modules="all-linear", init_lora_weights=reference == "adapters")
    if reference == "a copy of the adapter":
        torch.manual_seed(0)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(source), lora)
    pairs = (
        load_from_disk(target.parent / "pairs")
        if settings.get("precompute_ref_log_probs")
        else Dataset.from_list(PAIRS)
    )
    return (DPOTrainer if plugin is None else FlashPipeDPOTrainer)(
        model,
        tiny_model(initializer_range=0.1) if reference == "another model" else None,
        DPOConfig(target, **defaults | settings),
        train_dataset=pairs,
        eval_dataset=pairs.take(3),
        processing_class=tiny_tokenizer(),
        peft_config=lora if reference == "adapters" else None,
        **{} if plugin is None else {"flashpipe": FlashPipePlugin(partition="even", num_microbatches=2, **plugin)},
    )


def script(source, target, plugin, reference, resume=None, **settings):
    """With adapters, and with another model, a pair's logits take several chunks."""
    trainer = trainer_for(source, target, plugin, reference, **settings)
    with mock.patch.object(loss, "LOGITS_PER_CHUNK", 300 if reference in ("adapters", "another model") else 2**20):
        trainer.train(resume)
    trainer.save_model()
    assert plugin is None or settings or (trainer.ref_model is None) == (reference != "another model")
    timed = ("runtime", "per_second", "flos", "time")
    return [
        {key: value for key, value in entry.items() if not key.endswith(timed)} for entry in trainer.state.log_history
    ]


def assert_same_log(log, expected):
    """Before the first update the rewards are 0 but for rounding, so which of two is larger is chance."""
    log, expected = ([entries[0] | {"rewards/accuracies": 0}, *entries[1:]] for entries in (log, expected))
    assert log == [pytest.approx(entry, rel=2e-4, abs=2e-5) for entry in expected]


@pytest.mark.parametrize("reference", ["none", "adapters", "a copy of the adapter", "another model"])
@pytest.mark.sample(2)
def test_it_logs_and_saves_what_dpo_trainer_does(reference, ranks, checkpoints, tmp_path):
    [expected] = ranks(1).run(script, checkpoints[False], tmp_path / "stock", None, reference)
    for log in ranks(2).run(script, checkpoints[False], tmp_path / "ours", {}, reference):
        assert_same_log(log, expected)
    ours, stock = saved_tensors(tmp_path / "ours"), saved_tensors(tmp_path / "stock")
    assert ours.keys() == stock.keys() and max(relative_error(ours[name], stock[name]) for name in stock) <= 1e-4


def test_the_reference_is_kept_through_a_resume_that_loads_the_trained_model(ranks, checkpoints, tmp_path):
    log, _ = ranks(2).run(script, checkpoints[False], tmp_path, {}, "none")
    resumed, _ = ranks(2).run(script, tmp_path / "checkpoint-2", tmp_path, {}, "none", str(tmp_path / "checkpoint-2"))
    assert resumed[3]["loss"] == log[3]["loss"] and resumed[3]["rewards/chosen"] == log[3]["rewards/chosen"] != 0


def gradients_of_each_loss(source, folder):
    ours, stock = (trainer_for(source, folder, plugin, "another model", label_smoothing=0.1) for plugin in ({}, None))
    batch = stock.data_collator([stock.train_dataset[index] for index in range(5)])
    for loss_types in (*([name] for name in DPO_LOSSES), ["sigmoid", "sft"]):
        weights = [0.7, 0.2][: len(loss_types)]
        stock.loss_types, stock.loss_weights, stock.args.discopop_tau = loss_types, weights, 2.0
        ours.losses.preference = Preference(DPO(0.5, loss_types, weights, 0.1, 2.0))
        losses = []
        for trainer in (ours, stock):
            trainer.model.train().zero_grad()
            losses.append(trainer.compute_loss(trainer.model, dict(batch)))
            losses[-1].backward()
        torch.testing.assert_close(*losses, rtol=1e-5, atol=0, msg=str(loss_types))
        assert_same_gradients(ours.model, stock.model)
    return Pipeline.of(ours.ref_model) is not None


def test_every_loss_type_has_trl_s_value_and_gradients(ranks, checkpoints, tmp_path):
    assert ranks(1).run(gradients_of_each_loss, checkpoints[True], tmp_path) == [True]


@pytest.mark.parametrize(
    ("reference", "settings"),
    [
        ("none", {"sync_ref_model": True, "ref_model_sync_steps": 1, "loss_type": ["aot"]}),
        ("adapters", {"ld_alpha": 0.5, "use_weighting": True, "f_divergence_type": "js_divergence"}),
        ("another model", {"ld_alpha": 0.5, "precompute_ref_log_probs": True}),
    ],
    ids=str,
)
@pytest.mark.sample(1)
def test_options_beyond_the_single_pass_run_trl_s_own_loss(reference, settings, ranks, checkpoints, tmp_path):
    Dataset.from_list(PAIRS).save_to_disk(tmp_path / "pairs")  # TRL shares what it precomputes through a file beside it
    [expected] = ranks(1).run(script, checkpoints[False], tmp_path / "stock", None, reference, **settings)
    for log in ranks(2).run(script, checkpoints[False], tmp_path / "ours", {}, reference, **settings):
        assert_same_log(log, expected)
