"""A recipe's `data` section. docs/data.md describes each key."""

import codecs
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from hf_flashpipe.data.formats.readers import COLUMN_KEYS, formats_taking
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.limits import MAX_LENGTH, require_within
from hf_flashpipe.validation import Count, Mistakes, Rate, Size, check_fields, must_be, valid_values

Sources = Annotated[str | list[str | dict[str, Any]], must_be("a file, a dataset, or a list of those")]

_JUDGEMENTS = {"chosen": "dpo", "rejected": "dpo", "label": "kto"}  # columns, by the objective that takes them
_Names = Annotated[list[Annotated[str, Field(strict=True, min_length=1)]], must_be('a list of texts, like ["a", "b"]')]
_Fraction = Annotated[float, Field(strict=True, gt=0, lt=1), must_be("a number between 0 and 1")]
_Length = Annotated[int, Field(strict=True, ge=2), must_be("a whole number, at least 2")]
_Keywords = Annotated[dict[str, Any], must_be("`key: value` pairs")]
_Losses = Annotated[list[Literal["reasoning", "text"]], must_be("[reasoning], [text] or [reasoning, text]")]


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The keys that a source may give for itself. Those from `prompt` on name columns, and so choose the format."""

    subset: str | None = None
    encoding: str | None = None
    quoted: bool | None = None
    row_per_line: bool | None = None
    each: str | None = None
    images: str | None = None
    image_folder: str | None = None
    ignore_columns: _Names = field(default_factory=list)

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
    eval_fraction: _Fraction | None = None
    train_split: str | None = None
    eval_split: str | None = None
    seed: Size = 0
    streaming: bool = False
    max_length: _Length | None = None
    windows: bool | None = None
    separator: str = "\n"
    chat_template: str | None = None
    template_keywords: _Keywords = field(default_factory=dict)
    row_per_answer: bool | None = None
    allow_dropped: _Losses = field(default_factory=list)
    added_tokens: _Names = field(default_factory=list)
    image_options: _Keywords = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_fields(self, "data.")
        super().__post_init__()
        require_within(MAX_LENGTH, self.max_length or 0, "data.max_length")
        if self.windows and self.row_per_answer:
            raise FlashPipeError(
                "data.windows would part answers from the prompts that data.row_per_answer gives them. Set one."
            )
        if self.eval_split is not None and self.eval is None:
            raise FlashPipeError("data.eval_split is set, but data.eval is not. Set that to the dataset's name.")
        if self.eval_fraction is not None and (self.eval is not None or self.streaming):
            other = "data.streaming, whose rows are never counted" if self.streaming else "data.eval"
            raise FlashPipeError(f"data.eval_fraction can't go with {other}. Give held-out rows in data.eval alone.")
        for part, sources in self.sources.items():
            weighted = [source.weight is not None for source in sources]
            if any(weighted) and (part == "eval" or not all(weighted) or len(sources) == 1):
                raise FlashPipeError(
                    f"data.{part} has a weight. Give one to each of several training sources, or to none."
                )

    def for_objective(self, objective: str) -> Self:
        """Its columns are then named, and so choose the format."""
        for source in (source for sources in self.sources.values() for source in sources):
            if key := next((key for key in source.named_columns if _JUDGEMENTS.get(key, objective) != objective), None):
                raise FlashPipeError(f"data.{key} is set, but only `objective: {_JUDGEMENTS[key]}` takes that column.")
        if objective != "sft":
            for key in ("windows", "row_per_answer", *["streaming"] * (objective == "kto")):
                if getattr(self, key):
                    raise FlashPipeError(
                        f"data.{key} is set, but the objective {objective} can't honour it. Leave it out."
                    )
        named: dict[str, Any] = {
            key: getattr(self, key) or key for key, taker in _JUDGEMENTS.items() if taker == objective
        }
        return replace(self, **named)

    @property
    def is_judged(self) -> bool:
        """By DPO or KTO, whose rows must stay in one piece."""
        return any(getattr(self, key) for key in _JUDGEMENTS)

    @property
    def allows_windows(self) -> bool:
        return not (self.is_judged or self.row_per_answer)

    @property
    def may_split_chats(self) -> bool:
        """Into a row for each answer, where the template would drop earlier answers' reasoning."""
        return self.row_per_answer is None and not self.is_judged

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
        sources = []
        with Mistakes() as mistakes:
            for index, entry in enumerate(given):
                with mistakes.noted():
                    sources.append(self._source(part, entry, f"data.{part}[{index}]"))
        return sources

    def _source(self, part: str, entry: object, name: str) -> SourceSettings:
        own = entry if isinstance(entry, dict) else {"path": entry}
        kinds = {key.name: key.type for key in fields(SourceSettings) if key.name != "part"}
        with Mistakes() as mistakes:
            valid_values(own, kinds, name, mistakes)
        if not own.get("path"):
            raise FlashPipeError(f"{name} is {entry!r:.60}. Give a file or a dataset, or {{path: ..., weight: ...}}.")
        names_columns = not own.keys().isdisjoint(COLUMN_KEYS)
        shared = {key.name: getattr(self, key.name) for key in fields(Reading)}
        shared = {
            key: value
            for key, value in shared.items()
            if not (names_columns and key in COLUMN_KEYS) or key in _JUDGEMENTS
        }
        return SourceSettings(part=part, **{**shared, "split": getattr(self, f"{part}_split"), **own})
