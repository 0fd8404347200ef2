"""A saved folder is what the whole model's own save would be, however the script asks for it."""

import contextlib
import json
import os
import stat
import sys
from unittest import mock

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TrainerCallback, TrainingArguments, default_data_collator
from transformers.integrations import integration_utils

from hf_flashpipe import FlashPipeError, FlashPipePlugin, FlashPipeTrainer
from hf_flashpipe.models.weights.adapters import add_adapters
from tests.checkpoints.test_resume import weight_bytes
from tests.pipelines import accelerator_for, assert_same_step
from tests.ranks import forking, free_port, join_launch
from tests.tiny import VOCABULARY, assert_same_weights, ragged_batch, rows, tiny_model, tiny_tokenizer


def save_beside_peft(source, folder, resize):
    accelerator, model = accelerator_for(), AutoModelForCausalLM.from_pretrained(source)
    torch.manual_seed(0)
    model.resize_token_embeddings(VOCABULARY + 8 * resize)
    model = get_peft_model(model, LoraConfig(init_lora_weights=False))
    if accelerator.is_main_process:
        model.save_pretrained(folder / "stock")
    accelerator.save_model(accelerator.prepare(model), folder / "ours")


@pytest.mark.parametrize(("tied", "resize"), [(True, True), (False, True), (True, False)])
def test_an_adapter_s_folder_holds_what_peft_s_own_does(tied, resize, ranks, checkpoints, tmp_path):
    ranks(3).run(save_beside_peft, checkpoints[tied], tmp_path, resize)
    ours, stock = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "stock"))
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    assert any("embed_tokens" in name for name in ours) == resize
    ours, stock = (json.loads((tmp_path / name / "adapter_config.json").read_text()) for name in ("ours", "stock"))
    assert ours == stock | {"target_modules": sorted(stock["target_modules"])} and ours["auto_mapping"]
    assert resize or isinstance(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours"), PeftModel)


def adapt_all_linear_layers(source, target):
    accelerator = accelerator_for(partition=[2, 3])
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    stage = accelerator.prepare(get_peft_model(accelerator.load_model(source), config))
    accelerator.save_model(stage, target)
    whole = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(source), target, is_trainable=True)
    assert sum(weight.requires_grad for weight in whole.parameters()) == 5 * 7 * 2
    assert_same_step(stage, whole, ragged_batch())


def test_all_linear_lists_every_rank_s_targets(ranks, checkpoints, tmp_path):
    ranks(2).run(adapt_all_linear_layers, checkpoints[True], tmp_path)


def start_from_the_weights(source, method):
    accelerator = accelerator_for()
    stage = accelerator.prepare(add_adapters(accelerator.load_model(source), LoraConfig(init_lora_weights=method), 0))
    whole = get_peft_model(AutoModelForCausalLM.from_pretrained(source), LoraConfig(init_lora_weights=method))
    assert_same_step(stage, whole, ragged_batch())


@pytest.mark.parametrize("method", ["pissa", "olora"])
def test_an_initialiser_that_reads_the_weights_gives_the_whole_model_s_adapters(method, ranks, checkpoints):
    ranks(2).run(start_from_the_weights, checkpoints[True], method)


def trainer_in(folder, model=None, timeout_seconds=120, **keywords):
    args = TrainingArguments(folder, max_steps=2, save_steps=1, disable_tqdm=True)
    plugin = FlashPipePlugin(partition="even", timeout_seconds=timeout_seconds)
    return FlashPipeTrainer(model or tiny_model(), args, train_dataset=rows(), flashpipe=plugin, **keywords)


class SavesOnTheFirstRank(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.is_world_process_zero:
            model.save_pretrained(f"{args.output_dir}/callback")


def save_in_every_way(folder):
    trainer = trainer_in(folder, callbacks=[SavesOnTheFirstRank], timeout_seconds=3)
    trainer.train()
    trainer.save_model(folder / "save_model")
    trainer.model.save_pretrained(folder / "save_pretrained")
    if trainer.accelerator.is_main_process:
        trainer.save_model(folder / "alone")
    trainer.accelerator.wait_for_everyone()
    if trainer.accelerator.is_main_process:
        with pytest.raises(FlashPipeError, match=r"save_model needs every stage.*Call it on every process"):
            trainer.save_model(folder / "never")
    torch.distributed.barrier()  # in which the others can't take part
    if trainer.accelerator.is_main_process:
        trainer.save_model(folder / "before_a_step")
    return trainer.model(**ragged_batch()).loss.item()  # which the others had gone on to


def test_a_save_on_the_first_rank_alone_works_or_fails_but_never_hangs(ranks, tmp_path):
    assert len(set(ranks(3).run(save_in_every_way, tmp_path))) == 1
    for name in ("save_model", "save_pretrained", "alone", "callback", "before_a_step"):
        assert weight_bytes(tmp_path / name) == weight_bytes(tmp_path / "checkpoint-2") != {}
    assert not (tmp_path / "never").exists()


def script_that_ends_with_a_save(rank, port, folder, ends_training):
    join_launch(rank, 2, port)
    with mock.patch("atexit.register") as at_exit:  # multiprocessing's children don't run those
        trainer = trainer_in(folder)
        trainer.train()
    if ends_training:
        trainer.accelerator.trackers = [tracker := mock.Mock()]
        trainer.accelerator.end_training()
        tracker.finish.assert_called_once()
    if rank == 0:
        trainer.save_model()
    del trainer
    for call in reversed(at_exit.call_args_list):
        call.args[0](*call.args[1:], **call.kwargs)
    assert torch.distributed.is_initialized() != ends_training


def run_to_the_end(script, *arguments):
    port = free_port()
    processes = [forking().Process(target=script, args=(rank, port, *arguments)) for rank in (0, 1)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]


@pytest.mark.parametrize("ends_training", [False, True])
def test_the_other_ranks_stay_for_a_save_that_ends_the_script(ends_training, tmp_path):
    run_to_the_end(script_that_ends_with_a_save, tmp_path, ends_training)
    assert weight_bytes(tmp_path) == weight_bytes(tmp_path / "checkpoint-2")


def script_that_destroys_its_group(rank, port, folder):
    join_launch(rank, 2, port)
    accelerator = accelerator_for()
    model = accelerator.prepare(tiny_model())
    torch.distributed.destroy_process_group()
    for use in (
        lambda: model.save_pretrained(folder / "model"),
        lambda: accelerator.save_state(folder / "state"),
        lambda: model.generate(torch.tensor([[1, 9]])),
        lambda: model(**ragged_batch()),
    ):
        with pytest.raises(FlashPipeError, match="process group was destroyed"):
            use()


def test_one_stage_never_passes_for_the_model_once_the_group_is_destroyed(tmp_path):
    run_to_the_end(script_that_destroys_its_group, tmp_path)
    assert not list(tmp_path.iterdir())


def log_to_a_mock_of_wandb(folder):
    wandb, uploaded = mock.MagicMock(), []
    wandb.Artifact().new_file.side_effect = lambda name, **_: uploaded.append(name) or mock.MagicMock()
    with (
        mock.patch.dict(os.environ, WANDB_LOG_MODEL="end"),
        mock.patch.object(integration_utils, "is_wandb_available", return_value=True),
    ):
        sys.modules.update(modules := {"wandb": wandb, "wandb.sdk.lib.config_util": wandb})
        try:
            trainer_in(
                folder, tiny_model(tie_word_embeddings=True), callbacks=[integration_utils.WandbCallback]
            ).train()
        finally:
            for name in modules:
                del sys.modules[name]
    return wandb.config.__setitem__.call_args and wandb.config.__setitem__.call_args.args, uploaded


def test_a_logging_callback_gets_the_whole_model_and_its_size(ranks, tmp_path):
    (logged, uploaded), _ = ranks(2).run(log_to_a_mock_of_wandb, tmp_path)
    assert logged == ("model/num_parameters", tiny_model(tie_word_embeddings=True).num_parameters())
    assert {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"} <= set(uploaded)


def train_and_save(folder, umask):
    model, before = tiny_model(), os.umask(umask)
    model.generation_config.temperature = 0.6  # without do_sample, which save_pretrained refuses
    try:
        trainer = trainer_in(
            folder / "out", model, processing_class=tiny_tokenizer(), data_collator=default_data_collator
        )
        trainer.train()
        trainer.save_model()
    finally:
        os.umask(before)
    assert_same_weights(model, AutoModelForCausalLM.from_pretrained(folder / "out"), tolerance=0)


def test_files_get_the_umask_s_rights_and_an_odd_generation_config_is_kept(ranks, tmp_path):
    ranks(2).run(train_and_save, tmp_path, 0o002)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "out").rglob("*")} == {0o664, 0o775}
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["temperature"] == 0.6


def steps_before_the_refusal(folder, fault, message):
    tokenizer = tiny_tokenizer()
    trainer = trainer_in(folder, processing_class=tokenizer)
    faults = {
        "tokenizer": mock.patch.object(tokenizer, "save_pretrained", side_effect=TypeError("not JSON")),
        "disk": mock.patch("shutil.disk_usage", return_value=mock.Mock(free=500_000)),  # the result alone would fit
    }
    if fault == "generation config":
        trainer.model.generation_config.suppress_tokens = object()
    with faults.get(fault, contextlib.nullcontext()), pytest.raises(FlashPipeError, match=message):
        trainer.train()
    return trainer.state.global_step


@pytest.mark.parametrize(
    ("fault", "message"),
    [("tokenizer", "TypeError: not JSON"), ("generation config", "Can't save to"), ("disk", "Make room")],
)
def test_what_a_save_needs_is_checked_before_the_first_step(fault, message, ranks, tmp_path):
    assert ranks(2).run(steps_before_the_refusal, tmp_path, fault, message) == [0, 0]
    assert not list(tmp_path.iterdir())
