import csv
import functools
import gzip
import io
import json
import random
import time
import tracemalloc

import pytest
from datasets import Dataset, DatasetDict
from xopen import xopen

from hf_flashpipe import FlashPipeError
from hf_flashpipe.data.files import json_files
from hf_flashpipe.data.files.opening import open_sources
from hf_flashpipe.data.files.text_files import COMPRESSED
from hf_flashpipe.data.preview import summarise
from hf_flashpipe.data.settings import DataSettings
from hf_flashpipe.limits import MAX_ROW_CHARACTERS
from tests.data.marked import corpus_of, marked, pair, write_jsonl

ROWS, MARKED = [pair("007", "NA"), pair("a,\nb", "null")], ["<s>007\n⟦NA</s>⟧", "<s>a,\nb\n⟦null</s>⟧"]
CSV = 'prompt,completion\n007,NA\n"a,\nb",null\n'
FIRST, SECOND = '{"prompt": "007", "completion": "NA"}', '{"prompt": "a,\\nb", "completion": "null"}'
SAVED_FILES = {
    "clean.csv": CSV.encode(),
    "bom and crlf.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac.csv": CSV.replace("\n", "\r").encode(),
    "utf-16.tsv": b"\xff\xfe" + 'prompt\tcompletion\n007\tNA\n"a,\nb"\tnull\n'.encode("utf-16-le"),
    "utf-16 with no mark.csv": CSV.encode("utf-16-be"),
    "utf-32.csv": CSV.encode("utf-32"),
    "semicolons.csv": b'sep=;\nprompt;completion\n007;NA\n"a,\nb";null\n',
    "blank lines.csv": b'\nprompt,completion,\n\n007,NA,\n,,\n"a,\nb",null\n \n',
    "title.csv": b"Text\nExported on May 4, 2024\n\n" + CSV.encode(),
    "padded title.csv": b"Our data,\n" + CSV.encode(),
    "typed.csv": b'ID, PROMPT, Completion \n1, 007, NA\n2, "a,\nb", null\n',
    "joined.csv": 'prompt,completion\n007,NA\n\ufeffprompt,completion\n"a,\nb",null\n'.encode(),
    "joined in another order.csv": b'prompt,completion\n007,NA\nCompletion,Prompt\nnull,"a,\nb"\n',
    "packed.csv.gz": gzip.compress(CSV.encode("utf-16")),
    "array.json": f"[\n  {FIRST},\n  {SECOND}\n]".encode("utf-16"),
    "lines.json": f"{FIRST}\n{SECOND}".encode(),
    "indented.jsonl": f"{FIRST}\n{SECOND}".replace(", ", ",\n  ").encode(),
    "rows [1].jsonl": f"\r\n{FIRST}\r\n\r\n{SECOND.replace('prompt', 'Prompt ')}\r\n".encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SAVED_FILES)
def test_a_file_as_people_save_it_gives_the_tokens_of_a_clean_one(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED_FILES[name])
    assert marked(tmp_path / name) == MARKED


@pytest.mark.parametrize("suffix", COMPRESSED)
def test_a_compressed_file_is_read_to_the_end_of_its_last_frame(suffix, tmp_path):
    for row in (FIRST, SECOND):
        with xopen(tmp_path / f"rows.jsonl{suffix}", "at", threads=0) as file:
            print(row, file=file)
    assert marked(tmp_path / f"rows.jsonl{suffix}") == MARKED


def test_parquet_files_saved_datasets_and_repositories_give_those_tokens_too(tmp_path):
    rows, other = Dataset.from_list(ROWS), Dataset.from_list([pair("held", "out")])
    rows.to_parquet(tmp_path / "repository/train.parquet")
    other.to_parquet(tmp_path / "repository/test.parquet")
    rows.save_to_disk(tmp_path / "saved")
    DatasetDict(train=rows, test=other).save_to_disk(tmp_path / "splits")
    for name in ("repository/train.parquet", "saved", "splits", "repository"):
        assert marked(tmp_path / name) == MARKED
    for folder in (tmp_path / "splits", tmp_path / "repository"):
        assert len(corpus_of(folder, eval=str(folder)).parts["eval"].tokens) == 1
        assert marked(folder, train_split="test") == ["<s>held\n⟦out</s>⟧"]
    assert [marked(tmp_path / "repository", train_split=f"train[{rows}]") for rows in (":1", "1:")] == [
        MARKED[:1],
        MARKED[1:],
    ]
    with pytest.raises(FlashPipeError, match="is not a text file"):
        marked(tmp_path / "saved", encoding="cp1252")
    with pytest.raises(FlashPipeError, match=r"has the splits train, test\. Set data\.train_split"):
        marked(tmp_path / "splits", train_split="dev")


def test_a_hub_name_goes_to_datasets_with_its_subset_and_split(monkeypatch, tmp_path):
    Dataset.from_list(ROWS).save_to_disk(tmp_path)
    hub = {("someone/rows", "main", "dev"): Dataset.load_from_disk(tmp_path)}
    monkeypatch.setattr("datasets.load_dataset", lambda name, subset, split: hub[name, subset, split])
    assert marked("someone/rows", subset="main", train_split="dev") == MARKED
    with pytest.raises(FlashPipeError, match=r"someone/else, which is neither a file.*hf auth login"):
        marked("someone/else")


def test_a_line_inside_a_cell_is_not_taken_for_the_header(tmp_path):
    (tmp_path / "rows.csv").write_text('text\n"Save it as\nid,text\nrows"\n')
    assert marked(tmp_path / "rows.csv") == ["<s>⟦Save it as\nid,text\nrows</s>⟧"]


def test_each_line_of_a_text_file_is_a_document(tmp_path):
    (tmp_path / "rows.txt").write_bytes(b"\xef\xbb\xbfone\r\n\r\n two\r\n")
    assert marked(tmp_path / "rows.txt") == ["<s>⟦one</s>⟧", "<s>⟦ two</s>⟧"]


@pytest.mark.parametrize("written", ["4", "2.50", "1e3", "true", '"2024-01-05"', '"[1,  2]"'])
def test_a_json_value_is_trained_on_as_it_was_written(written, tmp_path):
    (tmp_path / "rows.jsonl").write_text(f'{{"prompt": 1, "completion": {written}}}\n{FIRST}')
    assert marked(tmp_path / "rows.jsonl")[0] == "<s>1\n⟦" + written.strip('"') + "</s>⟧"


def test_another_encoding_is_never_guessed_but_can_be_named(tmp_path):
    (tmp_path / "rows.csv").write_bytes("prompt,completion\na,b\nc,café\n".encode("cp1252"))
    with pytest.raises(FlashPipeError, match=r"rows\.csv, line 3, has bytes.*data\.encoding"):
        marked(tmp_path / "rows.csv")
    assert marked(tmp_path / "rows.csv", encoding="cp1252")[1] == "<s>c\n⟦caf<unk></s>⟧"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.jsonl", None, "no such file"),
        ("rows.docx", "", "unknown type"),
        ("rows.xlsx", "text", "Can't read"),
        ("rows.jsonl.zst", "text", "Can't read"),
        ("rows.jsonl", "", "no rows"),
        ("rows.csv", "", "no rows"),
        ("rows.csv", "prompt,completion\n", "no rows"),
        ("rows.jsonl", f'{FIRST}\n\n{{"prompt": "a",\n{FIRST}', r"rows\.jsonl, line 3, is not valid JSON"),
        ("rows.json", f'[\n{FIRST},\n{{"prompt": "c"}}]', "line 3, has nothing in 'completion'"),
        ("rows.json", f"[\n{FIRST},\n", "line 3, ends the file inside its array"),
        ("rows.jsonl", '{"prompt": "a", "completion": NaN}', "line 1, has nothing in 'completion'"),
        ("rows.jsonl", '{"prompt": ["a"], "completion": "b"}', "line 1, has a list in 'prompt'"),
        ("rows.jsonl", '{"prompt": "a", "completion": "\\ud83d"}', "line 1, has half of a surrogate pair"),
        ("rows.jsonl", '{"Text": "a", "TEXT": "b"}', "line 1, has both 'Text' and 'TEXT'"),
        ("rows.jsonl", '{"text": ' + "[" * 5000, "line 1, can't be read"),
        ("rows.json", "[1]", "line 1, is not an object"),
        ("rows.jsonl", '{"q": "a", "completion": "b"}', r"data\.prompt is 'prompt'.*one of: 'q', 'completion'"),
        ("rows.csv", "kind;body\ntext;hello\nimage;none\n", r"\('kind', 'body'\) are of no known format"),
        ("rows.csv", "Title\n\nprompt,completion\na,b, and c\n", "line 4, has 3 cells, but the header has 2"),
        ("rows.csv", 'prompt,completion\na,"b\nc,d\n', "line 2, is not valid"),
        ("rows.csv", "prompt,completion,completion\na,b,c\n", "line 1, names the column 'completion' twice"),
        ("rows.csv", "prompt,completion,\na,b,\nc,d, e\n", "line 3, has 3 cells, but the header has 2 names"),
        ("rows.csv", "prompt,completion\na,b\ninstruction,output\n", "line 3, is a second header"),
        ("rows.tsv", 'prompt\tcompletion\na\t"b\nc\td"\n', "line 2, opens a quote.*data.quoted"),
        ("rows.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}', "preference data"),
        ("rows.jsonl.gz", "text", "Can't read"),
        ("rows.parquet", "text", "Can't read"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_with_its_line(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(FlashPipeError, match=message):
        marked(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("rows.jsonl", '{"text": "a"}\n{"text": "', "x"),
        ("rows.json", '[{"input_ids": [5]},\n{"input_ids": [', "5,"),
        ("rows.csv", 'text\n"', "x" * 999 + "\n"),
        ("rows.txt", "a\n", "x"),
    ],
    ids=["jsonl", "json", "csv", "txt"],
)
def test_a_row_beyond_the_limit_is_refused_quickly(name, start, filler, tmp_path):
    (tmp_path / name).write_text(start + filler * (3 * MAX_ROW_CHARACTERS // len(filler)))
    began = time.process_time()
    with pytest.raises(FlashPipeError, match="line 2, is larger than the limit of 4,000,000 characters"):
        marked(tmp_path / name)
    assert time.process_time() - began < 5


def test_a_json_array_is_read_a_part_at_a_time(monkeypatch, tmp_path):
    monkeypatch.setattr(json_files, "MAX_ROW_CHARACTERS", 100)
    path = tmp_path / "rows.json"
    path.write_text("[" + ",\n".join(f'{{"text": "{"x" * (row % 80)}"}}' for row in range(10_000)) + "]")
    tracemalloc.start()
    for row, read in enumerate(json_files.json_rows(path, None)):
        assert read == (f"line {row + 1}", {"text": "x" * (row % 80)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row == 9_999 and peak < path.stat().st_size / 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train_split": "test"}, "has no splits"),
        ({"subset": "main"}, "has no subsets"),
        ({"eval_split": "test"}, r"data\.eval is not"),
        ({"encoding": "klingon"}, r"data\.encoding is 'klingon'"),
        ({"chat_template": "default"}, "holds text, not chats"),
        ({"row_per_answer": True}, "holds text, not chats"),
        ({"quoted": False}, "is not a CSV or TSV file"),
        ({"row_per_line": True}, "is not a .txt or Markdown file"),
        ({"separator": " "}, r"data\.separator is set"),
        ({"text": "a", "prompt": "b"}, r"data\.prompt and data\.text belong to different formats"),
    ],
    ids=str,
)
def test_a_setting_that_would_have_no_effect_is_refused(settings, message, tmp_path):
    with pytest.raises(FlashPipeError, match=message):
        marked(write_jsonl(tmp_path, {"text": "a"}), **settings)


def test_the_recipe_says_what_a_lone_quote_in_a_tsv_file_is(tmp_path):
    (path := tmp_path / "rows.tsv").write_text('prompt\tcompletion\na\t"b\nc\td"\n')
    assert marked(path, quoted=False) == ['<s>a\n⟦"b</s>⟧', '<s>c\n⟦d"</s>⟧']
    assert len(marked(path, quoted=True)) == 1


def test_files_give_the_same_tokens_alone_in_a_folder_and_by_a_pattern(tmp_path):
    names = "clean.csv", "lines.json", "more/typed.csv"
    (tmp_path / "more").mkdir()
    for name in names:
        (tmp_path / name).write_bytes(SAVED_FILES[name.removeprefix("more/")])
    assert marked(tmp_path) == marked(tmp_path / "**/*.*") == 3 * MARKED and marked(tmp_path / "*.csv") == MARKED

    for name in ("README.md", "notes.txt", "test.csv", "held.csv", ".hidden.csv"):
        (tmp_path / name).write_text("text\nother")
    corpus = corpus_of(tmp_path, eval=str(tmp_path / "held.csv"))
    listed = f"Files read: {str(names)[1:-1]}\n  Files not read: 'held.csv', 'notes.txt', 'test.csv'\n"
    assert len(corpus.parts["train"].tokens) == 6 and listed in summarise(corpus)
    (tmp_path / "more/z.jsonl").write_text(FIRST + '\n{"prompt": "a"}')
    with pytest.raises(FlashPipeError, match=r"more/z\.jsonl, line 2, has nothing in 'completion'"):
        marked(tmp_path)


def test_a_folder_s_card_may_declare_its_subsets(tmp_path):
    (tmp_path / "one.csv").write_text(CSV)
    (tmp_path / "two.csv").write_text("text\nother")
    subsets = [{"config_name": name, "data_files": f"{name}.csv"} for name in ("one", "two")]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(subsets)}\n---\n")
    assert marked(tmp_path, subset="one") == MARKED


def random_table(seed):
    chance = random.Random(seed)
    atoms = [*'",;\t|\n \\[]{}', "007", "2.50", "NA", "true", "é", "\U0001f600", "\u2028", "word", '""']
    cells = ["".join(chance.choices(atoms, k=chance.randrange(6))) + "." for _ in range(2 * chance.randint(1, 6))]
    return chance, [pair(*cells[index : index + 2]) for index in range(0, len(cells), 2)]


def read_cells(path):
    return [cells for _, _, cells in open_sources(DataSettings(str(path)))["train"][0].rows()]


def saved(chance, rows, folder):
    if chance.random() < 0.3:
        name, dump = "rows.json", functools.partial(json.dumps, ensure_ascii=chance.random() < 0.5)
        text = chance.choice([dump(rows, indent=chance.choice([None, 2])), "\n".join(map(dump, rows))])
    else:
        delimiter, quoting, file = (
            chance.choice(",;\t|"),
            chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
            io.StringIO(),
        )
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter, quoting=quoting, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        name, text = "rows.tsv" if delimiter == "\t" else "rows.csv", file.getvalue()
    encoding, newline = chance.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), chance.choice(["\n", "\r\n"])
    (folder / name).write_text(text, encoding, newline=newline)
    return folder / name


def test_random_rows_are_read_as_they_were_written(tmp_path):
    for seed in range(500):
        chance, rows = random_table(seed)
        try:
            assert read_cells(saved(chance, rows, tmp_path)) == rows, seed
        except FlashPipeError as error:
            assert "opens a quote" in str(error), seed


def test_a_file_that_is_damaged_at_random_gives_rows_or_names_a_line(tmp_path):
    refused = 0
    for seed in range(500):
        chance, rows = random_table(seed)
        content = bytearray((path := saved(chance, rows, tmp_path)).read_bytes())
        content[(start := chance.randrange(len(content))) : start + chance.randrange(9)] = chance.randbytes(2)
        path.write_bytes(content)
        try:
            read_cells(path)
        except FlashPipeError as error:
            refused += 1
            assert ", line " in str(error), seed
    assert refused > 100
