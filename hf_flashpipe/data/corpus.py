"""A recipe's data as tokens on disk, made once and then mapped from the cache of `datasets`.

There are two passes. The first reads and checks every row, so a bad one stops the run before the slow second begins.
"""

import functools
import json
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from datasets.fingerprint import Hasher
from datasets.utils import tqdm

from hf_flashpipe.data import encoding, examples, notes
from hf_flashpipe.data.cache import ROWS_PER_BATCH, cached
from hf_flashpipe.data.encoding import Encoder
from hf_flashpipe.data.files.opening import open_sources
from hf_flashpipe.data.files.source import Source
from hf_flashpipe.data.formats.readers import CHATS, IN_MESSAGES, PLAIN_PAIRS, PREFERENCE, RUNNING_TEXT
from hf_flashpipe.data.lengths import Context
from hf_flashpipe.data.mixing import column, hold_out, mix, rows_where
from hf_flashpipe.data.notes import Notes
from hf_flashpipe.data.pictures import files
from hf_flashpipe.data.pictures.processor import PictureProcessor
from hf_flashpipe.data.prompt_format import PromptFormat
from hf_flashpipe.data.settings import DataSettings
from hf_flashpipe.data.stream import SAMPLED_ROWS, Stream
from hf_flashpipe.data.tokenizer import add_tokens, choose_chat_template
from hf_flashpipe.errors import FlashPipeError


@dataclass(frozen=True)
class Share:
    """What one source gives to a part."""

    source: Source
    formats: list[str]
    tokens: Dataset  # encoding.FEATURES
    notes: Notes | None  # None for a held-out fraction, whose notes are the training part's


@dataclass(frozen=True)
class Part:
    """The training or the held-out rows. Of a stream, the first rows of each source."""

    shares: list[Share]
    tokens: Dataset

    def checksum(self) -> str:
        """Of the tokens and labels in their order, whichever file they came from."""
        checksum = 0
        for rows in self.tokens.with_format("arrow").iter(ROWS_PER_BATCH):
            for name in ("input_ids", "labels"):
                checksum = zlib.crc32(rows[name].combine_chunks().flatten().to_numpy(), checksum)
        if not (desirable := self.column("desirable")).all():
            checksum = zlib.crc32(desirable.tobytes(), checksum)
        if self.has_pictures:
            for row in self.tokens.select_columns("pictures"):
                checksum = zlib.crc32(files.digest(row["pictures"]).to_bytes(8, signed=True), checksum)
        return f"{checksum:08x}"

    def typical_row(self, settings: DataSettings) -> tuple[int, float, int]:
        """The mean length, the share of labelled tokens, and the greatest length."""
        lengths, second = self.column("length"), self.column("second")
        lengths = np.concatenate([second[second > 0], lengths - second])  # a preference pair is two
        longest = settings.max_length if settings.streaming and settings.max_length else int(lengths.max())
        return round(float(lengths.mean())), float(self.column("trained").sum() / lengths.sum()), longest

    @property
    def has_pictures(self) -> bool:
        return bool(self.column("tiles").any())

    def count_pictures(self) -> tuple[int, int, int]:
        """The tiles that the tower sees, their tokens, and the documents."""
        documents = len(self.tokens) + int((self.column("second") > 0).sum())
        return int(self.column("tiles").sum()), int(self.column("picture_tokens").sum()), documents

    def column(self, name: str) -> np.ndarray:
        return column(self.tokens, name)


@dataclass(frozen=True)
class Corpus:
    parts: dict[str, Part]  # "train", and perhaps "eval"
    template: str | None  # which chat template was applied, in words
    end_token_ids: list[int]  # what ends an answer, and so must end generation
    encoder: Encoder

    @property
    def settings(self) -> DataSettings:
        return self.encoder.settings

    @property
    def has_pictures(self) -> bool:
        return any(part.has_pictures for part in self.parts.values())

    @property
    def has_plain_prompts(self) -> bool:
        return any(name in IN_MESSAGES for share in self._shares for name in share.formats) and not self._is_rendered

    @property
    def prompt_format(self) -> PromptFormat:
        if self.template is not None or (self._is_rendered and self.encoder.tokenizer.chat_template):
            return PromptFormat(template_keywords=self.settings.template_keywords)
        return PromptFormat(separator=self.settings.separator * self.has_plain_prompts)

    @property
    def _shares(self) -> list[Share]:
        return [share for part in self.parts.values() for share in part.shares]

    @property
    def _is_rendered(self) -> bool:
        """Whether most plain rows are chats that a template has already made text of."""
        found = [share.notes for share in self._shares if share.notes]
        return 2 * sum(own.count(notes.RENDERED) for own in found) > sum(own.rows for own in found)

    @property
    def warnings(self) -> list[str]:
        endless = (
            "The chat template ends an answer with no special token of this tokenizer, so the model won't learn to "
            'stop. List its tokens in data.added_tokens, or set data.chat_template to "default".'
        )
        limit = self.encoder.lengths.limit
        found = [sentence for share in self._shares if share.notes for sentence in share.notes.warnings(limit)]
        return list(dict.fromkeys(found)) + [endless] * (not self.end_token_ids)

    def training_rows(self, warns: bool) -> Dataset | Stream:
        if not self.settings.streaming:
            return self.parts["train"].tokens
        shares = self.parts["train"].shares
        known = {note for share in shares if share.notes for note in share.notes.found}
        return Stream([share.source for share in shares], self.encoder, known, warns)

    def identify(self) -> dict[str, str]:
        """For a resumed run to compare. A stream's order also depends on settings that its first rows don't show."""
        rows, settings = self.parts["train"], self.settings
        checksum, sources = rows.checksum(), [share.source for share in rows.shares]
        if settings.streaming:
            sizes = [[path.stat().st_size for path in source.paths] for source in sources]
            order = settings.seed, sizes, [(source.settings.weight, source.settings.rows) for source in sources]
            checksum = Hasher.hash(repr((checksum, order)))[:8]
        return {"name": ", ".join(Path(source.name).name for source in sources), "checksum": checksum}


def load_corpus(
    settings: DataSettings, tokenizer: Any, vocabulary: int, context: Context, processor: PictureProcessor | None = None
) -> Corpus:
    """Any number of processes may call this at once. `tokenizer` is left with the template and the added tokens."""
    fault = encoding.picture_fault(processor)
    read = {
        part: [(source, _read(source, fault, settings.streaming and part == "train")) for source in sources]
        for part, sources in open_sources(settings).items()
    }
    formats = {name for own in read.values() for _, rows in own for name in rows.unique("format")}
    if not any(_has_pictures(rows) for own in read.values() for _, rows in own):
        _refuse_picture_settings(settings, fault)
    elif processor and processor.stock.chat_template:  # the tokenizer's may know only text
        tokenizer.chat_template = processor.stock.chat_template
    template = _choose_template(settings, tokenizer, formats)
    encoder = Encoder(tokenizer, add_tokens(tokenizer, settings.added_tokens, vocabulary), settings, context, processor)
    end_tokens = encoder.template.end_tokens if template else [tokenizer.eos_token]
    if new_ends := [token for token in end_tokens if token in settings.added_tokens]:
        tokenizer.add_tokens(new_ends, special_tokens=True)  # which decoding then skips

    shares = {part: [_tokenise(source, rows, encoder) for source, rows in own] for part, own in read.items()}
    if settings.eval_fraction is not None:
        halves = [
            hold_out(
                s.source.name, s.tokens, settings.eval_fraction, settings.seed, by_window=RUNNING_TEXT in s.formats
            )
            for s in shares["train"]
        ]
        shares = {
            "train": [replace(share, tokens=rest) for share, (rest, _) in zip(shares["train"], halves, strict=True)],
            "eval": [replace(s, tokens=held, notes=None) for s, (_, held) in zip(shares["train"], halves, strict=True)],
        }
    parts = {}
    for part, own in shares.items():
        weights = [share.source.settings.weight if part == "train" else None for share in own]
        parts[part] = Part(own, mix([share.tokens for share in own], weights, settings.seed))
    ends = tokenizer.convert_tokens_to_ids(end_tokens)
    last_tokens = {ids[-1] for share in shares["train"] for ids in share.tokens[:ROWS_PER_BATCH]["input_ids"]}
    ends += sorted(last_tokens.intersection(encoder.plain.end_ids).difference(ends))  # of text that came rendered
    return Corpus(parts, template, ends, encoder)


def _read(source: Source, picture_fault: str | None, only_a_sample: bool) -> Dataset:
    if only_a_sample:
        rows = min(source.settings.rows or SAMPLED_ROWS, SAMPLED_ROWS)
        source = replace(source, settings=replace(source.settings, rows=rows))
    generate = functools.partial(examples.read_examples, source, picture_fault)
    if only_a_sample or (identity := source.identify()) is None:
        listed = list(generate())
        return cached(Hasher.hash(json.dumps(listed, default=zlib.crc32)), examples.FEATURES, lambda: listed)
    paths = picture_fault or (Path.cwd(), source.name)  # from which those of its pictures start
    return cached(
        (identity, replace(source.settings, part="", path="", weight=None), paths), examples.FEATURES, generate
    )


def _has_pictures(rows: Dataset) -> bool:
    return any(len(chunk.flatten()) for chunk in rows.data.column("pictures").chunks)


def _identify_pictures(rows: Dataset, processor: PictureProcessor | None) -> object:
    """A file may have been replaced since the rows were read."""
    if processor is None or not _has_pictures(rows):
        return None
    chunks = (chunk.flatten() for chunk in rows.data.column("pictures").chunks)
    paths = (
        Path(path) for own in chunks for path in own.field("path").filter(own.field("bytes").is_null()).to_pylist()
    )
    statuses = (path.stat() if path.exists() else None for path in paths)
    versions = [None if status is None else (status.st_size, status.st_mtime_ns) for status in statuses]
    return Hasher.hash(repr(versions)), processor.identity()


def _refuse_picture_settings(settings: DataSettings, fault: str | None) -> None:
    sources = [source for own in settings.sources.values() for source in own]
    given = {"image_options": bool(settings.image_options)}
    given |= {key: any(getattr(source, key) for source in sources) for key in ("images", "image_folder")}
    if key := next((key for key, value in given.items() if value), None):
        raise FlashPipeError(f"data.{key} is set, but {fault or 'the data holds no picture'}. Leave it out.")


def _choose_template(settings: DataSettings, tokenizer: Any, formats: set[str]) -> str | None:
    """None if there are no chats. A setting that would have no effect is refused."""
    if settings.separator != DataSettings.separator and formats.isdisjoint(IN_MESSAGES):
        raise FlashPipeError("data.separator is set, but it joins plain prompts and completions only. Leave it out.")
    if not formats.isdisjoint(CHATS):
        return choose_chat_template(tokenizer, settings.chat_template)
    for key in ("chat_template", "template_keywords", "row_per_answer", "allow_dropped"):
        if getattr(settings, key):
            raise FlashPipeError(
                f"data.{key} is set, but the data holds {' and '.join(sorted(formats))}, not chats. Leave it out"
                f"{_how_to_make_chats(settings, formats)}."
            )
    return None


def _how_to_make_chats(settings: DataSettings, formats: set[str]) -> str:
    if formats.isdisjoint((PLAIN_PAIRS, PREFERENCE)):
        return ""
    keys = "the prompt's column in data.instruction" + " and the answer's in data.output" * (PLAIN_PAIRS in formats)
    named = [f"data.{key}" for key in ("prompt", "completion") if key in settings.named_columns]
    return f", or make chats: name {keys}" + f", in place of {' and '.join(named)}" * bool(named)


def _tokenise(source: Source, rows: Dataset, encoder: Encoder) -> Share:
    def generate() -> Any:
        batches = (batch.to_pylist() for batch in rows.with_format("arrow").iter(ROWS_PER_BATCH))
        title = f"Tokenising {Path(source.name).name}"
        return encoder.encode(source.name, tqdm((row for batch in batches for row in batch), title, len(rows), delay=1))

    tokens = cached(
        (rows.cache_files, encoder.identity, _identify_pictures(rows, encoder.processor)), encoding.FEATURES, generate
    )
    found, is_labelled = Notes.of(source.name, tokens), column(tokens, "trained") > 0
    if not is_labelled.any():
        cause = next(iter(found.causes(encoder.lengths.limit).values()))
        raise FlashPipeError(f"No row of {source.name} is left with a label: {cause}.")
    return Share(source, rows.unique("format"), rows_where(tokens, is_labelled), found)
