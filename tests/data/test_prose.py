import textwrap

import pytest

from hf_flashpipe.data.files import prose
from hf_flashpipe.data.lengths import Context
from hf_flashpipe.data.preview import summarise
from tests.data.marked import corpus_of, marked

PARAGRAPH = (
    "The mill had stood empty since the flood, and nobody in the village would say who held its key. Anna asked at "
    "the inn, then at the forge, and at last she simply tried the door. It opened without a sound."
)


def book(width, paragraphs=3, gap="\n\n"):
    return gap.join(["ONE", *[textwrap.fill(PARAGRAPH, width)] * paragraphs])


@pytest.mark.parametrize(("width", "gap"), [(40, "\n\n"), (72, "\n\n"), (72, "\n"), (100, "\n\n")])
def test_a_wrapped_book_runs_on_with_one_end_token(width, gap, tmp_path):
    (path := tmp_path / "book.txt").write_text(book(width, gap=gap) + "\n", newline="\r\n")
    assert marked(path) == [f"<s>⟦{book(width, gap=gap)}</s>⟧"]


@pytest.mark.parametrize(
    "lines",
    [
        [f"Order {number} ships on Monday from the northern dock." for number in range(50)],
        [f"order {number} ships on monday from the northern dock" for number in range(50)],
        [
            f"Q: what is {number} and one more? A: it comes to {number + 1}{'.' * (number % 5 == 0)}"
            for number in range(50)
        ],
        [" ".join(PARAGRAPH.lower().split()[: 3 + 7 * number % 23]) for number in range(50)],
        [PARAGRAPH, ""] * 9,
    ],
    ids=["sentences", "lower case", "questions", "fragments", "paragraphs"],
)
def test_a_sample_on_each_line_stays_a_row(lines, tmp_path):
    (path := tmp_path / "rows.txt").write_text("\n".join(lines))
    assert marked(path) == [f"<s>⟦{line}</s>⟧" for line in lines if line]


def test_the_summary_says_which_it_took_and_the_key_overrules_it(tmp_path):
    (tmp_path / "notes.md").write_text("# A\n\nb\n")
    (tmp_path / "notes.txt").write_text("# A\n\nb\n")
    whole, lines = ["<s>⟦# A\n\nb</s>⟧"], ["<s>⟦# A</s>⟧", "<s>⟦b</s>⟧"]
    assert marked(tmp_path / "notes.md") == marked(tmp_path / "notes.txt", row_per_line=False) == whole
    assert marked(tmp_path / "notes.txt") == marked(tmp_path / "notes.md", row_per_line=True) == lines
    running, by_line = (summarise(corpus_of(tmp_path / name)) for name in ("notes.md", "notes.txt"))
    assert "as running text" in running and "data.row_per_line=true" in running
    assert "a row for each line" in by_line and "data.row_per_line=false" in by_line


@pytest.mark.parametrize("settings", [{"context": Context(64)}, {"max_length": 64}], ids=str)
def test_a_book_beyond_a_row_s_limit_is_trained_on_whole_and_can_be_held_out(settings, monkeypatch, tmp_path):
    monkeypatch.setattr(prose, "_PASSAGE_CHARACTERS", 300)
    (path := tmp_path / "book.txt").write_text(text := book(60, paragraphs=7))
    rows = marked(path, **settings)
    assert "".join(row.partition("⟦")[2].removesuffix("⟧") for row in rows) == f"{text}</s>"
    parts = corpus_of(path, eval_fraction=0.25, **settings).parts
    assert len(parts["eval"].tokens) == round(len(rows) / 4) == len(rows) - len(parts["train"].tokens)
