"""Prompt and completion pairs as token ids, with labels on the completion and its end token."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor

from hf_flashpipe.data.files import read_rows
from hf_flashpipe.errors import FlashPipeError

_NO_LABEL = -100


@dataclass(frozen=True)
class DataSettings:
    """A recipe's `data` section."""

    train: str
    eval: str | None = None
    prompt: str = "prompt"
    completion: str = "completion"
    separator: str = "\n"
    max_length: int = 2048

    def read(self) -> dict[str, Dataset]:
        """The rows of each file that is named, under "train" and "eval"."""
        columns = {"data.prompt": self.prompt, "data.completion": self.completion}
        files = {"train": self.train, "eval": self.eval}
        return {
            split: read_rows(Path(file).expanduser(), f"data.{split}", columns)
            for split, file in files.items()
            if file is not None
        }


def encode_prompts(prompts: list[str], tokenizer: Any, separator: str) -> list[list[int]]:
    """Prompts are tokenised apart from their completions, as they will be when the model generates."""
    encoded = tokenizer([prompt + separator for prompt in prompts], add_special_tokens=False)["input_ids"]
    start = [tokenizer.bos_token_id]
    if tokenizer("")["input_ids"][:1] != start:
        return encoded
    return [ids if ids[:1] == start else start + ids for ids in encoded]


def tokenize(rows: Dataset, file: str, settings: DataSettings, tokenizer: Any) -> Dataset:
    """`input_ids` and `labels`, without the rows whose completion lies wholly beyond `max_length`."""
    if tokenizer.eos_token_id is None:
        raise FlashPipeError("The tokenizer has no eos_token to end completions with. Set one and save the tokenizer.")
    end = [tokenizer.eos_token_id]

    def encode(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        encoded: dict[str, list[list[int]]] = {"input_ids": [], "labels": []}
        for prompt, completion in zip(
            encode_prompts(batch[settings.prompt], tokenizer, settings.separator),
            tokenizer(batch[settings.completion], add_special_tokens=False)["input_ids"],
            strict=True,
        ):
            if len(prompt) < settings.max_length:
                completion = completion if completion[-1:] == end else completion + end
                encoded["input_ids"].append((prompt + completion)[: settings.max_length])
                encoded["labels"].append(([_NO_LABEL] * len(prompt) + completion)[: settings.max_length])
        return encoded

    tokens = rows.map(encode, batched=True, remove_columns=rows.column_names, desc="Tokenising")
    cause = f"their prompts alone fill data.max_length ({settings.max_length} tokens)"
    if not len(tokens):
        raise FlashPipeError(f"No row of {file} is left with a label: {cause}. Raise data.max_length.")
    if len(tokens) < len(rows):
        warnings.warn(f"{len(rows) - len(tokens)} of {len(rows)} rows of {file} are left out: {cause}.", stacklevel=1)
    return tokens


def pad_rows(rows: list[dict[str, list[int]]]) -> dict[str, Tensor]:
    """The pipeline drops padding, so any id serves and the tokenizer needs no padding token."""

    def padded(lists: list[list[int]], value: int) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in lists], True, value)

    return {
        "input_ids": padded([row["input_ids"] for row in rows], 0),
        "attention_mask": padded([[1] * len(row["input_ids"]) for row in rows], 0),
        "labels": padded([row["labels"] for row in rows], _NO_LABEL),
    }
