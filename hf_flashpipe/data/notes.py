"""What became of a row's content, where it was not trained on as it stands.

Each row of tokens carries its notes, so that a cached corpus gives the warnings of a fresh one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import pyarrow.compute
from datasets import Dataset

UNWANTED, UNANSWERED, ALL_PROMPT, EQUAL_SIDES = "unwanted", "unanswered", "all prompt", "equal sides"
REASONING, EARLIER_REASONING, CONTEXT_REASONING = "reasoning", "earlier reasoning", "context reasoning"
ANSWER_TEXT, NOT_AN_ANSWER = "text", "not an answer"
SPLIT, RENDERED = "split", "rendered"  # nothing is lost, so these give no warning
CUT = "cut"  # in a stream
# These are followed by a name.
FILE, COLUMN, MESSAGE_KEY = "file:", "column:", "key:"

_LEFT_OUT = {
    ALL_PROMPT: "their prompts alone fill {max_length} tokens. Raise data.max_length",
    UNANSWERED: "they have no answer to train on. Check their columns and roles",
    UNWANTED: "their own label or weight says not to train on them. `objective: kto` learns from bad answers too",
    EQUAL_SIDES: "their two answers are the same, as far as they are kept, and so show no preference",
}
_OF_TURNS = {
    EARLIER_REASONING: "lose their reasoning, which the chat template drops from earlier answers",
    CONTEXT_REASONING: "are context, whose reasoning the chat template drops, as it will when the model answers",
    REASONING: "lose their reasoning, which the chat template never writes",
    ANSWER_TEXT: "lose text that the chat template leaves out, as many do beside a tool call",
    NOT_AN_ANSWER: "ask to be trained on, but are not the assistant's, and so are context only",
}


def describe(note: str, max_length: int) -> str | None:
    """With no count, for a stream."""
    if note in _LEFT_OUT:
        return f"some rows are left out, as {_LEFT_OUT[note].format(max_length=max_length)}"
    if note == CUT:
        return "some rows are cut at data.max_length. They are counted when the run ends"
    if note in _OF_TURNS:
        return f"some turns {_OF_TURNS[note]}"
    return f"the {note.replace(':', ' ', 1)} is not used" if note.startswith((COLUMN, MESSAGE_KEY)) else None


@dataclass(frozen=True)
class Notes:
    source: str
    rows: int
    found: Mapping[str, tuple[int, str]]  # how often each note occurs, and where first

    @classmethod
    def of(cls, source: str, tokens: Dataset) -> Self:
        table = tokens.select_columns(["notes", "place"]).with_format("arrow")[:]
        by_row = table["notes"].combine_chunks()
        notes = pyarrow.table({"note": by_row.flatten(), "row": pyarrow.compute.list_parent_indices(by_row)})
        totals = notes.group_by("note").aggregate([("row", "count"), ("row", "min")]).sort_by("row_min").to_pylist()
        return cls(
            source, len(tokens), {t["note"]: (t["row_count"], str(table["place"][t["row_min"]])) for t in totals}
        )

    def names(self, kind: str) -> list[str]:
        return [note.removeprefix(kind) for note in self.found if note.startswith(kind)]

    def count(self, note: str) -> int:
        return self.found[note][0] if note in self.found else 0

    def causes(self, max_length: int) -> dict[str, str]:
        """For which rows are left out."""
        return {note: cause.format(max_length=max_length) for note, cause in _LEFT_OUT.items() if note in self.found}

    def warnings(self, max_length: int) -> list[str]:
        def sentence(note: str, subject: str, outcome: str) -> str:
            count, place = self.found[note]
            return f"{count:,} {subject}, the first at {place}{outcome}."

        left_out = f"of {self.rows:,} rows of {self.source} are left out"
        return [sentence(note, left_out, f": {cause}") for note, cause in self.causes(max_length).items()] + [
            sentence(note, f"of the turns in {self.source}", f", {outcome}")
            for note, outcome in _OF_TURNS.items()
            if note in self.found
        ]
