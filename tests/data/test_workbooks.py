import datetime

import openpyxl
import pytest

from hf_flashpipe import FlashPipeError
from hf_flashpipe.data.preview import summarise
from tests.data.marked import corpus_of, marked

HEADER = ["Prompt", "completion "]


def workbook(folder, **sheets):
    book = openpyxl.Workbook()  # whose first sheet stays empty
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(folder / "rows.xlsx")
    return folder / "rows.xlsx"


def test_cells_are_trained_on_as_they_are_shown_below_a_title_and_blank_rows(tmp_path):
    cells = ["007", 4, 0.1 + 0.2, True, datetime.datetime(2024, 5, 4), "a_x000D_\nb", "NA"]
    rows = [["Our text"], [], [None, *HEADER], *([None, "q", cell] for cell in cells), [], [None, " "]]
    shown = ["007", "4", "0.3", "TRUE", "2024-05-04", "a\nb", "NA"]
    assert marked(workbook(tmp_path, data=rows)) == [f"<s>q\n⟦{text}</s>⟧" for text in shown]


def test_a_sheet_of_notes_is_passed_over_and_named(tmp_path):
    path = workbook(tmp_path, notes=[["Exported in May"]], data=[HEADER, ["a", "b"]])
    assert marked(path) == ["<s>a\n⟦b</s>⟧"] and "not read: 'the sheet notes of rows.xlsx'" in summarise(
        corpus_of(path)
    )


def test_of_several_sheets_of_rows_one_must_be_named(tmp_path):
    path = workbook(tmp_path, train=[HEADER, ["a", "b"]], test=[HEADER, ["c", "d"]])
    for subset in (None, "other"):
        with pytest.raises(FlashPipeError, match=r"has the sheets train, test\. Set data\.subset"):
            marked(path, subset=subset)
    assert marked(path, subset="test") == ["<s>c\n⟦d</s>⟧"]


@pytest.mark.parametrize(("row", "message"), [(["q", "#N/A"], "nothing in 'completion'"), (["q", "a", "b"], "3 cells")])
def test_an_error_value_or_a_cell_with_no_name_is_refused_with_its_row(row, message, tmp_path):
    with pytest.raises(FlashPipeError, match=rf"rows\.xlsx, row 3, has ({message})"):
        marked(workbook(tmp_path, data=[HEADER, ["a", "b"], row]))
