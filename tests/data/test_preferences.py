import pytest

from hf_flashpipe import FlashPipeError
from tests.data.marked import call, chat, corpus_of, marked, pair, write_jsonl
from tests.tiny import tiny_tokenizer

DPO, KTO = {"chosen": "chosen", "rejected": "rejected"}, {"label": "label"}
SYSTEM = {"role": "system", "content": "S"}
QUESTION, GOOD = chat("Q", "A")["messages"]
BAD, SIDES = GOOD | {"content": "B"}, {"chosen": "A", "rejected": "B"}
CHATS = "".join(f"<s>### System:\nS\n\n### User:\nQ\n\n### Assistant:\n⟦{text}</s>⟧\n\n" for text in "AB")
PLAIN = "<s>Q\n⟦A</s>⟧<s>Q\n⟦B</s>⟧"


def shared(role, text):
    return {"from": role, "value": text}


AS_CHATS = {
    "a prompt": {"prompt": [SYSTEM, QUESTION], "chosen": [GOOD], "rejected": [BAD]},
    "messages": {"messages": [SYSTEM, QUESTION], "chosen": GOOD, "rejected": BAD},
    "plain answers": {"prompt": [SYSTEM, QUESTION], **SIDES},
    "a plain prompt": {"system": "S", "prompt": "Q", "chosen": [GOOD], "rejected": [BAD]},
    "whole chats": {"prompt": "Q", "chosen": [SYSTEM, QUESTION, GOOD], "rejected": [SYSTEM, QUESTION, BAD]},
    "a system prompt apart": {"prompt": [SYSTEM], "chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]},
    "the chosen answer in the prompt": {"messages": [SYSTEM, QUESTION, GOOD], **SIDES},
    "the rejected one": {"prompt": [SYSTEM, QUESTION, BAD], **SIDES},
    "text with a system prompt": {"system": "S", "question": "Q", **SIDES},
    "ShareGPT": {
        "conversations": [shared("system", "S"), shared("human", "Q")],
        "chosen": shared("gpt", "A"),
        "rejected": shared("gpt", "B"),
    },
    "Alpaca": {"system": "S", "instruction": "Q", "input": "", **SIDES},
    "Alpaca, ranked": {"system": "S", "instruction": "", "input": "Q", "output": ["A", "B"]},
    "OpenAI": {"input": {"messages": [SYSTEM, QUESTION]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
}


@pytest.mark.parametrize("form", AS_CHATS)
def test_every_form_of_a_preferred_chat_gives_the_same_tokens(form, tmp_path):
    assert marked(write_jsonl(tmp_path, AS_CHATS[form]), **DPO) == [CHATS]


@pytest.mark.parametrize("column", ["prompt", "Question", "query", "input"])
def test_a_plain_pair_keeps_its_question(column, tmp_path):
    assert marked(write_jsonl(tmp_path, {column: "Q", **SIDES}), **DPO) == [PLAIN]


@pytest.mark.parametrize("beside", [{"id": "row-1"}, {"prompt": "Is it?"}], ids=str)
def test_plain_answers_may_start_with_their_prompt(beside, tmp_path):
    path = write_jsonl(tmp_path, {"chosen": "Is it? No", "rejected": "Is it? Never"} | beside)
    assert marked(path, **DPO) == ["<s>Is it?⟦ No</s>⟧<s>Is it?⟦ Never</s>⟧"]


def test_an_answer_that_only_looks_like_its_prompt_keeps_its_start(tmp_path):
    path = write_jsonl(tmp_path, {"prompt": "2", "chosen": "24", "rejected": "25"})
    assert marked(path, **DPO) == ["<s>2\n⟦24</s>⟧<s>2\n⟦25</s>⟧"]
    [text] = marked(write_jsonl(tmp_path, pair([QUESTION, GOOD], [QUESTION, BAD])))
    assert text.count("\nQ\n") == 2 and "\nA</s>" in text and "⟦B</s>⟧" in text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"frage": "Wo ist es?", "chosen": "In Lima", "rejected": "In Cusco"}, "text in 'frage'"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "no prompt"),
        ({"messages": [QUESTION, GOOD | {"content": "C"}], **SIDES}, "neither the chosen nor the rejected"),
        ({"prompt": "R", "chosen": [QUESTION, GOOD], "rejected": [QUESTION, BAD]}, "one question in 'prompt'"),
        ({"instruction": "Q", "output": ["A", "B", "C"]}, "no two answers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pair_whose_question_is_in_doubt_is_refused(row, message, tmp_path):
    with pytest.raises(FlashPipeError, match=f"line 1, has .*{message}"):
        marked(write_jsonl(tmp_path, row), **DPO)


def test_pairs_with_equal_sides_are_counted_and_left_out(tmp_path):
    sides = ("A", "A"), ("long A", "long B"), ("A", "B")
    path = write_jsonl(tmp_path, *({"prompt": "Q", "chosen": good, "rejected": bad} for good, bad in sides))
    [warning] = corpus_of(path, max_length=7, **DPO).warnings
    assert marked(path, max_length=7, **DPO) == [PLAIN] and warning.startswith("2 of 3 rows")


def test_kto_judges_the_last_answer_alone_with_its_calls(tmp_path):
    result = {"role": "tool", "content": "4"}
    [text] = marked(write_jsonl(tmp_path, chat("Q", "A", "R", call("add", {}), result, BAD, label=False)), **KTO)
    assert text.count("⟦") == 2 and "\nA</s>" in text and "⟦<tool_call>" in text and "⟦B</s>⟧" in text


@pytest.mark.parametrize("end", ["</s>", "<|eot_id|>"])
def test_text_that_came_rendered_gets_no_second_end_token_or_separator(end, tmp_path):
    (tokenizer := tiny_tokenizer()).add_tokens([end], special_tokens=True)
    prompt = f"U:Q{end}\nA:"
    path = write_jsonl(tmp_path, {"prompt": prompt, "chosen": f"A{end}\n", "rejected": f"B{end}"})
    assert marked(path, tokenizer, **DPO) == [f"<s>{prompt}⟦A{end}⟧<s>{prompt}⟦B{end}⟧"]
    assert tokenizer.convert_tokens_to_ids(end) in corpus_of(path, tokenizer, **DPO).end_token_ids
    assert marked(write_jsonl(tmp_path, {"text": f"{prompt}A{end}\n"}), tokenizer) == [f"<s>⟦{prompt}A{end}⟧"]
    assert marked(write_jsonl(tmp_path, pair("Q\n", "A")), tokenizer) == ["<s>Q\n⟦A</s>⟧"]
