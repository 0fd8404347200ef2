"""What can't give DDP's result raises at its line, and a script that fails after an update leaves its weights."""

import atexit
import contextlib
import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from hf_flashpipe import FlashPipeError
from hf_flashpipe.commands import run_recipe
from tests.integrations.launch.idioms import Script
from tests.integrations.launch.launches import launched
from tests.ranks import forking, free_port, join_launch

MISTAKES = {}


def refused(message):
    return lambda function: MISTAKES.setdefault(function.__name__, (function, message))


@refused("reaches a call's .loss on only some processes")
def leave_a_loss_out_on_one_process(script, model):
    wrapped = script.accelerator.prepare(model)
    sum([wrapped(**script.batch).loss, wrapped(**script.batch).loss][: 1 + script.rank]).backward()


@refused("weights have changed since the call")
def run_a_backward_after_an_update(script, model):
    script.train(model)
    late = script.wrapped(script.batch["input_ids"]).logits
    script.train_on()
    late.sum().backward()


@refused("weights have changed since the call")
def write_between_a_call_and_its_backward(script, model):
    logits = script.accelerator.prepare(model)(script.batch["input_ids"]).logits
    model.model.norm.weight.data.mul_(2)
    logits.sum().backward()


@refused("no hook or retain_grad on the hidden states")
def keep_the_gradient_of_a_hidden_state(script, model):
    outputs = script.accelerator.prepare(model)(script.batch["input_ids"], output_hidden_states=True)
    outputs.hidden_states[2].retain_grad()
    outputs.logits.sum().backward()


@refused("allows a plain backward only")
def take_the_gradient_of_a_hidden_state(script, model):
    outputs = script.accelerator.prepare(model)(script.batch["input_ids"], output_hidden_states=True)
    torch.autograd.grad(outputs.logits.sum() + outputs.hidden_states[2].sum(), outputs.hidden_states[2])


@refused("have written different values to model.norm.weight")
def write_on_the_first_process_and_train_on(script, model):
    script.train(model, after=lambda: script.is_first and model.model.norm.weight.data.add_(1))


@refused("different gradients for model.norm.weight")
def change_one_process_s_gradient(script, model):
    script.train(model, before=lambda: model.model.norm.weight.grad.mul_(1 + script.rank))


@refused("different gradients for .* Call the model that `prepare` returned")
def bypass_the_wrapper(script, model):
    script.train(model)
    model(**script.batch).loss.backward()
    script.optimizer.step()


@refused("optimizers have different settings")
def use_different_learning_rates(script, model):
    script.train(model, torch.optim.SGD(model.parameters(), lr=0.1 + script.rank))


@refused("after a backward under no_sync")
def clip_in_the_middle_of_an_accumulation(script, model):
    with (wrapped := script.accelerator.prepare(model)).no_sync():
        wrapped(**script.batch).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)


@refused("after a backward under no_sync")
def read_a_gradient_in_the_middle_of_an_accumulation(script, model):
    with (wrapped := script.accelerator.prepare(model)).no_sync():
        wrapped(**script.batch).loss.backward()
    model.model.norm.weight.grad.norm()


@refused("no autograd.grad")
def take_gradients_of_a_step_s_loss(script, model):
    torch.autograd.grad(script.accelerator.prepare(model)(**script.batch).loss, model.lm_head.weight, allow_unused=True)


@refused("have changed since this call")
def read_logits_after_the_update(script, model):
    seen = []
    script.train(model, loss=lambda outputs: seen.append(outputs) or outputs.loss, after=lambda: seen[-1].logits)


@refused("was overwritten after from_pretrained")
def overwrite_the_checkpoint_in_place(script, _):
    own = shutil.copytree(script.source, script.folder / str(script.rank))
    model = AutoModelForCausalLM.from_pretrained(own)
    (own / "model.safetensors").write_bytes(b"")
    model.lm_head.weight.sum()


@refused("optimizer.step.. needs every stage")
def update_on_the_first_process_alone(script, model):
    script.train(model)
    script.wrapped(**script.batch).loss.backward()
    try:
        if script.is_first:
            script.optimizer.step()
    finally:
        torch.distributed.barrier()


def refusal_of(name, source, folder):
    script = Script(source, folder)
    try:
        MISTAKES[name][0](script, script.load())
    except FlashPipeError as error:
        return str(error)
    return "no error"


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_refused_with_its_cause(name, sources, processes, tmp_path):
    first, _ = processes("ours", 2).run(launched, refusal_of, name, sources[True], tmp_path)
    assert re.search(MISTAKES[name][1], first)


FAILS = """
import sys, torch
from tests.integrations.launch.idioms import Script
from hf_flashpipe.models.chunk import ModelChunk
script = Script(sys.argv[1], None)
model = script.with_lora() if sys.argv[2] == "adapter" else script.load()
script.train(model)
torch.save(model.state_dict(), f"{script.rank}.pt")
torch.distributed.barrier()
%s
torch.distributed.barrier()
"""
FAILURES = {
    "on all": ("model", "1 / 0"),
    "on the second alone": ("adapter", "1 / (script.rank - 1)"),
    "refused": ("model", "script.train_on(before=lambda: model.lm_head.weight.grad.mul_(1 + script.rank))"),
    "inside a step": ("model", "if script.rank: ModelChunk.forward = None\nscript.train_on()"),
    "by an exit": ("adapter", "sys.exit(3)"),
    "after a save": (None, "model.save_pretrained('saved')\n1 / 0"),
}


def launch_rank(rank, port, folder, *arguments):
    join_launch(rank, 2, port)
    os.chdir(folder)
    os.dup2(os.open(f"{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    sys.argv = ["run", "--config", "plugin.yaml", "script.py", *map(str, arguments)]
    run_recipe._SECONDS_FOR_FIRST_RANK = 0
    runpy.run_module("hf_flashpipe.run", run_name="__main__")


def run_to_the_end(script, folder, *arguments, launch=launch_rank):
    """Return the exit codes."""
    (folder / "script.py").write_text(script)
    (folder / "plugin.yaml").write_text("flashpipe: {partition: even}")
    port = free_port()
    ranks = [forking().Process(target=launch, args=(rank, port, folder, *arguments)) for rank in (0, 1)]
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(60)
        return [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            process.kill()


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.sample(2)
def test_a_script_that_fails_after_an_update_leaves_its_weights(failure, sources, tmp_path):
    kind, code = FAILURES[failure]
    assert all(run_to_the_end(FAILS % code, tmp_path, sources[True], kind))
    places = set(re.findall(r"are kept in (\S+),", "".join(log.read_text() for log in tmp_path.glob("*.log"))))
    assert set(map(Path, places)) == set(tmp_path.glob("*rescued*")) and len(places) == (kind is not None)
    for place in places:
        base = AutoModelForCausalLM.from_pretrained(sources[True] if kind == "adapter" else place)
        rescued = PeftModel.from_pretrained(base, place) if kind == "adapter" else base
        torch.testing.assert_close(rescued.state_dict(), torch.load(tmp_path / "0.pt"), rtol=0, atol=0)


def launch_rank_and_exit(*arguments):
    with contextlib.suppress(SystemExit):
        launch_rank(*arguments)
    atexit._run_exitfuncs()  # multiprocessing's children don't


def test_an_exit_handler_on_the_first_process_can_still_save(sources, tmp_path):
    save_late = "lambda: (time.sleep(1), model.save_pretrained('out'))"
    code = f"import atexit, time\nif script.is_first: atexit.register({save_late})"
    assert run_to_the_end(FAILS % code, tmp_path, sources[True], "model", launch=launch_rank_and_exit) == [0, 0]
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(saved.state_dict(), torch.load(tmp_path / "0.pt"), rtol=0, atol=0)
