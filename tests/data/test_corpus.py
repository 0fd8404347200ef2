import pytest

from hf_flashpipe import FlashPipeError, cli
from hf_flashpipe.data.encoding import Encoder
from hf_flashpipe.data.formats import Schema
from hf_flashpipe.recipes.padding import pad_rows
from tests.data.marked import chat, corpus_of, marked, pair, write_jsonl
from tests.tiny import tiny_tokenizer


def test_tokens_are_made_once_and_then_mapped_from_disk(monkeypatch, tmp_path):
    path = write_jsonl(tmp_path, chat("once", "only"), chat("and", "again"))
    first = corpus_of(path).parts["train"].tokens
    monkeypatch.setattr(Schema, "read", lambda *_: pytest.fail("read again"))
    monkeypatch.setattr(Encoder, "__call__", lambda *_: pytest.fail("tokenised again"))
    assert corpus_of(path).parts["train"].tokens.cache_files == first.cache_files != []


def test_whatever_changes_the_tokens_misses_the_cache(tmp_path):
    assert [marked(write_jsonl(tmp_path, pair("q", answer))) for answer in "ab"] == [
        ["<s>q\n⟦a</s>⟧"],
        ["<s>q\n⟦b</s>⟧"],
    ]
    path, other = tmp_path / "rows.jsonl", tiny_tokenizer()
    other.eos_token = "<unk>"
    assert marked(path, other) == ["<s>q\n⟦b<unk>⟧"]
    assert marked(path, separator="=") == ["<s>q=⟦b</s>⟧"]
    assert marked(path, max_length=4) == ["<s>q\n⟦b⟧"]
    assert marked(path, prompt="completion", completion="prompt") == ["<s>b\n⟦q</s>⟧"]


def test_rows_without_a_label_are_counted_and_left_out(tmp_path):
    path = write_jsonl(tmp_path, pair("a long prompt", "x"), pair("ab", "cdef"), pair("a", " "), pair("a" * 9, "x"))
    assert marked(path, max_length=6) == ["<s>ab\n⟦cd⟧"]
    cut, empty = corpus_of(path, max_length=6).warnings
    assert cut.startswith(f"2 of 4 rows of {path} are left out, the first at line 1: their prompts alone fill 6")
    assert empty.startswith(f"1 of 4 rows of {path} are left out, the first at line 3: they have no answer")


def test_the_run_stops_if_no_row_has_a_label(tmp_path):
    with pytest.raises(FlashPipeError, match=r"No row.*Raise data\.max_length"):
        marked(write_jsonl(tmp_path, chat("a question", "A")), max_length=8)
    with pytest.raises(FlashPipeError, match=r"No row.*no answer"):
        marked(write_jsonl(tmp_path, chat("a question")))


def test_a_chat_of_very_many_turns_is_rendered_only_as_far_as_it_is_kept(monkeypatch, tmp_path):
    tokenizer, renderings = tiny_tokenizer(), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: renderings.append(a) or render(*a, **k))
    [text] = marked(write_jsonl(tmp_path, chat(*"QA" * 300)), tokenizer, max_length=100)
    assert text.count("⟦A</s>⟧") == 3 and len(renderings) < 20


def test_an_end_token_keeps_its_label_where_padding_has_the_same_id():
    batch = pad_rows([{"input_ids": [5, 6, 0], "labels": [-100, 6, 0]}, {"input_ids": [7, 0], "labels": [-100, 0]}])
    assert batch["input_ids"][1].tolist() == [7, 0, 0] and batch["attention_mask"][1].tolist() == [1, 1, 0]
    assert batch["labels"].tolist() == [[-100, 6, 0], [-100, 0, -100]]


def test_the_preview_marks_the_trained_tokens_and_gives_the_lengths(checkpoints, tmp_path, capsys):
    path = write_jsonl(tmp_path, pair("a", "bcdefgh"), pair("long prompt", "x"), pair("2+2", "4"), pair("not", "shown"))
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"model: {checkpoints[True]}\ndata: {{train: {path}}}\ntraining: {{output_dir: out}}")
    assert cli.main(["preview", str(recipe), "data.max_length=8", "--rows", "2"]) == 0
    shown = capsys.readouterr().out
    assert "line 1: 8 tokens, cut from 11, 5 trained\n<s>a\n⟦bcdef⟧" in shown
    assert "line 3: 7 tokens, 2 trained\n<s>2+2\n⟦4</s>⟧" in shown and "line 4" not in shown
    assert "3 rows, 23 tokens, 10 trained. Lengths: shortest 7, median 11," in shown and "2 cut at" in shown
    assert "Warning: 1 of 4 rows" in shown
