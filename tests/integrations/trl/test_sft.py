import signal

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PromptTuningConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback
from trl import SFTConfig, SFTTrainer

from hf_flashpipe import FlashPipeError, FlashPipePlugin, FlashPipeSFTTrainer
from hf_flashpipe.checkpoints.tensor_store import holds_tensors
from hf_flashpipe.data.chats.templates import DEFAULT_TEMPLATE
from tests.data.marked import chat, pair
from tests.tiny import relative_error, tiny_model, tiny_tokenizer

WORDS = [("word " * (1 + 7 * row % 5) + str(row), "answer"[: 1 + row % 6]) for row in range(16)]
ROWS = {
    "pairs": [pair(*words) for words in WORDS],
    "text": [{"text": " ".join(words)} for words in WORDS],
    "chats": [chat(*words) for words in WORDS],
}


class Steps(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, args, state, control, **_):
        self.seen.append(state.global_step)


def script(source, target, *, pipeline, rows, lora=False, whole=False, quantized=False, **options):
    """A TRL script, in which a pipeline changes the class and adds one argument."""
    args = SFTConfig(
        target,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=3,
        optim="sgd",
        learning_rate=0.3,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        max_length=64,
        bf16=False,
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    tokenizer, steps = tiny_tokenizer(), Steps()
    tokenizer.chat_template = DEFAULT_TEMPLATE
    trainer = (FlashPipeSFTTrainer if pipeline else SFTTrainer)(
        AutoModelForCausalLM.from_pretrained(source) if whole else str(source),
        args,
        train_dataset=Dataset.from_list(ROWS[rows]),
        eval_dataset=Dataset.from_list(ROWS[rows][:5]),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=4, target_modules="all-linear") if lora else None,
        callbacks=[steps],
        **{"quantization_config": BitsAndBytesConfig(load_in_4bit=True)} if quantized else {},
        **{"flashpipe": FlashPipePlugin(partition="even")} if pipeline else {},
    )
    trainer.train()
    trainer.save_model()
    keys = (
        "step",
        "loss",
        "grad_norm",
        "learning_rate",
        "eval_loss",
        "aux_loss",
        "entropy",
        "mean_token_accuracy",
        "num_tokens",
        "eval_entropy",
        "eval_mean_token_accuracy",
        "eval_num_tokens",
    )
    return [{key: entry[key] for key in keys if key in entry} for entry in trainer.state.log_history], steps.seen


def saved_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize(
    "options",
    [
        # The greatest loss is not the last one, so the model that is saved must have been loaded again.
        {"rows": "pairs", "load_best_model_at_end": True, "greater_is_better": True},
        {"rows": "text", "packing": True, "lora": True},
        {"rows": "pairs", "packing": True, "lora": True, "whole": True},
        {"rows": "text", "packing": True, "packing_strategy": "wrapped", "whole": True},
        {"rows": "chats", "assistant_only_loss": True, "loss_type": "dft"},
    ],
    ids=str,
)
@pytest.mark.sample(2)
def test_it_logs_and_saves_what_sft_trainer_does(options, ranks, checkpoints, tmp_path):
    assert_same_run(ranks, checkpoints[True], tmp_path, **options)


def test_it_adds_and_logs_the_balancing_loss_as_sft_trainer_does(ranks, tmp_path):
    tiny_model("mixtral", num_local_experts=4, router_aux_loss_coef=0.5).save_pretrained(tmp_path / "model")
    assert "aux_loss" in assert_same_run(ranks, tmp_path / "model", tmp_path, rows="pairs")[0]


@pytest.mark.exhaustive
def test_it_quantizes_a_model_that_it_loads(ranks, tmp_path):
    """Only until the first update: TRL rounds a 4-bit model's adapters to bf16, where we keep them in float32."""
    tiny_model(hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(source := tmp_path / "model")
    options = {"rows": "pairs", "lora": True}
    [(expected, _)] = ranks(1).run(script, source, tmp_path / "stock", pipeline=False, quantized=True, **options)
    (log, _), _ = ranks(2).run(script, source, tmp_path / "ours", pipeline=True, quantized=True, **options)
    assert log[0]["loss"] == pytest.approx(expected[0]["loss"], rel=1e-6)
    assert {tensor.dtype for tensor in saved_tensors(tmp_path / "ours").values()} == {torch.float32}


def assert_same_run(ranks, source, tmp_path, **options):
    [(expected, _)] = ranks(1).run(script, source, tmp_path / "stock", pipeline=False, **options)
    for log, steps in ranks(2).run(script, source, tmp_path / "ours", pipeline=True, **options):
        assert log == [pytest.approx(entry, rel=1e-5) for entry in expected] and steps == [1, 2, 3]
    ours, stock = saved_tensors(tmp_path / "ours"), saved_tensors(tmp_path / "stock")
    assert ours.keys() == stock.keys() and max(relative_error(ours[name], stock[name]) for name in stock) <= 1e-5
    return expected


def loaded_by_name(source, target):
    args = SFTConfig(target, use_cpu=True, model_init_kwargs={"dtype": "bfloat16"}, max_steps=1, disable_tqdm=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.PreTrainedModel.from_pretrained", lambda *_, **__: pytest.fail("loaded whole"))
        trainer = FlashPipeSFTTrainer(
            source, args, train_dataset=Dataset.from_list(ROWS["text"]), peft_config=LoraConfig()
        )
    assert trainer.train().training_loss > 0
    return {(parameter.requires_grad, parameter.dtype) for parameter in trainer.model.parameters()}


def test_with_trls_defaults_and_a_name_each_rank_reads_its_own_part(ranks, checkpoints, tmp_path):
    expected = {(True, torch.float32), (False, torch.bfloat16)}
    assert ranks(2).run(loaded_by_name, checkpoints[False], tmp_path) == [expected, expected]


@pytest.mark.parametrize(
    ("arguments", "keywords", "name"),
    [
        ({"loss_type": "dft"}, {"token_loss": print}, "token_loss"),
        ({"activation_offloading": True}, {}, "activation_offloading"),
        ({}, {"peft_config": PromptTuningConfig(num_virtual_tokens=2)}, "peft_config"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(arguments, keywords, name, tmp_path):
    with pytest.raises(FlashPipeError, match=f"^{name} is set"):
        FlashPipeSFTTrainer("never read", SFTConfig(tmp_path, use_cpu=True, bf16=False, **arguments), **keywords)


def stopped_by_a_signal(source, target):
    class Signal(TrainerCallback):
        def on_step_begin(self, *_, **__):
            signal.raise_signal(signal.SIGTERM)

    args = SFTConfig(target, use_cpu=True, bf16=False, max_steps=9, save_only_model=True)
    rows, plugin = Dataset.from_list(ROWS["text"]), FlashPipePlugin(partition="even")
    with pytest.raises(SystemExit, match="143"):
        FlashPipeSFTTrainer(source, args, train_dataset=rows, callbacks=[Signal()], flashpipe=plugin).train()


def test_a_signal_leaves_a_checkpoint_that_can_be_resumed(ranks, checkpoints, tmp_path):
    ranks(1).run(stopped_by_a_signal, checkpoints[False], tmp_path)
    assert holds_tensors(tmp_path / "checkpoint-1")
