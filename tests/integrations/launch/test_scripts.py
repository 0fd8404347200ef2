"""The oracle is the same script under DDP: its log, step by step, and its saved weights."""

import copy
import gc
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
from transformers import AutoModelForCausalLM

from hf_flashpipe import run
from hf_flashpipe.distributed.handles import shared
from hf_flashpipe.distributed.handles.shared import wait_for_releases
from hf_flashpipe.distributed.handles.slot import Slot
from hf_flashpipe.models.handles import lazy
from hf_flashpipe.pipeline import notices
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.whole import alone
from hf_flashpipe.pipeline.whole.meeting import ONLY_SOME
from hf_flashpipe.pipeline.whole.model import WholeModel
from tests.hub import WRITER, Hub
from tests.integrations.launch.idioms import PROMPT, Script, adam
from tests.integrations.launch.launches import launched, under_ddp
from tests.integrations.test_untrained_tokens import save_base, trained_rows
from tests.integrations.test_uploads import on_hub
from tests.integrations.trl.test_dpo import assert_same_log
from tests.integrations.trl.test_sft import saved_tensors
from tests.ranks import LOOPBACK
from tests.tiny import relative_error

SCRIPTS = Path(__file__).parent / "scripts"


def run_script(name, arguments):
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
        runpy.run_path(str(SCRIPTS / name), run_name="__main__")


def count_steps_of(name, arguments):
    """So that a script which gives the right result through handles, slowly, doesn't pass for a pipeline."""
    with (
        mock.patch.object(Pipeline, "run", autospec=True, side_effect=Pipeline.run) as run,
        mock.patch.object(alone, "say_once") as said,
        mock.patch.object(notices, "say_once", said),
    ):
        run_script(name, arguments)
    return run.call_count, [call.args[0] for call in said.call_args_list if ONLY_SOME not in call.args[0]]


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
def test_a_script_means_what_it_does_under_ddp(name, variant, sources, processes, tmp_path):
    processes("ddp", 2).run(under_ddp, run_script, name, [sources[True], tmp_path / "ddp", variant])
    for steps, said in processes("ours", 2).run(
        launched, count_steps_of, name, [sources[True], tmp_path / "ours", variant]
    ):
        assert steps >= 6 and not said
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
    with mock.patch.object(run, "take_over"), mock.patch("sys.argv"), mock.patch("sys.path", sys.path[:]):
        return run.main([str(folder / "script.py"), str(source), str(folder / "saved")])


def test_a_script_may_save_after_it_has_left_the_process_group(sources, processes, tmp_path):
    source = sources[True]
    (tmp_path / "script.py").write_text(ENDS_BEFORE_IT_SAVES)
    assert processes("ours", 2).run(launched, end_and_then_save, source, tmp_path) == [0, 0]
    torch.testing.assert_close(saved_tensors(tmp_path / "saved"), saved_tensors(source), rtol=0, atol=0)


def push_with_an_untrained_end_token(source, folder):
    import peft
    import transformers

    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(source), peft.LoraConfig(task_type="CAUSAL_LM"))
    args = transformers.TrainingArguments(folder / "tuned", use_cpu=True, max_steps=1, push_to_hub=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer = transformers.Trainer(model, args, train_dataset=[{"input_ids": [1, 9, 2], "labels": [1, 9, 2]}] * 2)
        trainer.train()
    trainer.push_to_hub()
    assert any("look untrained" in str(warning.message) for warning in caught) == trainer.is_world_process_zero()


def test_a_script_pushes_to_the_hub_and_is_only_warned_of_an_untrained_end_token(processes, tmp_path):
    with Hub() as hub:
        arguments = hub.endpoint, WRITER, push_with_an_untrained_end_token, save_base(tmp_path, 2), tmp_path
        assert processes("ours", 2).run(launched, on_hub, *arguments) == [None, None]
    copy = hub.download("someone/tuned", tmp_path / "copy")
    assert len(saved_tensors(copy)) == 2 * 4 and trained_rows(copy) is None


def in_bfloat16(source, folder):
    script = Script(source, folder)
    model = script.load(dtype=torch.bfloat16)
    first, *_ = script.train(model, optimizer := adam(model))
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    last = script.train_on()[0]
    return first, last, {str(parameter.dtype) for parameter in model.parameters()}


def test_bfloat16_weights_stay_so_and_train(sources, processes, tmp_path):
    expected = processes("ddp", 2).run(under_ddp, in_bfloat16, sources[True], tmp_path)
    ours = processes("ours", 2).run(launched, in_bfloat16, sources[True], tmp_path)
    for (first, last, dtypes), (stock_first, stock_last, stock_dtypes) in zip(ours, expected, strict=True):
        assert first == pytest.approx(stock_first, rel=2**-8) and dtypes == stock_dtypes
        assert first - last == pytest.approx(stock_first - stock_last, rel=0.1)  # ours rounds updates at random


def held_bytes():
    wait_for_releases()
    torch.distributed.barrier()
    return sum(tensor.nbytes for tensor in shared._held.values())


def cut_and_drop(source, folder):
    script = Script(source, folder)
    with mock.patch.object(lazy, "run_loader", wraps=lazy.run_loader) as loader:
        model = script.with_lora().to(torch.float64).float()
        reads_before = loader.call_count - 1  # the first only finds the shapes
        with mock.patch("hf_flashpipe.pipeline.cutter.report") as report:
            script.train(model)
    whole, held = sum(parameter.nbytes for parameter in model.parameters()), held_bytes()
    plan = WholeModel.of(model).pipeline.plan
    del model, script, loader
    gc.collect()
    return reads_before, held / whole, held_bytes(), plan.workload, report.call_count


def test_a_model_is_cut_for_its_batch_holds_a_stage_s_memory_and_is_freed(sources, processes, tmp_path):
    results = processes("planned", 2).run(launched, cut_and_drop, sources[False], tmp_path, partition="profile")
    reads, shares, left, workloads, reports = zip(*results, strict=True)
    assert reads == (0, 0) and sum(shares) == pytest.approx(1) and max(shares) < 0.8 and left == (0, 0)
    assert (workloads[0].documents, workloads[0].document_length, reports) == (4, 9, (1, 0))


def count_reads_in_generate(source, device):
    model = AutoModelForCausalLM.from_pretrained(source).to(device)
    prompt = (PROMPT + torch.distributed.get_rank()).to(model.device)
    tokens = model.generate(prompt, min_new_tokens=4, max_new_tokens=4)
    before = Slot.reads_from_other_ranks
    assert torch.equal(model.generate(tokens[:, :-2], min_new_tokens=2, max_new_tokens=2), tokens)
    return Slot.reads_from_other_ranks - before


def test_generate_on_all_processes_runs_on_the_pipeline(sources, processes):
    assert processes("ours", 2).run(launched, count_reads_in_generate, sources[True], "cpu") == [0, 0]


def count_cuts_while_switching_checkpointing(source, folder):
    """As TRL does around each generation."""
    script = Script(source, folder)
    model = script.with_lora()
    script.train(model)
    with mock.patch.object(WholeModel, "_cut") as cut:
        script.train_on(before=model.gradient_checkpointing_disable, after=model.gradient_checkpointing_enable)
    return cut.call_count


def test_switching_checkpointing_does_not_cut_the_model_again(sources, processes, tmp_path):
    assert processes("ours", 2).run(launched, count_cuts_while_switching_checkpointing, sources[True], tmp_path) == [
        0,
        0,
    ]


def with_one_process(source, folder):
    script = Script(source, folder)
    model = script.load()
    return script.train(model, adam(model))[::3], script.wrapped is model


def test_one_process_gets_its_model_back_unwrapped(sources, processes, tmp_path):
    [(expected, _)] = processes("ddp", 1).run(under_ddp, with_one_process, sources[True], tmp_path)
    assert processes("ours", 1).run(launched, with_one_process, sources[True], tmp_path) == [
        (pytest.approx(expected), True)
    ]


@pytest.mark.exhaustive
def test_the_command_passes_arguments_on_and_names_the_line_at_fault(tmp_path):
    (tmp_path / "plugin.yaml").write_text("flashpipe: {partition: [4, 1]}")
    (tmp_path / "script.py").write_text("import sys\nprint(sys.argv[1:])\nfrom hf_flashpipe import FlashPipeTrainer\n")
    command = [
        Path(sys.executable).with_name("flashpipe"),
        "launch",
        "--config",
        "plugin.yaml",
        "script.py",
        "--config",
    ]
    ended = subprocess.run(
        command, cwd=tmp_path, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=200
    )
    assert ended.returncode == 1 and "['--config']" in ended.stdout
    assert "error: script.py, line 3, `from hf_flashpipe import FlashPipeTrainer`: FlashPipeTrainer is" in ended.stderr
