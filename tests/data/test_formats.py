import json

import pytest
from datasets import Dataset

from hf_flashpipe import FlashPipeError
from hf_flashpipe.data.preview import summarise
from hf_flashpipe.limits import MAX_TURNS
from tests.data.marked import call, chat, corpus_of, marked, pair, write_jsonl

EXCHANGES = (
    "<s>### System:\nS\n\n### User:\nQ\n\n### Assistant:\n⟦A</s>⟧\n\n### User:\nR\n\nI\n\n### Assistant:\n⟦4</s>⟧\n\n"
)
TURNS = chat("Q", "A", "R\n\nI", "4")["messages"]


def gemini(role, content):
    return {"role": "model" if role == "assistant" else role, "parts": [{"text": content}]}


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"messages": [{"role": "system", "content": "S"}, *TURNS], "prompt": "Q"}, {}),
        ({"Messages": json.dumps(TURNS), "System": "S", "tools": ""}, {}),
        ({"dialogue": TURNS, "persona": "S"}, {"messages": "dialogue", "system": "persona"}),
        (chat("Q", {"Role": "Assistant", "Content": [{"type": "text", "text": "A"}]}, *TURNS[2:], system="S"), {}),
        (
            {"conversations": sharegpt(("system", "S"), ("Human", "Q"), ("GPT", "A"), ("human", "R\n\nI"), ("gpt", 4))},
            {},
        ),
        ({"instruction": "R", "input": "I", "output": 4, "system": "S", "history": [["Q", "A"]], "text": "no"}, {}),
        (chat("Q", {"role": "assistant", "content": [{"type": "text", "value": "A"}]}, *TURNS[2:], system="S"), {}),
        ({"messages": str(TURNS), "system": "S"}, {}),
        ({"systemInstruction": {"parts": [{"text": "S"}]}, "contents": [gemini(**turn) for turn in TURNS]}, {}),
        ({"system": [{"text": "S"}], "messages": [t | {"content": [{"text": t["content"]}]} for t in TURNS]}, {}),
    ],
    ids=[
        "messages",
        "JSON in a cell",
        "named columns",
        "parts",
        "ShareGPT",
        "Alpaca",
        "parts with a value",
        "as pandas writes it",
        "Gemini",
        "Bedrock",
    ],
)
def test_every_form_of_a_chat_gives_the_same_tokens(row, settings, tmp_path):
    assert marked(write_jsonl(tmp_path, row), **settings) == [EXCHANGES]


def test_named_columns_choose_the_format(tmp_path):
    path = write_jsonl(tmp_path, {"q": "Q", "a": "A"})
    assert marked(path, prompt="q", completion="a", separator="=") == ["<s>Q=⟦A</s>⟧"]
    assert marked(path, instruction="q", output="a") == ["<s>### User:\nQ\n\n### Assistant:\n⟦A</s>⟧\n\n"]
    assert marked(path, text="a") == ["<s>⟦A</s>⟧"]
    with pytest.raises(FlashPipeError, match=r"data\.input is 'context', but .* has no such column"):
        marked(path, instruction="q", output="a", input="context")


def test_a_bos_and_an_end_token_in_the_text_are_not_doubled(tmp_path):
    assert marked(write_jsonl(tmp_path, pair("<s>a", "b</s>"))) == ["<s>a\n⟦b</s>⟧"]
    assert marked(write_jsonl(tmp_path, {"text": "<s>a</s>"})) == ["<s>⟦a</s>⟧"]


def test_turns_of_weight_zero_and_those_in_a_prompt_are_context(tmp_path):
    expected = [EXCHANGES.replace("⟦A</s>⟧", "A</s>")]
    assert marked(write_jsonl(tmp_path, chat("Q", TURNS[1] | {"weight": 0}, *TURNS[2:], system="S"))) == expected
    assert marked(write_jsonl(tmp_path, pair(TURNS[:3], TURNS[3:]) | {"system": "S"})) == expected
    for completion in (json.dumps(TURNS[3:]), "4"):
        assert marked(write_jsonl(tmp_path, pair(json.dumps(TURNS[:3]), completion) | {"system": "S"})) == expected


def test_ready_ids_keep_their_labels_and_lose_their_padding(tmp_path):
    ids = [1, 13, 14, 2, 2]  # <s>ab</s>, padded with </s>
    path = write_jsonl(
        tmp_path,
        {"input_ids": ids, "attention_mask": [1, 1, 1, 1, 0]},
        {"input_ids": ids[:4], "labels": [-100, -100, 14, 2]},
        {"input_ids": ids[:4], "completion_mask": [0, 0, 0, 1]},
    )
    assert marked(path) == ["<s>⟦ab</s>⟧", "<s>a⟦b</s>⟧", "<s>ab⟦</s>⟧"]


def test_tool_calls_render_alike_however_they_are_stored(tmp_path):
    arguments, tool = {"x": 1, "y": [2.5]}, {"name": "add", "description": "Adds."}
    result, wrapped = {"role": "tool", "content": '{"sum": 3.5}'}, [{"type": "function", "function": tool}]
    as_object = chat("Q", call("add", arguments), result, "A", tools=wrapped)
    as_text = chat("Q", call("add", json.dumps(arguments, indent=1)), result | {"content": {"sum": 3.5}}, "A")
    function_call = json.dumps({"name": "add", "arguments": arguments})
    turns = sharegpt(("human", "Q"), ("function_call", function_call), ("observation", result["content"]), ("gpt", "A"))
    [expected] = marked(write_jsonl(tmp_path, as_object))
    assert f"⟦<tool_call>{function_call}</tool_call></s>⟧\n\n### Tool:\n" in expected and "Adds." in expected
    assert marked(write_jsonl(tmp_path, as_text | {"tools": json.dumps(wrapped)})) == [expected]
    assert marked(write_jsonl(tmp_path, {"conversations": turns, "tools": json.dumps([tool])})) == [expected]

    # Arrow gives each call the other's arguments, as nulls.
    rows = Dataset.from_list([as_object, chat("Q", call("stop", {"z": "now"}), tools=wrapped)])
    rows.to_parquet(tmp_path / "rows.parquet")
    assert marked(tmp_path / "rows.parquet")[0] == expected


SCHEMA = {"type": "object"}
# The tools, and then the parts of a reasoned call and of its result.
DIALECTS = {
    "Anthropic": (
        {"tools": [{"name": "add", "input_schema": SCHEMA}]},
        [{"type": "thinking", "thinking": "T"}, {"type": "tool_use", "id": "1", "name": "add", "input": {"x": 1}}],
        [{"type": "tool_result", "tool_use_id": "1", "content": '{"sum": 2}'}],
    ),
    "Gemini": (
        {"tools": [{"functionDeclarations": [{"name": "add", "parameters": SCHEMA}]}]},
        [{"text": "T", "thought": True}, {"functionCall": {"name": "add", "args": {"x": 1}}}],
        [{"functionResponse": {"name": "add", "response": {"sum": 2}}}],
    ),
    "Bedrock": (
        {"toolConfig": {"tools": [{"toolSpec": {"name": "add", "inputSchema": {"json": SCHEMA}}}]}},
        [{"reasoningContent": {"reasoningText": {"text": "T"}}}, {"toolUse": {"name": "add", "input": {"x": 1}}}],
        [{"toolResult": {"toolUseId": "1", "content": [{"json": {"sum": 2}}]}}],
    ),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_reasoning_calls_and_results_may_be_parts(dialect, tmp_path):
    tools, asking, result = DIALECTS[dialect]
    row = chat("Q", {"role": "assistant", "content": asking}, {"role": "user", "content": result}, "A", **tools)
    usual = call("add", {"x": 1}) | {"reasoning_content": "T"}, {"role": "tool", "content": {"sum": 2}}
    ours, expected = marked(
        write_jsonl(tmp_path, row, chat("Q", *usual, "A", tools=[{"name": "add", "parameters": SCHEMA}]))
    )
    assert ours == expected and "⟦<think>T</think><tool_call>" in ours


def test_a_tool_s_result_that_only_looks_like_parts_stays_json(tmp_path):
    hits = [{"text": "a", "score": 1}, {"type": "page", "text": "b"}]
    assert (
        json.dumps(hits)
        in marked(write_jsonl(tmp_path, chat("Q", call("find", {}), {"role": "tool", "content": hits}, "A")))[0]
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("Q", {"role": "narrator", "content": "A"}), "role is 'narrator'"),
        (chat("Q", {"role": "assistant"}), "nothing in 'content'"),
        (chat("Q", {"role": "assistant", "content": "A", "weight": 0.5}), "weight is 0.5"),
        (chat({"role": "user", "content": [{"type": "image"}]}, "A"), "a picture, but the model has no vision"),
        ({"contents": [{"parts": [{"inlineData": {"data": "AA"}}]}]}, "a picture, but the model has no vision"),
        (chat("Q", "A", images=["kite.png"]), "'images' is not empty"),
        (chat({"role": "user", "content": "Q", "images": ["a"]}, "A"), "message whose 'images' is not empty"),
        (chat("Q", "A", weight=2), "weight is 2.*data.ignore_columns"),
        (chat("Q", "A", label=0), "label of 0.*data.ignore_columns"),
        (chat("Q", "A", "R", chosen="B", rejected="C"), "preference data"),
        ({"text": json.dumps(TURNS)}, "has messages in 'text'"),
        (chat(*"Q" * (MAX_TURNS + 1)), "limit of 20,000"),
        (chat("Q", call("add", "{x: 1}")), "'arguments' that is not valid JSON"),
        (chat("Q", call(None, {})), "tool call with no name"),
        ({"messages": ["Q", "A"]}, "'Q' in the list 'messages'"),
        ({"instruction": "Q", "output": "A", "history": [["Q"]]}, "not a .question, answer. pair"),
        ({"input_ids": [5, 6], "labels": [6]}, "2 ids but 1 values in 'labels'"),
        ({"input_ids": [5, 999]}, "token id 999"),
        ({"input_ids": [5, 6], "labels": [5, -1]}, "token id -1"),
        ({"input_ids": [5, 6, 7], "position_ids": [0, 1, 0]}, "is packed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_with_its_line(row, message, tmp_path):
    with pytest.raises(FlashPipeError, match=rf"rows\.jsonl, line 1, .*{message}"):
        marked(write_jsonl(tmp_path, row))


@pytest.mark.parametrize(
    "mark", [{"label": False}, {"Label": "FALSE"}, {"weight": 0}, {"loss_weight": "0"}, {"train": False}], ids=str
)
def test_a_row_that_is_marked_as_unwanted_is_left_out_and_counted(mark, tmp_path):
    path = write_jsonl(tmp_path, pair("a", "b") | dict.fromkeys(mark, True), pair("a", "wrong") | mark)
    assert marked(path) == ["<s>a\n⟦b</s>⟧"]
    [warning] = corpus_of(path).warnings
    assert warning.startswith("1 of 2 rows") and "line 2: their own label or weight" in warning
    assert "not used" not in summarise(corpus_of(path)) and len(marked(path, ignore_columns=list(mark))) == 2


@pytest.mark.parametrize("mark", [{"loss_weight": 0.0}, {"train": False}, {"training": "false"}], ids=str)
def test_a_turn_that_is_marked_as_unwanted_is_context(mark, tmp_path):
    path = write_jsonl(tmp_path, chat("Q", TURNS[1] | mark, *TURNS[2:], system="S"))
    assert marked(path) == [EXCHANGES.replace("⟦A</s>⟧", "A</s>")]


def test_a_class_label_and_a_copy_of_the_chosen_answer_change_nothing(tmp_path):
    assert marked(write_jsonl(tmp_path, {"text": "a", "label": 0, "images": []})) == ["<s>⟦a</s>⟧"]
    path = write_jsonl(tmp_path, chat(*TURNS, system="S", chosen=TURNS, rejected=[], label="maths"))
    assert marked(path) == marked(path, messages="chosen") == [EXCHANGES]


def test_the_summary_names_every_column_and_key_that_was_not_used(tmp_path):
    rows = chat("Q", "A", id=1), chat("Q", TURNS[1] | {"name": "Al"}, late={"x": 1}, id=2)
    summary = summarise(corpus_of(write_jsonl(tmp_path, *rows)))
    assert "Columns not used: 'id', 'late'\n" in summary and "template doesn't use: 'name'\n" in summary


def test_a_system_column_joins_the_chat_s_own_system_turn(tmp_path):
    own = {"role": "system", "content": "T"}
    both, same = marked(write_jsonl(tmp_path, chat(own, *TURNS, system="S"), chat(own, *TURNS, system="T")))
    assert (both, same) == (EXCHANGES.replace("\nS\n", "\nS\n\nT\n"), EXCHANGES.replace("\nS\n", "\nT\n"))


def test_a_tool_in_openai_s_form_reaches_the_template_as_it_was_written(tmp_path):
    tool = {"function": {"name": "add"}, "type": "function", "strict": True}
    assert json.dumps(tool) in marked(write_jsonl(tmp_path, chat("Q", "A", tools=[tool])))[0]


def test_functions_are_tools(tmp_path):
    rows = (chat("Q", call("add", {}), **{column: [{"name": "add"}]}) for column in ("tools", "functions"))
    first, second = marked(write_jsonl(tmp_path, *rows))
    assert first == second and "### Tools:" in second


def test_each_item_of_a_list_can_be_a_row(tmp_path):
    items = [{"input": "I", "output": "A"}, {"input": "", "output": "B"}]
    expected = marked(write_jsonl(tmp_path, *({"instruction": "Q"} | item for item in items)))
    assert marked(write_jsonl(tmp_path, {"instruction": "Q", "instances": items})) == expected
    path = write_jsonl(tmp_path, {"prompt": "q", "refs": ["a", "b"]})
    assert marked(path, each="refs", completion="refs") == ["<s>q\n⟦a</s>⟧", "<s>q\n⟦b</s>⟧"]


def test_a_column_may_be_nested_or_built_from_several(tmp_path):
    path = write_jsonl(tmp_path, {"title": "T", "q": 7, "answers": {"text": ["a", "b"], "start": [0]}})
    columns = {"prompt": "{Title}: {{{q}}}", "completion": "answers.text.0"}
    assert marked(path, **columns) == ["<s>T: {7}\n⟦a</s>⟧"]
    assert "not used: 'answers.text.1', 'answers.start'" in summarise(corpus_of(path, **columns))
    for prompt, message in [
        ("{title} {body}", "no column 'body'"),
        ("{title", "not valid"),
        ("{q.x}", "nothing in 'q.x'"),
    ]:
        with pytest.raises(FlashPipeError, match=message):
            marked(path, **columns | {"prompt": prompt})
