"""What a run would train on, for people to read."""

import itertools
import re
from typing import Any

import numpy as np
from datasets import Dataset

from hf_flashpipe.data import notes
from hf_flashpipe.data.corpus import Corpus, Share
from hf_flashpipe.data.formats.readers import LINES, NO_LABEL, RUNNING_TEXT
from hf_flashpipe.data.mixing import column
from hf_flashpipe.data.pictures.files import Picture, name_of, open_picture
from hf_flashpipe.data.settings import DataSettings

_OPEN, _CLOSE = "⟦", "⟧"


def summarise(corpus: Corpus) -> str:
    lines = []
    for label, part in corpus.parts.items():
        for share in part.shares:
            lines.append(f"{label}: {share.source.name}, {describe_share(share, label, corpus.settings)}")
            lines += [f"  {title}: {', '.join(map(repr, names))}" for title, names in _listings(share).items() if names]
            lines += [f"  {choice}" for choice in _choices(share)]
        if len(part.shares) > 1 and not (label == "train" and corpus.settings.streaming):
            lines.append(f"{label}, in all: {len(part.tokens):,} rows, {part.column('length').sum():,} tokens.")
    if corpus.template is not None:
        lines.append(f"Chats are rendered with {corpus.template}.")
    return "\n".join(lines + [f"Warning: {warning}" for warning in corpus.warnings])


def preview(corpus: Corpus, tokenizer: Any, rows: int) -> str:
    sections = [f"Trained tokens are between {_OPEN} and {_CLOSE}."]
    for row in corpus.parts["train"].tokens.take(min(rows, len(corpus.parts["train"].tokens))):
        cut = f", cut from {row['uncut_length']:,}" if row["uncut_length"] > row["length"] else ""
        heading = f"--- {row['place']}: {row['length']:,} tokens{cut}, {row['trained']:,} trained"
        heading += "" if corpus.settings.label is None else ", desirable" if row["desirable"] else ", undesirable"
        sides = [slice(row["second"]), slice(row["second"], None)] if row["second"] else [slice(None)]
        texts = (mark_trained({name: row[name][side] for name in ("input_ids", "labels")}, tokenizer) for side in sides)
        if row["pictures"]:
            heading += f", with {', '.join(map(_describe_picture, row['pictures']))}"
            texts = (_with_runs_counted(text, corpus) for text in texts)
        sections.append(f"{heading}\n" + "\n--- and rejected:\n".join(texts))
    return "\n\n".join([*sections, summarise(corpus)])


def _describe_picture(picture: Picture) -> str:
    return "{} ({} x {})".format(name_of(picture), *open_picture(picture).size)


def _with_runs_counted(text: str, corpus: Corpus) -> str:
    assert corpus.encoder.processor is not None
    token = corpus.encoder.tokenizer.decode([corpus.encoder.processor.token_id])
    return re.sub(f"(?:{re.escape(token)} ?)+", lambda run: f"⟨picture, {run[0].count(token)} tokens⟩", text)


def mark_trained(row: dict[str, Any], tokenizer: Any) -> str:
    """Each run is decoded with all before it, as a tokenizer may drop the space that a text starts with."""
    marked, text, count = [], "", 0
    for trained, run in itertools.groupby(label != NO_LABEL for label in row["labels"]):
        count += len(list(run))
        before, text = text, tokenizer.decode(row["input_ids"][:count], clean_up_tokenization_spaces=False)
        marked.append(f"{_OPEN}{text[len(before) :]}{_CLOSE}" if trained else text[len(before) :])
    return "".join(marked)


def describe_share(share: Share, label: str, settings: DataSettings) -> str:
    source, how = share.source.settings, ["as " + ", and as ".join(share.formats)]
    if label == "train":
        how += [f"with the weight {source.weight:g}"] if source.weight else []
        how += ["streamed, and here only its start"] * settings.streaming
    elif settings.eval_fraction:
        how.append(f"of which {settings.eval_fraction:g} is held out")
    return f"{', '.join(how)}: {_describe_sizes(share.tokens, settings)}"


def _listings(share: Share) -> dict[str, list[str]]:
    if share.notes is None:
        return {}
    files = share.notes.names(notes.FILE)
    unread = [file for file in share.source.readers if file and file not in files]
    return {
        "Files read": files,
        "Files with no row among these": unread,
        "Files not read": list(share.source.passed_over),
        "Columns not used": share.notes.names(notes.COLUMN),
        "Keys of messages that the chat template doesn't use": share.notes.names(notes.MESSAGE_KEY),
    }


def _choices(share: Share) -> list[str]:
    """What was decided for the user, and the key that overrules it."""
    if share.notes is None:
        return []
    found, is_open = [], share.source.settings.row_per_line is None
    if is_open and RUNNING_TEXT in share.formats:
        found.append("If each line is a sample of its own, set data.row_per_line=true.")
    if is_open and LINES in share.formats:
        found.append("If the text runs on from line to line, set data.row_per_line=false.")
    if count := share.notes.count(notes.SPLIT):
        found.append(
            f"{count:,} of its chats became a row for each answer, as the template drops earlier answers' reasoning. "
            "To keep them in one piece without that, set data.row_per_answer=false."
        )
    return found


def _describe_sizes(tokens: Dataset, settings: DataSettings) -> str:
    lengths, uncut = column(tokens, "length"), column(tokens, "uncut_length")
    median, most = np.percentile(uncut, [50, 95], method="nearest")
    cut = int((uncut > lengths).sum())
    fix = f", whose ends {'data.windows=true' if settings.allows_windows else 'a larger one'} would keep"
    shown = column(tokens, "picture_tokens")
    rows = np.count_nonzero(shown)
    pictures = f"{rows:,} rows have pictures, which make {shown.sum():,} of the tokens. " if rows else ""
    return (
        f"{len(lengths):,} rows, {lengths.sum():,} tokens, {column(tokens, 'trained').sum():,} trained. {pictures}"
        f"Lengths: shortest {uncut.min():,}, median {median:,}, 95th percentile {most:,}, longest {uncut.max():,}; "
        f"{cut:,} cut{' at data.max_length' * bool(settings.max_length)}{fix * bool(cut)}."
    )
