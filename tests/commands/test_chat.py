import contextlib
import io
from unittest import mock

import pytest
import torch
from transformers import AutoTokenizer

from hf_flashpipe import cli
from hf_flashpipe.commands import chat as chat_command
from tests.commands.test_train import BIN, run
from tests.data.marked import chat
from tests.recipes.runs import loaded_as_the_card_says, run_on
from tests.recipes.test_objectives import data_in

OPTIONS = "--max_new_tokens", "5"


def talk(lines, *argv):
    with mock.patch("sys.stdin", io.StringIO(lines)), contextlib.redirect_stdout(printed := io.StringIO()):
        assert chat_command.main([*map(str, argv), *OPTIONS]) == 0
    return printed.getvalue()


def greedy(folder, ids):
    generated = loaded_as_the_card_says(folder).generate(input_ids=torch.tensor([ids]), max_new_tokens=5)
    return AutoTokenizer.from_pretrained(folder).decode(generated[0, len(ids) :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def adapter(ranks, checkpoints, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    settings = data_in(folder, [chat("Q", "A")]), "lora.target_modules=all-linear", "training.bf16=false"
    return run_on(ranks(2), folder, checkpoints[False], *settings, "training.max_steps=1")


def test_a_chat_keeps_its_turns_until_it_starts_anew_alone_and_on_a_pipeline(adapter, ranks):
    def answer(*turns):
        messages = [{"role": "system", "content": "S"}, *chat(*turns)["messages"]]
        encoded = AutoTokenizer.from_pretrained(adapter).apply_chat_template(messages, add_generation_prompt=True)
        return greedy(adapter, encoded["input_ids"])

    first, arguments = answer("a"), ("a\n\nb\n/new\nb\n", adapter, "--system", "S")
    expected = f"{first}\n{answer('a', first, 'b')}\n{answer('b')}\n"
    assert answer("a", first, "b") != answer("b") and talk(*arguments) == expected
    assert ranks(2).run(talk, *arguments) == [expected, ""]


def test_a_model_of_plain_prompts_is_asked_with_its_separator(ranks, checkpoints, tmp_path, capsys):
    out = run_on(
        ranks(2), tmp_path, checkpoints[False], "data.separator=' = '", "training.max_steps=1", "data.eval=null"
    )
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert talk("x\ny\n", out) == "".join(greedy(out, tokenizer(f"{text} = ").input_ids) + "\n" for text in "xy")
    assert cli.main(["chat", str(out), "--system", "S"]) == 1 and "no system prompt" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_the_command_passes_its_input_on_to_a_pipeline(adapter):
    status, output = run(
        "sh", "-c", f"echo a | {BIN}/flashpipe chat {adapter} --num_processes 2 {' '.join(OPTIONS)}", cwd="."
    )
    assert status == 0 and talk("a\n", adapter) in output
