"""The families' stock templates, none with generation markers, are read from the copies that TRL installs."""

import importlib.util
import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from hf_flashpipe import FlashPipeError
from tests.data.marked import call, chat, corpus_of, marked, write_jsonl
from tests.tiny import tiny_tokenizer

STOCK = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
SPECIAL = re.compile(r"<\|\w+\|>|<(?:start|end)_of_turn>|\[/?(?:INST|TOOL_\w+|AVAILABLE_TOOLS)\]")
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]


def tokenizer_with(name):
    tokenizer, template = tiny_tokenizer(), (STOCK / f"{name}.jinja").read_text("utf-8")
    assert "endgeneration" not in template
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(template))), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def trained(text):
    return re.findall("⟦(.*?)⟧", text, re.DOTALL)


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("llama3", "{}<|eot_id|>", None),
        ("llama3_1", "{}<|eot_id|>", None),
        ("smollm2", "{}<|im_end|>", None),
        ("qwen2_5", "{}<|im_end|>", None),
        ("qwen3", "{}<|im_end|>", "<think>\n\n</think>\n\n{}<|im_end|>"),
        ("mistral", " {}</s>", None),
        ("mistral_medium_3_5", "{}</s>", None),
        ("olmo3_instruct", "{}<|im_end|>", "{}</s>"),
        ("gemma3", "{}<end_of_turn>", None),
        ("phi3", "{}<|end|>", None),
    ],
)
def test_labels_cover_exactly_the_assistants_turns_and_their_end_tokens(name, first, last, tmp_path):
    tokenizer = tokenizer_with(name)
    # The user quotes a whole turn, and the first answer is a word that the templates use themselves.
    quoted = tokenizer.apply_chat_template(chat("a", "user")["messages"], tokenize=False).replace("<s>", "").strip()
    messages = [{"role": "system", "content": "Be brief."}, *chat(quoted, "user", "And?", "Done.")["messages"]]
    path = write_jsonl(tmp_path, {"messages": messages})
    [text] = marked(path, tokenizer)
    assert trained(text) == [first.format("user"), (last or first).format("Done.")]
    assert text.index("⟦") > text.index(quoted) + len(quoted)
    [row] = corpus_of(path, tokenizer).parts["train"].tokens
    assert row["input_ids"] == tokenizer.apply_chat_template(messages)["input_ids"]
    assert row["input_ids"].count(tokenizer.bos_token_id) == ("bos_token" in tokenizer.chat_template)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama3_1", '{"name": "add", "parameters": {"x": 1}}<|eot_id|>'),
        ("qwen2_5", '<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call><|im_end|>'),
        ("qwen3", '<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call><|im_end|>'),
        ("qwen3_thinking_2507", '<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call><|im_end|>'),
        ("mistral_medium_3_5", '[TOOL_CALLS]add[ARGS]{"x": 1}</s>'),
    ],
)
def test_a_tool_call_is_trained_on_and_its_result_is_not(name, expected, tmp_path):
    result = {"role": "tool", "tool_call_id": "call12345", "content": "result"}
    rows = [chat("Q", call("add", given), result, "A", "R", "B", tools=TOOLS) for given in ({"x": 1}, '{"x":1}')]
    from_object, from_text = marked(write_jsonl(tmp_path, *rows), tokenizer_with(name))
    assert from_object == from_text and trained(from_text)[0] == expected and len(trained(from_text)) == 3
    assert "result" in from_text and "result" not in "".join(trained(from_text))


def test_turns_are_found_where_a_template_moves_the_system_prompt_to_the_last_question(tmp_path):
    tokenizer = tokenizer_with("mistral")
    tokenizer.chat_template = (
        "{% for turn in messages %}{% if turn.role == 'user' %}[INST]{{ messages[0].content if loop.last }}"
        "{{ turn.content }}[/INST]{% elif turn.role == 'assistant' %}{{ turn.content }}</s>{% endif %}{% endfor %}"
    )
    path = write_jsonl(tmp_path, chat("Q", "A", "R", "B", "T", system="Be brief. "))
    assert marked(path, tokenizer) == ["[INST]Q[/INST]⟦A</s>⟧[INST]R[/INST]⟦B</s>⟧[INST]Be brief. T[/INST]"]


def test_a_greeting_that_opens_the_chat_is_trained_on(tmp_path):
    path = write_jsonl(tmp_path, chat({"role": "assistant", "content": "Hi"}, {"role": "user", "content": "Bye"}))
    assert trained(*marked(path, tokenizer_with("smollm2"))) == ["Hi<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("smollm2", chat("Q", call("add", {})), "tool calls, which the chat template leaves out"),
        ("smollm2", chat("Q", "A", tools=TOOLS), "tool calls, which the chat template leaves out"),
        ("gptoss", chat("Q", {"role": "assistant", "content": "A", "thinking": "T"}, "Why?", "B"), "can't be found"),
        ("gemma", chat("Q", "A", system="S"), "System role not supported"),
    ],
)
def test_a_row_that_the_template_would_not_render_whole_is_named(name, row, message, tmp_path):
    with pytest.raises(FlashPipeError, match=f"line 2, .*{message}"):
        marked(write_jsonl(tmp_path, chat("Q", "A"), row), tokenizer_with(name))


def test_a_base_model_gets_the_default_template_which_is_saved_with_its_tokenizer(tmp_path):
    tokenizer, row = tiny_tokenizer(), chat("Q", "A", "R", "B")
    corpus = corpus_of(write_jsonl(tmp_path, row), tokenizer)
    assert corpus.template == "flashpipe's default chat template, as the model has none"
    tokenizer.save_pretrained(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        row["messages"], return_assistant_tokens_mask=True
    )
    [ours] = corpus.parts["train"].tokens
    assert ours["input_ids"] == saved["input_ids"]
    assert [int(label != -100) for label in ours["labels"]] == saved["assistant_masks"]


def test_a_template_can_be_taken_from_a_file_or_another_model(tmp_path):
    path, tokenizer = write_jsonl(tmp_path, chat("Q", "A")), tokenizer_with("llama3")
    tokenizer.save_pretrained(tmp_path / "instruct")
    for choice in (STOCK / "llama3.jinja", tmp_path / "instruct"):
        tokenizer.chat_template = None
        corpus = corpus_of(path, tokenizer, chat_template=str(choice))
        assert tokenizer.decode(corpus.end_token_ids) == "<|eot_id|>" and not corpus.warnings
    [warning] = corpus_of(path, chat_template=str(choice)).warnings  # this tokenizer lacks the template's tokens
    assert "won't learn to stop" in warning
    with pytest.raises(FlashPipeError, match=r"data\.chat_template is 'absent\.jinja'"):
        corpus_of(path, chat_template="absent.jinja")
