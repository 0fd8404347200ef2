import json

import pytest
from datasets import Dataset

from hf_flashpipe import FlashPipeError
from hf_flashpipe.data.completions import DataSettings, pad_rows, tokenize
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()


def texts(path, **settings):
    """Each row's text, and the part of it that is trained on."""
    settings = DataSettings(str(path), **settings)
    rows = tokenize(settings.read()["train"], path.name, settings, TOKENIZER)
    return [
        [TOKENIZER.decode([id_ for id_ in row[key] if id_ >= 0]) for key in ("input_ids", "labels")] for row in rows
    ]


def write_jsonl(folder, *pairs):
    lines = (json.dumps({"prompt": prompt, "completion": completion}) for prompt, completion in pairs)
    (folder / "rows.jsonl").write_text("\n".join(lines))
    return folder / "rows.jsonl"


def test_labels_cover_the_completion_and_one_end_token_after_one_bos(tmp_path):
    path = write_jsonl(tmp_path, ("2+2", "4"), ("<s>a", "b</s>"))
    assert texts(path) == [["<s>2+2\n4</s>", "4</s>"], ["<s>a\nb</s>", "b</s>"]]
    assert texts(path, separator="=")[0] == ["<s>2+2=4</s>", "4</s>"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", b"prompt,completion\n007,NA\n"),
        ("rows.CSV", b"\xef\xbb\xbfprompt,completion\r\n007,NA\r\n\r\n"),
        ("rows.tsv", "prompt\tcompletion\n007\tNA\n".encode("utf-16")),
        ("rows.json", b'[{"prompt": "007", "completion": "NA"}]'),
        ("rows.jsonl", b'\xef\xbb\xbf{"prompt": "007", "completion": "NA", "id": 1}\r\n\r\n'),
        ("rows [1].jsonl", b'{"prompt": "007", "completion": "NA"}'),
        ("rows.parquet", None),
    ],
)
def test_each_format_gives_the_same_text(name, content, tmp_path):
    if content is None:
        Dataset.from_list([{"prompt": "007", "completion": "NA"}]).to_parquet(tmp_path / name)
    else:
        (tmp_path / name).write_bytes(content)
    assert texts(tmp_path / name) == [["<s>007\nNA</s>", "NA</s>"]]


@pytest.mark.parametrize("completions", [["2024-01-05", "2024-02-06"], [4, 2.5], [4, "four"], ["4", "[1,  2]", 1]])
def test_json_values_are_trained_on_as_they_were_written(completions, tmp_path):
    path = write_jsonl(tmp_path, *(("q", completion) for completion in completions))
    assert [labelled for _, labelled in texts(path)] == [f"{completion}</s>" for completion in completions]


def test_an_edited_file_is_read_again(tmp_path):
    assert [texts(write_jsonl(tmp_path, ("q", answer)))[0][1] for answer in "ab"] == ["a</s>", "b</s>"]


def test_rows_that_truncation_leaves_without_labels_are_counted(tmp_path):
    path = write_jsonl(tmp_path, ("ab", "cdef"), ("a long prompt", "x"))
    with pytest.warns(UserWarning, match="1 of 2 rows"):
        assert texts(path, max_length=6) == [["<s>ab\ncd", "cd"]]
    with pytest.raises(FlashPipeError, match=r"No row.*Raise data\.max_length"):
        texts(path, max_length=3)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.jsonl", None, "no such file"),
        ("rows.xlsx", "", "unknown type"),
        ("rows.jsonl", "", "no rows"),
        ("rows.csv", "prompt,completion\n", "no rows"),
        ("rows.jsonl", '{"prompt": "a", "completion": "b"}\n{"prompt": ', "line 2, is not valid JSON"),
        (
            "rows.jsonl",
            '{"question": "a", "completion": "b"}',
            "data.prompt is 'prompt'.*one of: 'question', 'completion'",
        ),
        ("rows.jsonl", '{"prompt": "a", "completion": "b"}\n{"prompt": "c"}', "line 2, has nothing in 'completion'"),
        ("rows.jsonl", '{"prompt": ["a"], "completion": "b"}', "line 1, has a list in 'prompt'"),
        ("rows.csv", "prompt,completion\na,b, and c\n", "line 2.*3 cells"),
        ("rows.csv", 'prompt,completion\na,"b\nc,d\n', "line 3.*end of data"),
        ("rows.json", "[1]", "row 1, is not an object"),
        ("rows.parquet", "text", "Can't read"),
    ],
)
def test_a_bad_file_is_named(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(FlashPipeError, match=message):
        texts(tmp_path / name)


def test_padding_is_masked_and_unlabelled():
    batch = pad_rows([{"input_ids": [5, 6], "labels": [-100, 6]}, {"input_ids": [7], "labels": [7]}])
    assert batch["attention_mask"].tolist() == [[1, 1], [1, 0]]
    assert batch["labels"].tolist() == [[-100, 6], [7, -100]]
