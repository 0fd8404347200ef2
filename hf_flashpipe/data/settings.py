"""A recipe's `data` section. docs/data.md describes each key."""

import codecs
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Self

from pydantic import Field

from hf_flashpipe.data.formats import COLUMN_KEYS, formats_taking
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.limits import MAX_LENGTH, require_within
from hf_flashpipe.validation import Count, Rate, Size, checked, must_be, refuse_unknown_keys

Sources = str | list[str | dict[str, Any]]

_JUDGEMENTS = {"chosen": "dpo", "rejected": "dpo", "label": "kto"}  # columns, by the objective that takes them
_Names = Annotated[list[Annotated[str, Field(strict=True, min_length=1)]], must_be('a list of texts, like ["a", "b"]')]
_Fraction = Annotated[float, Field(strict=True, gt=0, lt=1), must_be("a number between 0 and 1")]


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The keys that a source may give for itself. Those from `prompt` on name columns, and so choose the format."""

    subset: str | None = None
    encoding: str | None = None
    quoted: bool | None = None
    each: str | None = None
    ignore_columns: list[str] = field(default_factory=list)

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
    chosen: str | None = None
    rejected: str | None = None
    label: str | None = None

    def __post_init__(self) -> None:
        checked(_Names, self.ignore_columns, "data.ignore_columns")
        if not formats_taking(self.named_columns):
            keys = " and ".join(f"data.{key}" for key in self.named_columns)
            raise FlashPipeError(f"{keys} belong to different formats. Name the columns of one format only.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise FlashPipeError(f"data.encoding is {self.encoding!r}. Use a Python codec, such as cp1252.") from None

    @property
    def named_columns(self) -> dict[str, str]:
        return {key: getattr(self, key) for key in COLUMN_KEYS if getattr(self, key) is not None}


@dataclass(frozen=True, kw_only=True)
class SourceSettings(Reading):
    part: str  # "train" or "eval"
    path: str
    split: str | None = None
    weight: Rate | None = None
    rows: Count | None = None


@dataclass(frozen=True)
class DataSettings(Reading):
    train: Sources
    eval: Sources | None = None
    eval_fraction: float | None = None
    train_split: str | None = None
    eval_split: str | None = None
    seed: int = 0
    streaming: bool = False
    max_length: int = 2048
    windows: bool = False
    separator: str = "\n"
    chat_template: str | None = None
    template_keywords: dict[str, Any] = field(default_factory=dict)
    row_per_answer: bool = False
    added_tokens: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_length < 2 + self.windows:
            raise FlashPipeError(f"data.max_length is {self.max_length}. Make it at least {2 + self.windows}.")
        require_within(MAX_LENGTH, self.max_length, "data.max_length")
        checked(Size, self.seed, "data.seed")
        checked(_Names, self.added_tokens, "data.added_tokens")
        checked(
            Annotated[dict[str, Any], must_be("`key: value` pairs")], self.template_keywords, "data.template_keywords"
        )
        if self.windows and self.row_per_answer:
            raise FlashPipeError(
                "data.windows would part answers from the prompts that data.row_per_answer gives them. Set one."
            )
        if self.eval_split is not None and self.eval is None:
            raise FlashPipeError("data.eval_split is set, but data.eval is not. Set that to the dataset's name.")
        if self.eval_fraction is not None:
            checked(_Fraction, self.eval_fraction, "data.eval_fraction")
            if self.eval is not None or self.streaming:
                other = "data.streaming, whose rows are never counted" if self.streaming else "data.eval"
                raise FlashPipeError(
                    f"data.eval_fraction can't go with {other}. Give held-out rows in data.eval alone."
                )
        for part, sources in self.sources.items():
            weighted = [source.weight is not None for source in sources]
            if any(weighted) and (part == "eval" or not all(weighted) or len(sources) == 1):
                raise FlashPipeError(
                    f"data.{part} has a weight. Give one to each of several training sources, or to none."
                )

    def for_objective(self, objective: str) -> Self:
        """Its columns are then named, and so choose the format."""
        for source in (source for sources in self.sources.values() for source in sources):
            for key in (key for key in source.named_columns if _JUDGEMENTS.get(key, objective) != objective):
                raise FlashPipeError(f"data.{key} is set, but only `objective: {_JUDGEMENTS[key]}` takes that column.")
        for key in ("windows", "row_per_answer", *["streaming"] * (objective == "kto")) if objective != "sft" else ():
            if getattr(self, key):
                raise FlashPipeError(f"data.{key} is set, but the objective {objective} can't honour it. Leave it out.")
        named: dict[str, Any] = {
            key: getattr(self, key) or key for key, taker in _JUDGEMENTS.items() if taker == objective
        }
        return replace(self, **named)

    @property
    def has_eval(self) -> bool:
        return self.eval is not None or self.eval_fraction is not None

    @property
    def sources(self) -> dict[str, list[SourceSettings]]:
        """Under "train", and perhaps "eval"."""
        return {part: self._sources(part) for part in ("train", "eval") if getattr(self, part) is not None}

    def _sources(self, part: str) -> list[SourceSettings]:
        given = getattr(self, part)
        if not isinstance(given, list):
            return [self._source(part, given, f"data.{part}")]
        if not given:
            raise FlashPipeError(f"data.{part} is an empty list. Name a file or a dataset.")
        return [self._source(part, entry, f"data.{part}[{index}]") for index, entry in enumerate(given)]

    def _source(self, part: str, entry: object, name: str) -> SourceSettings:
        own = entry if isinstance(entry, dict) else {"path": entry}
        kinds = {key.name: key.type for key in fields(SourceSettings) if key.name != "part"}
        refuse_unknown_keys(own, kinds, name)
        if not own.get("path") or not isinstance(own["path"], str):
            raise FlashPipeError(f"{name} is {entry!r:.60}. Give a file or a dataset, or {{path: ..., weight: ...}}.")
        for key, value in own.items():
            checked(kinds[key], value, f"{name}.{key}", strict=True)
        names_columns = not own.keys().isdisjoint(COLUMN_KEYS)
        shared = {key.name: getattr(self, key.name) for key in fields(Reading)}
        shared = {
            key: value
            for key, value in shared.items()
            if not (names_columns and key in COLUMN_KEYS) or key in _JUDGEMENTS
        }
        return SourceSettings(part=part, **{**shared, "split": getattr(self, f"{part}_split"), **own})
