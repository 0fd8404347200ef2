"""The oracle is the same script under DDP: its log, step by step, and its saved weights."""

import json
import os
import runpy
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from hf_flashpipe.integrations.launch.scanning import refuse_by_line
from transformers import AutoModelForCausalLM

from hf_flashpipe import FlashPipeError, FlashPipePlugin, run
from hf_flashpipe.distributed.meetings import stand_by
from hf_flashpipe.integrations.launch.takeover import take_over
from hf_flashpipe.pipeline.pipeline import Pipeline
from tests.hub import WRITER, Hub
from tests.integrations.test_untrained_tokens import save_base, trained_rows
from tests.integrations.test_uploads import on_hub
from tests.integrations.trl.test_dpo import assert_same_log
from tests.integrations.trl.test_sft import saved_tensors
from tests.ranks import LOOPBACK, Ranks
from tests.tiny import relative_error, tiny_model, tiny_tokenizer

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    for part in (
        tiny_model(hidden_size=64, intermediate_size=64, head_dim=16, tie_word_embeddings=True),
        tiny_tokenizer(),
    ):
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def under_ddp():
    with Ranks(2) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def launched():
    """Of their own, as a launch changes a process for good."""
    with Ranks(2) as ranks:
        yield ranks


def as_launched():
    if FlashPipePlugin.of_the_script is None:
        take_over(FlashPipePlugin(partition="even", num_microbatches=3, timeout_seconds=30))
    Pipeline.by_name.clear()


def run_script(name, arguments, is_launched):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    if is_launched:
        as_launched()
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
        runpy.run_path(str(SCRIPTS / name), run_name="__main__")
    if is_launched:
        stand_by()
        return [len([*pipeline.model.parameters()]) for pipeline in Pipeline.by_name.values()]
    return None


def log_of(folder):
    log = json.loads((folder / "log.json").read_text())
    return [
        {key: 0 if key.endswith(("runtime", "per_second")) else value for key, value in entry.items()} for entry in log
    ]


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("with_trainer.py", "resized"),
        ("with_trainer.py", "subclass"),
        ("with_trl.py", "sft"),
        ("with_trl.py", "dpo"),
        ("with_accelerator.py", "full"),
        ("with_accelerator.py", "qlora"),
    ],
)
@pytest.mark.sample(3)
def test_a_script_means_what_it_does_under_ddp(name, variant, source, under_ddp, launched, tmp_path):
    under_ddp.run(run_script, name, [source, tmp_path / "ddp", variant], False)
    [first], [second] = launched.run(run_script, name, [source, tmp_path / "ours", variant], True)
    assert first != second, "each rank has its own layers of one model"
    log, expected = log_of(tmp_path / "ours"), log_of(tmp_path / "ddp")
    if variant == "dpo":
        assert_same_log(log, expected)
    else:
        assert log == [pytest.approx(entry, rel=2e-5) for entry in expected]
    ours, stock = saved_tensors(tmp_path / "ours"), saved_tensors(tmp_path / "ddp")
    assert ours.keys() == stock.keys() and max(relative_error(ours[key], stock[key]) for key in stock) <= 2e-5


ENDS_BEFORE_IT_SAVES = """
import sys, accelerate, torch, transformers
accelerator = accelerate.Accelerator(cpu=True)
model = accelerator.prepare(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]))
if accelerator.is_main_process:
    accelerator.end_training()
    model.save_pretrained(sys.argv[2])
else:
    torch.distributed.destroy_process_group()
sys.exit(0)
"""


def end_and_then_save(source, folder):
    as_launched()
    with mock.patch.object(run, "take_over"), mock.patch("sys.argv"), mock.patch("sys.path", sys.path[:]):
        return run.main([str(folder / "script.py"), str(source), str(folder / "saved")])


def test_a_script_may_save_after_it_has_left_the_process_group(source, launched, tmp_path):
    (tmp_path / "script.py").write_text(ENDS_BEFORE_IT_SAVES)
    assert launched.run(end_and_then_save, source, tmp_path) == [0, 0]
    torch.testing.assert_close(saved_tensors(tmp_path / "saved"), saved_tensors(source), rtol=0, atol=0)


def push_with_an_untrained_end_token(source, folder):
    as_launched()
    import peft
    import transformers

    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(source), peft.LoraConfig(task_type="CAUSAL_LM"))
    args = transformers.TrainingArguments(folder / "tuned", use_cpu=True, max_steps=1, push_to_hub=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer = transformers.Trainer(model, args, train_dataset=[{"input_ids": [1, 9, 2], "labels": [1, 9, 2]}] * 2)
    trainer.train()
    trainer.push_to_hub()
    assert any("look untrained" in str(warning.message) for warning in caught) == trainer.is_world_process_zero()


def test_a_script_pushes_to_the_hub_and_is_only_warned_of_an_untrained_end_token(launched, tmp_path):
    with Hub() as hub:
        arguments = hub.endpoint, WRITER, push_with_an_untrained_end_token, save_base(tmp_path, 2), tmp_path
        assert launched.run(on_hub, *arguments) == [None, None]
    copy = hub.download("someone/tuned", tmp_path / "copy")
    assert len(saved_tensors(copy)) == 2 * 4 and trained_rows(copy) is None


def mistakes(source, folder):
    as_launched()
    import accelerate
    import transformers

    args = transformers.Seq2SeqTrainingArguments(folder, use_cpu=True)
    accelerator, ids = accelerate.Accelerator(cpu=True), torch.tensor([[1, 9, 12]])
    with pytest.raises(FlashPipeError, match="inside main_process_first"), accelerator.main_process_first():
        try:
            AutoModelForCausalLM.from_pretrained(source)
        finally:
            if accelerator.is_main_process:
                torch.distributed.barrier()
    model = accelerator.prepare(AutoModelForCausalLM.from_pretrained(source))
    for mistake, message in [
        (lambda: model(input_ids=ids, labels=ids)["logits"], "never holds whole logits"),
        (
            lambda: (model(input_ids=ids, labels=ids).loss * (1 + accelerator.process_index)).backward(),
            "different numbers",
        ),
        (lambda: torch.save(model.state_dict(), folder / "part.pt"), "only its own part"),
        (
            lambda: transformers.Seq2SeqTrainer(model, args, train_dataset=[{"input_ids": ids[0]}]).train(),
            "may use Trainer",
        ),
    ]:
        with pytest.raises(FlashPipeError, match=message):
            mistake()


def test_what_would_mean_something_else_is_refused(source, launched, tmp_path):
    launched.run(mistakes, source, tmp_path)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("torch.save({'weights': model.module.state_dict()}, path)", "saves the model's state dict"),
        ("accelerator.save(accelerator.get_state_dict(net), path)", "saves the model's state dict"),
        ("from hf_flashpipe import FlashPipeTrainer", "imports flashpipe's own classes"),
    ],
)
def test_a_line_that_would_fail_after_training_is_refused_before_it(line, problem):
    harmless = "torch.save(optimizer.state_dict(), path)\nif args.push_to_hub:\n    trainer.push_to_hub()\n"
    with pytest.raises(FlashPipeError, match=rf"train\.py, line 4, {problem}"):
        refuse_by_line((harmless + line).encode(), "train.py")


@pytest.mark.exhaustive
def test_the_command_passes_arguments_on_and_names_the_line_at_fault(source, tmp_path):
    (tmp_path / "plugin.yaml").write_text("flashpipe: {partition: [4, 1]}")
    (tmp_path / "script.py").write_text(
        "import sys, torch, transformers\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[2])\n"
        "print(f'layers {sum(hasattr(layer, \"mlp\") for layer in model.model.layers)} {sys.argv[1]}', flush=True)\n"
        "ids = torch.tensor([[1, 9]])\n"
        "model(input_ids=ids, labels=ids).logits\n"
    )
    command = [
        Path(sys.executable).with_name("flashpipe"),
        "launch",
        "--config",
        "plugin.yaml",
        "script.py",
        "--config",
        source,
    ]
    ended = subprocess.run(
        command, cwd=tmp_path, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=200
    )
    assert ended.returncode == 1 and "layers 4 --config" in ended.stdout and "layers 1 --config" in ended.stdout
    assert "error: script.py, line 5, `model(input_ids=ids, labels=ids).logits`: A pipeline never" in ended.stderr
