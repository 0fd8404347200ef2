"""Columns and keys that are no text to train on, but change what a row or a turn means."""

from collections.abc import Collection, Mapping
from typing import Any

from hf_flashpipe.data.formats.cells import plain_name
from hf_flashpipe.data.rows import BadRow

WEIGHTS = ("weight", "loss_weight", "train", "training")
PREFERENCES = ("chosen", "rejected")
# Where a pair's prompt is looked for, unless the recipe names its column.
PROMPT_COLUMNS = ("prompt", "messages", "conversations", "instruction", "question", "query", "problem", "input")

_NOT_TRAINED = {
    **dict.fromkeys(("image", "images"), "no picture is read from there"),
    **dict.fromkeys(("video", "videos"), "video is not trained on"),
    **dict.fromkeys(("audio", "audios"), "sound is not trained on"),
}
_SWITCHES = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}


def is_wanted(marks: Mapping[str, Any], owner: str, advice: str = "") -> bool:
    """`marks` are by plain name. `owner` starts an error: "has a message whose"."""
    for name, problem in _NOT_TRAINED.items():
        if marks.get(name) not in (None, "", "[]", []):
            raise BadRow(f"{owner} {name!r} is not empty, but {problem}. Remove such rows.{advice}")
    given = {name: marks[name] for name in WEIGHTS if marks.get(name) not in (None, "")}
    for name, value in given.items():
        if as_switch(value) is None:
            raise BadRow(f"{owner} {name} is {value!r:.40}. Use 1 to train on it, or 0 not to.{advice}")
    return all(map(as_switch, given.values()))


def is_row_wanted(marks: Mapping[str, Any], columns: Collection[str], has_answer: bool) -> bool:
    """`marks` are the columns that its format didn't use. Beside plain text, a `label` is a class and no verdict."""
    advice = " If that column means something else, list it in data.ignore_columns."
    if marks.get("chosen") not in (None, ""):
        raise BadRow(f"has a 'chosen' answer, which would not be trained on. {preference_advice(columns)}{advice}")
    label = marks.get("label") if has_answer else None
    if as_switch(label) is False and str(label).strip().lower() != "false":
        raise BadRow(f"has a label of {label}. For a bad answer, write false or set `objective: kto`.{advice}")
    return is_wanted(marks, "is a row whose", advice) and as_switch(label) is not False


def better_answer(columns: Collection[str]) -> str | None:
    return next((name for name in ("chosen", "preferred_output") if name in map(plain_name, columns)), None)


def preference_advice(columns: Collection[str]) -> str:
    better = better_answer(columns)
    prompt = next((name for name in PROMPT_COLUMNS if name in map(plain_name, columns)), None)
    if prompt is None:
        keys = f"data.messages={better}, or for plain text data.text={better}"
    elif prompt == "instruction":
        keys = f"data.output={better}"
    else:
        keys = f"data.prompt={prompt}{'.messages' * (better != 'chosen')} and data.completion={better}"
    return f"That is preference data: set `objective: dpo`. Or, to imitate its better answers, set {keys}."


def as_switch(value: object) -> bool | None:
    return _SWITCHES.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None
