"""A recipe's `data` section."""

import codecs
from dataclasses import dataclass

from hf_flashpipe.data.formats import COLUMN_KEYS, formats_taking
from hf_flashpipe.errors import FlashPipeError


@dataclass(frozen=True)
class DataSettings:
    """docs/data.md describes each key. Those from `prompt` on name columns, and so choose the format."""

    train: str
    eval: str | None = None
    subset: str | None = None
    train_split: str | None = None
    eval_split: str | None = None
    encoding: str | None = None
    max_length: int = 2048
    chat_template: str | None = None
    separator: str = "\n"

    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    system: str | None = None
    tools: str | None = None
    instruction: str | None = None
    input: str | None = None
    output: str | None = None
    text: str | None = None
    input_ids: str | None = None
    labels: str | None = None

    def __post_init__(self) -> None:
        if self.max_length < 2:
            raise FlashPipeError(f"data.max_length is {self.max_length}. A prompt and a label need at least 2.")
        if not formats_taking(self.named_columns):
            keys = " and ".join(f"data.{key}" for key in self.named_columns)
            raise FlashPipeError(f"{keys} belong to different formats. Name the columns of one format only.")
        if self.eval_split is not None and self.eval is None:
            raise FlashPipeError("data.eval_split is set, but data.eval is not. Set that to the dataset's name.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise FlashPipeError(f"data.encoding is {self.encoding!r}. Use a Python codec, such as cp1252.") from None

    @property
    def named_columns(self) -> dict[str, str]:
        return {key: getattr(self, key) for key in COLUMN_KEYS if getattr(self, key) is not None}

    @property
    def sources(self) -> dict[str, str]:
        """The names that are set, under "train" and "eval"."""
        return {"train": self.train} | ({} if self.eval is None else {"eval": self.eval})
