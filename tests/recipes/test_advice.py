"""What a refusal or a summary advises is typed in as it stands, and must work."""

import json
import re

import pytest

from hf_flashpipe import FlashPipeError
from hf_flashpipe.data.preview import summarise
from hf_flashpipe.models.weights.loading import Pretrained
from tests.data.marked import chat, pair
from tests.data.test_preferences import AS_CHATS, SIDES
from tests.recipes.runs import recipe_in
from tests.recipes.test_objectives import data_in
from tests.tiny import tiny_config, tiny_tokenizer

SETTING = re.compile(r"data\.\w+=[\w.\[\],]*[\w\]]")
LONG = "a" * 99


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("short"), tiny_tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.role }}:{{ turn.content }}</s>{% endfor %}"
    for part in (tiny_config(max_position_embeddings=96), tokenizer):
        part.save_pretrained(folder)
    return folder


@pytest.fixture
def summary(model, tmp_path):
    def summarised(row, *overrides):
        recipe = recipe_in(tmp_path, model, data_in(tmp_path, [row]), *overrides)
        return summarise(recipe.load_data(Pretrained(model))[0])

    return summarised


def refusal(summary, *arguments):
    with pytest.raises(FlashPipeError) as caught:
        summary(*arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("row", "overrides", "count"),
    [
        (pair("q", LONG), [], 3),
        (chat("q", LONG), ["data.row_per_answer=true"], 2),
        ({"prompt": "q", "chosen": LONG, "rejected": "b"}, ["objective=dpo"], 2),
        (pair("q", LONG) | {"label": True}, ["objective=kto"], 2),
        (chat("q", {"role": "assistant", "content": "a", "thinking": "t"}), [], 2),
    ],
    ids=["a long pair", "a long answer", "DPO", "KTO", "reasoning"],
)
def test_each_setting_that_a_refusal_offers_is_taken(row, overrides, count, summary):
    offered = SETTING.findall(refusal(summary, row, *overrides))
    assert len(offered) == count and all("train: " in summary(row, *overrides, one) for one in offered)


@pytest.mark.parametrize("form", ["a prompt", "messages", "whole chats", "ShareGPT", "Alpaca", "OpenAI"])
def test_preference_data_can_be_trained_on_in_both_ways_that_are_advised(form, summary):
    message = refusal(summary, AS_CHATS[form])
    assert "`objective: dpo`" in message and "preference pairs" in summary(AS_CHATS[form], "objective=dpo")
    assert " 1 rows" in summary(AS_CHATS[form], *SETTING.findall(message))


def test_the_summary_advises_windows_only_where_they_are_taken(summary):
    [setting] = SETTING.findall(summary(pair("q", LONG), "data.max_length=8"))
    assert "; 0 cut" in summary(pair("q", LONG), "data.max_length=8", setting)
    cut = summary({"prompt": "q", "chosen": LONG, "rejected": "b"}, "objective=dpo", "data.max_length=8")
    assert "; 1 cut" in cut and "windows" not in cut


def test_plain_pairs_become_chats_as_advised(summary):
    row, asked = {"q": "Q", **SIDES}, ("objective=dpo", "data.chat_template=default")
    assert "in data.instruction, in place of data.prompt" in refusal(summary, row, *asked, "data.prompt=q")
    assert "default chat template" in summary(row, *asked, "data.instruction=q")
    assert "in messages" in summary(row | {"s": "S"}, *asked, "data.prompt=q", "data.system=s")


def test_a_column_that_may_be_the_question_can_be_named_or_ignored(summary):
    row = {"frage": "Wo ist es?", "chosen": "In Lima", "rejected": "In Cusco"}
    assert "set data.prompt to 'frage'" in refusal(summary, row, "objective=dpo")
    for fix in ("data.prompt=frage", f"data.ignore_columns={json.dumps(['frage'])}"):
        assert "train: " in summary(row, "objective=dpo", fix)


@pytest.mark.parametrize("given", ["lora.lora_r", "lora.alpha", "training.max_seq_length", "data.epochs", "lr"])
def test_the_key_that_is_suggested_is_taken(given, summary):
    [meant] = re.findall(r"Did you mean (\S+)\?", refusal(summary, pair("q", "a"), f"{given}=8"))
    assert "train: " in summary(pair("q", "a"), f"{meant}=8")
