"""A recipe's data as tokens on disk, made once and then mapped from the cache of `datasets`.

There are two passes. The first reads and checks every row, so a bad one stops the run before the slow second begins.
"""

import contextlib
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from datasets import Dataset, Features, Value
from datasets.exceptions import DatasetGenerationError
from datasets.fingerprint import Hasher
from filelock import FileLock

from hf_flashpipe.data.chat_templates import ChatTemplate
from hf_flashpipe.data.encoding import FEATURES, Encoder
from hf_flashpipe.data.formats import Schema, as_row, require_schema
from hf_flashpipe.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, naming_the_row
from hf_flashpipe.data.settings import DataSettings
from hf_flashpipe.data.sources import Source, open_source
from hf_flashpipe.data.tokenizer import choose_chat_template
from hf_flashpipe.errors import FlashPipeError

CACHE_VERSION = 1  # part of every cache key: raise it when the same rows would give other tokens
_ROWS_PER_BATCH = 256
_EXAMPLES = Features({"place": Value("string"), "example": Value("string")})


@dataclass(frozen=True)
class Part:
    """The training or the held-out rows."""

    name: str
    is_on_hub: bool
    format: str
    tokens: Dataset  # encoding.FEATURES
    left_out: tuple[str, ...]  # a sentence for each cause

    def special_tokens(self, tokenizer: Any) -> list[int]:
        """Those in the first rows, which show all that a template adds."""
        used = {token for ids in self.tokens[:_ROWS_PER_BATCH]["input_ids"] for token in ids}
        return sorted(used & set(tokenizer.added_tokens_decoder))

    def checksum(self) -> str:
        """Of the tokens and labels in their order, whichever file they came from."""
        checksum = 0
        for rows in self.tokens.with_format("arrow").iter(_ROWS_PER_BATCH):
            for name in ("input_ids", "labels"):
                checksum = zlib.crc32(rows[name].combine_chunks().flatten().to_numpy(), checksum)
        return f"{checksum:08x}"

    def column(self, name: str) -> np.ndarray:
        return _column(self.tokens, name)


@dataclass(frozen=True)
class Corpus:
    parts: dict[str, Part]  # "train", and perhaps "eval"
    template: str | None  # which chat template was applied, in words
    end_token_ids: list[int]  # what ends an answer, and so must end generation

    @property
    def warnings(self) -> list[str]:
        endless = (
            "The chat template ends an answer with no special token of this tokenizer, so the model won't learn to "
            'stop. Set data.chat_template to "default", or to a template made for this tokenizer.'
        )
        left_out = [sentence for part in self.parts.values() for sentence in part.left_out]
        return left_out + [endless] * (not self.end_token_ids)


def load_corpus(settings: DataSettings, tokenizer: Any, vocabulary: int) -> Corpus:
    """Any number of processes may call this at once. For chats, `tokenizer` is left with the template applied."""
    sources = {part: open_source(settings, part) for part in settings.sources}
    schemas = {part: _recognise(source, settings) for part, source in sources.items()}
    examples = {part: _read(source, schemas[part]) for part, source in sources.items()}

    first_examples = [json.loads(rows[0]["example"]) for rows in examples.values()]
    if settings.separator != DataSettings.separator and all(first.get("prompt") is None for first in first_examples):
        raise FlashPipeError("data.separator is set, but it joins plain prompts and completions only. Leave it out.")
    template, end_tokens = None, [tokenizer.eos_token]
    if any("messages" in first for first in first_examples):
        template = choose_chat_template(tokenizer, settings.chat_template)
        end_tokens = ChatTemplate(tokenizer).end_tokens
    elif settings.chat_template is not None:
        raise FlashPipeError(
            f"data.chat_template is set, but {settings.train} holds {schemas['train'].format.name}, not chats. Leave "
            "it out, or name two columns in data.instruction and data.output to make chats of them."
        )

    parts = {}
    for part, source in sources.items():
        encoder = Encoder(source.name, tokenizer, vocabulary, settings.max_length, settings.separator)
        tokens, left_out = _keep_labelled(_tokenise(examples[part], encoder), source.name, settings.max_length)
        parts[part] = Part(source.name, source.is_on_hub, schemas[part].format.name, tokens, left_out)
    return Corpus(parts, template, tokenizer.convert_tokens_to_ids(end_tokens))


def _recognise(source: Source, settings: DataSettings) -> Schema:
    for place, cells in source.rows():
        with naming_the_row(source.name, place):
            return require_schema(source.name, as_row(cells), settings.named_columns)
    raise FlashPipeError(f"{source.name} has no rows. Add some, or name another file.")


def _read(source: Source, schema: Schema) -> Dataset:
    """Examples are stored as JSON text: Arrow would want one schema for all tools' arguments."""

    def generate() -> Iterator[dict[str, str]]:
        for place, cells in source.rows():
            with naming_the_row(source.name, place):
                stored = _store(schema.read(cells))
            yield {"place": place, "example": stored}

    key = Hasher.hash([CACHE_VERSION, source.identity, schema.format.name, schema.columns])
    with _writing_cache(key):
        return Dataset.from_generator(
            generate, _EXAMPLES, keep_in_memory=False, fingerprint=key, writer_batch_size=_ROWS_PER_BATCH
        )


def _store(example: object) -> str:
    stored = json.dumps(example, ensure_ascii=False, separators=(",", ":"), default=str)
    if len(stored) > MAX_ROW_CHARACTERS:
        raise BadRow(TOO_LARGE)
    try:
        stored.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f"has half of a surrogate pair, {stored[error.start]!a}. Remove that character.") from error
    return stored


def _tokenise(examples: Dataset, encoder: Encoder) -> Dataset:
    tokenizer = encoder.tokenizer
    vocabulary = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    identity = [vocabulary, tokenizer.special_tokens_map, tokenizer.chat_template, examples.cache_files]
    key = Hasher.hash(json.dumps([*identity, encoder.vocabulary, encoder.max_length, encoder.separator]))
    with _writing_cache(key):
        return examples.map(
            encoder,
            batched=True,
            batch_size=_ROWS_PER_BATCH,
            writer_batch_size=_ROWS_PER_BATCH,
            remove_columns=examples.column_names,
            features=FEATURES,
            new_fingerprint=key,
            desc=f"Tokenising {Path(encoder.source).name}",
        )


@contextlib.contextmanager
def _writing_cache(key: str) -> Iterator[None]:
    """One process does the work while the others wait. A barrier would time out on a large file."""
    folder = Path(datasets.config.HF_DATASETS_CACHE)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"flashpipe-{key}.lock"):
            yield
    except (DatasetGenerationError, OSError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, FlashPipeError):
            raise cause from None
        if not isinstance(cause, OSError):
            raise
        raise FlashPipeError(f"Can't write to {folder}: {cause}. Make room, or set HF_DATASETS_CACHE.") from error


def _keep_labelled(tokens: Dataset, source: str, max_length: int) -> tuple[Dataset, tuple[str, ...]]:
    labelled, empty = _column(tokens, "trained") > 0, _column(tokens, "length") == 0
    rows_by_cause = {
        f"their prompts alone fill {max_length} tokens. Raise data.max_length": ~labelled & ~empty,
        "they have no answer to train on. Check their columns and roles": empty,
    }
    causes = {cause: rows for cause, rows in rows_by_cause.items() if rows.any()}
    if not labelled.any():
        raise FlashPipeError(f"No row of {source} is left with a label: {next(iter(causes))}.")
    sentences = tuple(
        f"{rows.sum():,} of {len(tokens):,} rows of {source} are left out, the first at "
        f"{tokens[int(rows.argmax())]['place']}: {cause}."
        for cause, rows in causes.items()
    )
    return tokens.select(labelled.nonzero()[0], keep_in_memory=True) if causes else tokens, sentences


def _column(tokens: Dataset, name: str) -> np.ndarray:
    return tokens.select_columns(name).with_format("arrow")[:][name].to_numpy()
