"""The families' templates are read from the copies that TRL installs."""

import importlib.util
import itertools
import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from hf_flashpipe import FlashPipeError
from hf_flashpipe.data.chats.markers import REASONING_KEYS
from hf_flashpipe.data.chats.templates import ChatTemplate
from hf_flashpipe.data.formats.columns import Row
from hf_flashpipe.data.formats.readers import find_schema
from hf_flashpipe.data.preview import summarise
from hf_flashpipe.data.rows import BadRow
from tests.data.marked import call, chat, corpus_of, marked, write_jsonl
from tests.tiny import tiny_tokenizer

STOCK = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
SPECIAL = re.compile(
    r"<\|\w+\|>|<\uff5c[^<>]+>|<turn\|>|<(?:start|end)_of_\w+>|\[/?(?:INST|TOOL_\w+|AVAILABLE_TOOLS)\]"
)
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}]


def tokenizer_with(name, adding=True):
    tokenizer, template = tiny_tokenizer(), (STOCK / f"{name}.jinja").read_text("utf-8")
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(template))) * adding, special_tokens=True)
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
        ("gptoss", chat("Q", {"role": "assistant", "tool_calls": 2 * call("add", {})["tool_calls"]}), "leaves out"),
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


def test_a_system_prompt_that_the_template_drops_is_refused_even_if_its_text_stands_elsewhere(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for t in messages if t.role != 'system' %}{{ t.content }}</s>{% endfor %}"
    with pytest.raises(FlashPipeError, match="line 1, has a turn by the system whose text the chat template leaves"):
        marked(write_jsonl(tmp_path, chat("Q", "A", system="A")), tokenizer)


def test_a_template_may_take_a_switch_out_of_the_system_prompt(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for t in messages %}{{ 'Off.' if t.content == '/no_think' else t.content + '</s>' }}{% endfor %}"
    )
    assert marked(write_jsonl(tmp_path, chat("Q", "A", system="/no_think")), tokenizer) == ["Off.Q</s>⟦A</s>⟧"]


def reasoned(thought, answer, inline):
    fields = {"content": f"<think>{thought}</think>{answer}"} if inline else {"reasoning_content": thought}
    return {"role": "assistant", "content": answer} | fields


@pytest.mark.parametrize("inline", [False, True])
def test_a_chat_whose_earlier_reasoning_would_be_dropped_gets_a_row_for_each_answer(inline, tmp_path):
    reasoning = chat("Q", reasoned("T", "A", inline), "R", reasoned("U", "B", inline))
    path, tokenizer = write_jsonl(tmp_path, chat("Q", "A", "R", "B"), reasoning), tokenizer_with("qwen3")
    whole, first, second = marked(path, tokenizer)
    assert trained(first + second) == [f"<think>\n{t}\n</think>\n\n{a}<|im_end|>" for t, a in ("TA", "UB")]
    assert "\nA<|im_end|>" in second and len(trained(whole)) == 2
    assert "1 of its chats became a row for each answer" in summarise(corpus := corpus_of(path, tokenizer))
    assert not corpus.warnings and len(marked(path, tokenizer, row_per_answer=True)) == 4
    [warning] = corpus_of(path, tokenizer, row_per_answer=False).warnings
    assert warning.startswith(f"1 of the turns in {path}, the first at line 2, lose")


@pytest.mark.parametrize(("given", "read"), itertools.permutations(REASONING_KEYS, 2))
def test_reasoning_reaches_the_template_under_the_name_that_it_reads(given, read, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for t in messages %}{{ t.KEY }}{{ t.content }}</s>{% endfor %}".replace("KEY", read)
    path = write_jsonl(tmp_path, chat("Q", {"role": "assistant", "content": "A", given: "T"}))
    assert marked(path, tokenizer) == ["Q</s>⟦TA</s>⟧"]


@pytest.mark.parametrize(
    ("name", "row", "word", "loss"),
    [
        (
            "smollm2",
            chat("Q", reasoned("T", "A", False), "R", reasoned("U", "B", False)),
            "reasoning",
            "^2 of .* never",
        ),
        ("deepseek_r1_distill", chat("Q", reasoned("T", "A", True)), "reasoning", "^1 of .* never writes"),
        ("llama3_1", chat("Q", call("add", {}) | {"content": "Let me see."}), "text", "^1 of .* beside a tool call"),
    ],
)
def test_turns_that_would_lose_something_are_refused_until_that_is_meant(name, row, word, loss, tmp_path):
    path = write_jsonl(tmp_path, row)
    with pytest.raises(FlashPipeError, match=rf"line 1, has .* data\.allow_dropped=\[{word}\]"):
        corpus_of(path, tokenizer_with(name))
    [warning] = corpus_of(path, tokenizer_with(name), allow_dropped=[word]).warnings
    assert re.search(loss, warning) and not corpus_of(path, tokenizer_with(name), chat_template="default").warnings


def test_a_user_s_turn_that_asks_to_be_trained_on_is_counted(tmp_path):
    [warning] = corpus_of(write_jsonl(tmp_path, chat({"role": "user", "content": "Q", "train": True}, "A"))).warnings
    assert re.search("^1 of .* not the assistant's", warning)


def test_keywords_reach_the_template_from_the_recipe_or_the_row(tmp_path):
    def text(row, **settings):
        return marked(write_jsonl(tmp_path, row), tokenizer_with("qwen3"), **settings)[0]

    off = {"enable_thinking": False}
    assert "⟦<think>" in text(chat("Q", "A")) and "</think>\n\n⟦A" in text(chat("Q", "A"), template_keywords=off)
    assert text(chat("Q", "A", chat_template_kwargs=off)) == text(chat("Q", "A"), template_keywords=off)
    with pytest.raises(FlashPipeError, match="template_keywords has enable_thinkng, which the chat template doesn't"):
        text(chat("Q", "A"), template_keywords={"enable_thinkng": False})


RESULT = {"role": "tool", "name": "add", "tool_call_id": "call12345", "content": "RESULT"}
CHATS = [
    chat("ASKED", "SAID"),
    chat("ASKED", "SAID", "ASKED", "SAID", "ASKED", "SAID", system="TOLD"),
    chat("ASKED", reasoned("MUSED", "SAID", True), "ASKED", reasoned("MUSED", "SAID", True)),
    chat("ASKED", reasoned("MUSED", "SAID", False), "ASKED", reasoned("MUSED", "SAID", False)),
    chat("ASKED", call("add", {"x": "SAID"}), RESULT, "SAID", "ASKED", "SAID", tools=TOOLS),
]
EVERY = sorted(path.stem for path in STOCK.glob("*.jinja"))


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.sample(50)
def test_under_every_template_of_trl_s_only_the_assistant_s_own_text_is_trained_on(name):
    """With and without the template's tokens in the tokenizer. Only a system prompt or tools may be refused."""
    for knows_tokens in (True, False):
        template = ChatTemplate(tokenizer_with(name, knows_tokens))
        for row in CHATS:
            example = find_schema(row, {}).format.read(Row(row))
            try:
                rendered = template.render(example)
            except BadRow:
                assert "system" in row or "tools" in row
                continue
            spans = [rendered.text[start:stop] for start, stop in rendered.trained_spans]
            assert len(spans) == sum(turn["role"] == "assistant" for turn in row["messages"]), spans
            assert all(span.count("SAID") == 1 for span in spans), spans
            assert sum(span.count("MUSED") for span in spans) == rendered.text.count("MUSED"), spans
            own = "".join(span.removesuffix("<|user|>") for span in spans)  # with which GLM ends its turn
            assert not re.search(r"ASKED|TOLD|RESULT|Adds|(?<!to=)[Uu]ser|USER|[Ss]ystem", own), spans
            assert not any(re.match(r"\W*(im_start\W*)?(assistant|model)", span, re.IGNORECASE) for span in spans), (
                spans
            )
            if knows_tokens and template.end_tokens and "tools" not in row:
                assert all(span.endswith(tuple(template.end_tokens)) for span in spans), spans
