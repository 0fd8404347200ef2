"""What a run would train on, for people to read."""

import itertools
from typing import Any

import numpy as np

from hf_flashpipe.data.corpus import Corpus, Part
from hf_flashpipe.data.formats import NO_LABEL

_OPEN, _CLOSE = "⟦", "⟧"


def summarise(corpus: Corpus) -> str:
    lines = [f"{label}: {part.name}, as {part.format}: {describe_sizes(part)}" for label, part in corpus.parts.items()]
    if corpus.template is not None:
        lines.append(f"Chats are rendered with {corpus.template}.")
    return "\n".join(lines + [f"Warning: {warning}" for warning in corpus.warnings])


def preview(corpus: Corpus, tokenizer: Any, rows: int) -> str:
    sections = [f"Trained tokens are between {_OPEN} and {_CLOSE}."]
    for row in corpus.parts["train"].tokens.take(min(rows, len(corpus.parts["train"].tokens))):
        cut = f", cut from {row['uncut_length']:,}" if row["uncut_length"] > row["length"] else ""
        heading = f"--- {row['place']}: {row['length']:,} tokens{cut}, {row['trained']:,} trained"
        sections.append(f"{heading}\n{mark_trained(row, tokenizer)}")
    return "\n\n".join([*sections, summarise(corpus)])


def mark_trained(row: dict[str, Any], tokenizer: Any) -> str:
    """Each run is decoded with all before it, as a tokenizer may drop the space that a text starts with."""
    marked, text, count = [], "", 0
    for trained, run in itertools.groupby(label != NO_LABEL for label in row["labels"]):
        count += len(list(run))
        before, text = text, tokenizer.decode(row["input_ids"][:count], clean_up_tokenization_spaces=False)
        marked.append(f"{_OPEN}{text[len(before) :]}{_CLOSE}" if trained else text[len(before) :])
    return "".join(marked)


def describe_sizes(part: Part) -> str:
    lengths, uncut = part.column("length"), part.column("uncut_length")
    median, most = np.percentile(uncut, [50, 95], method="nearest")
    return (
        f"{len(lengths):,} rows, {lengths.sum():,} tokens, {part.column('trained').sum():,} trained. "
        f"Lengths: shortest {uncut.min():,}, median {median:,}, 95th percentile {most:,}, longest {uncut.max():,}; "
        f"{(uncut > lengths).sum():,} cut at data.max_length."
    )
