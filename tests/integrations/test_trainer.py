import dataclasses
import importlib
import os
from unittest import mock

import pytest
import torch
import yaml
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import hf_flashpipe
from hf_flashpipe import FlashPipeError, FlashPipePlugin, FlashPipeTrainer
from hf_flashpipe.pipeline.pipeline import Pipeline
from tests.ranks import Ranks
from tests.tiny import assert_same_weights, rows, tiny_model


def train(source, target, *, stock=False, by_name=False, **options):
    args = TrainingArguments(
        output_dir=target,
        per_device_train_batch_size=3,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        optim="sgd",
        learning_rate=0.3,
        logging_steps=1,
        eval_strategy="epoch",
        save_steps=4,
        include_num_input_tokens_seen="non_padding",
        disable_tqdm=True,
        **options,
    )
    model = source if by_name else AutoModelForCausalLM.from_pretrained(source)
    data = {"train_dataset": rows(14), "eval_dataset": rows(6)}
    plugin = FlashPipePlugin(num_microbatches=2)
    trainer = Trainer(model, args, **data) if stock else FlashPipeTrainer(model, args, **data, flashpipe=plugin)
    trainer.train()
    trainer.save_model()
    keys = ("step", "loss", "grad_norm", "learning_rate", "eval_loss", "num_input_tokens_seen")
    log = [{key: entry[key] for key in keys if key in entry} for entry in trainer.state.log_history]
    return log, trainer.get_total_train_batch_size(args)


@pytest.mark.parametrize(
    ("processes", "options"),
    [(1, {"by_name": True}), (2, {"gradient_checkpointing": True}), (3, {"by_name": True, "use_cpu": True})],
    ids=str,
)
@pytest.mark.sample(2)
def test_it_logs_and_saves_what_the_stock_trainer_does(processes, options, ranks, checkpoints, tmp_path):
    [(expected_log, expected_rows)] = ranks(1).run(train, checkpoints[True], tmp_path / "stock", stock=True)
    for log, rows_per_step in ranks(processes).run(train, checkpoints[True], tmp_path / "ours", **options):
        assert log == [pytest.approx(entry, rel=1e-5) for entry in expected_log]
        assert rows_per_step == expected_rows == 6
    for folder in (".", "checkpoint-4"):
        assert_same_weights(
            *(AutoModelForCausalLM.from_pretrained(tmp_path / run / folder) for run in ("ours", "stock"))
        )


def weights_stay_in_place(source, target):
    model = AutoModelForCausalLM.from_pretrained(source)
    places = {parameter: parameter.data_ptr() for parameter in model.parameters()}
    args = TrainingArguments(target, max_steps=1, save_strategy="no", disable_tqdm=True)
    FlashPipeTrainer(model, args, train_dataset=rows(), flashpipe=FlashPipePlugin(partition="even")).train()
    return all(parameter.data_ptr() == places[parameter] for parameter in model.parameters())


def test_no_weight_is_copied_on_a_cpu(ranks, checkpoints, tmp_path):
    assert ranks(2).run(weights_stay_in_place, checkpoints[False], tmp_path) == [True, True]


def arguments_before_any_plugin(source, target):
    assert "ACCELERATE_USE_CPU" not in os.environ and not torch.distributed.is_initialized()
    args = TrainingArguments(target)
    assert args.world_size == 1
    return len(Pipeline.of(FlashPipeTrainer(source, args).model).plan.stages)


def test_cpu_processes_find_each_other_though_the_arguments_came_first(checkpoints, tmp_path):
    with Ranks(2) as fresh:
        assert fresh.run(arguments_before_any_plugin, checkpoints[True], tmp_path) == [2, 2]


@pytest.mark.parametrize(
    ("arguments", "keywords", "name"),
    [
        ({"fp16_full_eval": True}, {}, "fp16_full_eval"),
        ({"optim": "lomo"}, {}, "optim"),
        ({}, {"model_init": print}, "model_init"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(arguments, keywords, name, tmp_path):
    with pytest.raises(FlashPipeError, match=f"^{name} is set"):
        FlashPipeTrainer("never read", TrainingArguments(tmp_path, use_cpu=True, **arguments), **keywords)


def test_all_causes_of_a_refusal_come_in_one_message(tmp_path):
    args = TrainingArguments(tmp_path, use_cpu=True, optim="lomo", auto_find_batch_size=True)
    with pytest.raises(FlashPipeError) as refusal:
        FlashPipeTrainer(tiny_model(is_causal=False), args, peft_config=object())
    causes = [line.split()[0] for line in str(refusal.value).splitlines()]
    assert causes == ["auto_find_batch_size", "optim", "peft_config", "LlamaForCausalLM"]


def arguments_before_and_after(source, target, liger):
    args = TrainingArguments(target, max_steps=1, disable_tqdm=True, use_liger_kernel=liger, logging_steps=1)
    before, plugin = args.to_dict(), FlashPipePlugin(schedule="pipedream")
    with mock.patch("hf_flashpipe.pipeline.cutter.settle_layer_kernels"):
        FlashPipeTrainer(source, args, train_dataset=rows(), flashpipe=plugin).train()
    assert (args.to_dict(), type(args)) == (before, TrainingArguments)


@pytest.mark.parametrize("liger", [False, True])
def test_the_user_s_arguments_stay_as_they_were(liger, ranks, checkpoints, tmp_path):
    ranks(2).run(arguments_before_and_after, checkpoints[True], tmp_path, liger)


def prepare_with_a_stock_accelerator():
    with mock.patch.dict(os.environ, FLASHPIPE_CONFIG="plugin.yaml"):
        importlib.reload(hf_flashpipe)
    with pytest.warns(UserWarning, match="FLASHPIPE_CONFIG is set, but a stock Trainer or Accelerator doesn't read it"):
        Accelerator(cpu=True).prepare(torch.nn.Linear(2, 2))


def test_a_stock_accelerator_says_that_it_ignores_the_plugin_s_file():
    with Ranks(1) as fresh:
        fresh.run(prepare_with_a_stock_accelerator)


@pytest.mark.parametrize(
    "plugin",
    [FlashPipePlugin(), FlashPipePlugin(partition=(2, 3), schedule="1f1b", resume_despite=["data"], timeout_seconds=9)],
)
def test_a_plugin_is_written_back_to_yaml(plugin, tmp_path):
    plugin.to_yaml(tmp_path / "plugin.yaml")
    assert FlashPipePlugin.from_yaml(tmp_path / "plugin.yaml").to_section() == plugin.to_section()
    assert yaml.safe_load(yaml.safe_dump(dataclasses.asdict(plugin)))["schedule"] == "1f1b"
    assert plugin.to_section().keys() in (set(), {"partition", "schedule", "resume_despite", "timeout_seconds"})
