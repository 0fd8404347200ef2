import itertools
from pathlib import Path

import pytest
from datasets import IterableDataset, IterableDatasetDict

from hf_flashpipe import FlashPipeError, cli
from hf_flashpipe.data.corpus import load_corpus
from hf_flashpipe.data.encoding import Encoder
from hf_flashpipe.data.files.source import Source
from hf_flashpipe.data.settings import DataSettings
from hf_flashpipe.recipes.padding import pad_rows
from tests.data.marked import ROTARY, chat, corpus_of, marked, pair, write_jsonl
from tests.tiny import tiny_tokenizer


def test_tokens_are_made_once_and_then_mapped_from_disk(monkeypatch, tmp_path):
    path = write_jsonl(tmp_path, chat("once", "only"), chat("and", "again"))
    first = corpus_of(path).parts["train"].tokens
    monkeypatch.setattr(Source, "rows", lambda *_: pytest.fail("read again"))
    monkeypatch.setattr(Encoder, "encode", lambda *_: pytest.fail("tokenised again"))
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


def test_the_rendering_of_a_chat_grows_no_faster_than_its_turns(monkeypatch, tmp_path):
    tokenizer, sizes = tiny_tokenizer(), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: sizes.append(len(a[0])) or render(*a, **k))
    path = write_jsonl(tmp_path, chat(*"QA" * 300))
    [row] = corpus_of(path, tokenizer, max_length=20_000).parts["train"].tokens
    assert row["trained"] == 600 and sum(sizes) < 6 * 600
    sizes.clear()
    [warning] = corpus_of(path, tokenizer, max_length=100, row_per_answer=True).warnings
    assert warning.startswith("297 of 300 rows") and sum(sizes) < 600


@pytest.mark.parametrize(
    "damage", [lambda old: old[: len(old) // 2], lambda old: old.replace(b"\r\0\0\0", b"\16\0\0\0")]
)
def test_a_damaged_cache_is_rebuilt(damage, tmp_path):
    path = write_jsonl(tmp_path, pair(str(tmp_path)[-9:], "aaa"))
    expected, file = marked(path), Path(corpus_of(path).parts["train"].tokens.cache_files[0]["filename"])
    content = file.read_bytes()
    file.unlink()
    file.write_bytes(damage(content))
    assert file.read_bytes() != content and marked(path) == expected


def test_windows_train_on_every_label_once(tmp_path):
    path = write_jsonl(tmp_path, {"text": "abcdefghij"}, {"text": "k"})
    assert marked(path, max_length=6, windows=True) == ["<s>⟦abcde⟧", "<s>e⟦fghi⟧", "<s>i⟦j</s>⟧", "<s>⟦k</s>⟧"]
    path = write_jsonl(tmp_path, chat(*"QA" * 9))
    assert corpus_of(path, max_length=50, windows=True).parts["train"].column("trained").sum() == 18


def texts(folder, name, count, repeats=1):
    (path := folder / f"{name}.txt").write_text("".join(f"{name}{row}" * repeats + "\n" for row in range(count)))
    return str(path)


def test_a_seeded_fraction_is_held_out_with_all_its_windows(tmp_path):
    def split(seed):
        parts = corpus_of(texts(tmp_path, "a", 20, 9), eval_fraction=0.25, seed=seed, max_length=8, windows=True).parts
        return [set(parts[part].column("row")) for part in ("train", "eval")]

    train, held_out = split(1)
    assert (len(train), len(held_out)) == (15, 5) and train | held_out == set(range(20))
    assert split(1) == [train, held_out] != split(2)


def load(**settings):
    return load_corpus(DataSettings(**settings), tokenizer := tiny_tokenizer(), len(tokenizer), ROTARY)


def decoded(rows):
    return tiny_tokenizer().batch_decode([row["input_ids"] for row in rows], skip_special_tokens=True)


def test_sources_have_their_own_columns_limits_and_weights(tmp_path):
    pairs = {"path": str(write_jsonl(tmp_path, {"q": "b", "a": "c"})), "prompt": "q", "completion": "a"}
    sources = [{"path": texts(tmp_path, "a", 300), "rows": 2}, pairs]
    assert decoded(load(train=sources).parts["train"].tokens) == ["a0", "a1", "b\nc"]
    rows = decoded(load(train=[sources[0] | {"rows": 200, "weight": 1}, pairs | {"weight": 3}]).parts["train"].tokens)
    assert len(set(rows)) == 201 and rows.count("b\nc") / len(rows) == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train": [{"path": "a", "weight": 1}, "b"]}, "Give one to each"),
        ({"train": [{"path": "a", "row": 1}]}, r"Did you mean data\.train\[0\]\.rows"),
        ({"train": [{"path": "a", "rows": 0}]}, r"data\.train\[0\]\.rows is 0"),
        ({"train": "a", "eval_fraction": 1.0}, "between 0 and 1"),
        ({"train": "a", "eval_fraction": 0.1, "eval": "b"}, "can't go with data.eval"),
        ({"train": "a", "added_tokens": "<a>"}, "a list of texts"),
        ({"train": "a", "max_length": 10**9}, "above the limit"),
    ],
    ids=str,
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(FlashPipeError, match=message):
        DataSettings(**settings)


def test_a_stream_is_endless_repeatable_and_read_only_as_far_as_needed(monkeypatch, tmp_path):
    monkeypatch.setattr("hf_flashpipe.data.corpus.SAMPLED_ROWS", 3)
    path = write_jsonl(tmp_path, *({"text": f"b{row}"} for row in range(9)), {"text": None}, {"text": "b9", "id": 1})
    corpus = load(train=[texts(tmp_path, "a", 30), str(path)], streaming=True)
    assert len(corpus.parts["train"].tokens) == 6
    with pytest.warns(UserWarning) as caught:
        rows = decoded(itertools.islice(corpus.training_rows(warns=True), 80))
    assert sorted(rows[:40]) == sorted(rows[40:]) == sorted(set(rows)) and rows[:40] != rows[40:]
    assert rows == decoded(itertools.islice(corpus.training_rows(warns=False), 80))
    bad_row, column = (str(warning.message) for warning in caught)
    assert "line 10, has nothing in 'text'" in bad_row and "line 11 on: the column id is not used" in column


def test_a_dataset_on_the_hub_is_streamed_without_its_end_being_read(monkeypatch):
    def load_dataset(name, subset, split, streaming):
        endless = IterableDataset.from_generator(lambda: ({"text": str(row)} for row in itertools.count()))
        return IterableDatasetDict(train=endless)

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    monkeypatch.setattr("hf_flashpipe.data.stream._SHUFFLED_ROWS", 10)
    corpus = load(train="someone/rows", streaming=True)
    assert len(set(decoded(itertools.islice(corpus.training_rows(warns=True), 1500)))) == 1500
