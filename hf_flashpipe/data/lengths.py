"""What becomes of a long row. Nothing is cut unless `data.max_length` asks for that."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedConfig

from hf_flashpipe.data.formats.readers import NO_LABEL, RUNNING_TEXT, Example
from hf_flashpipe.data.rows import BadRow
from hf_flashpipe.data.settings import DataSettings
from hf_flashpipe.limits import MAX_LENGTH

Window = tuple[list[int], list[int]]  # its ids and its labels


@dataclass(frozen=True)
class Context:
    """The most tokens that a model was made for."""

    tokens: int = MAX_LENGTH
    can_be_passed: bool = False  # with rotary positions

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        text = config.get_text_config()
        rope = getattr(text, "rope_parameters", None) or {}
        tokens = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None) or MAX_LENGTH
        if rope.get("rope_type") == "yarn":  # which is often added to a config whose length is left as it was
            tokens = max(tokens, int(rope.get("original_max_position_embeddings", 0) * (rope.get("factor") or 1)))
        return cls(tokens if 0 < tokens < MAX_LENGTH else MAX_LENGTH, bool(rope))


@dataclass(frozen=True)
class Lengths:
    settings: DataSettings
    context: Context
    bos: int | None

    @property
    def limit(self) -> int:
        return self.settings.max_length or self.context.tokens

    def goes_on_in_windows(self, example: Example) -> bool:
        if self.settings.windows is not None:
            return self.settings.windows
        is_plain_text = example.get("prompt", "") is None
        return example.get("format") == RUNNING_TEXT or (is_plain_text and self.settings.max_length is None)

    def fit(self, example: Example, ids: list[int], labels: list[int]) -> Iterator[Window]:
        """A further window repeats the BOS and the token before it, so that every label is trained on once."""
        length, has_windows = self.limit, self.goes_on_in_windows(example)
        if len(ids) > length and not has_windows and self.settings.max_length is None:
            raise BadRow(self._too_long(len(ids)))
        yield ids[:length], labels[:length]
        if has_windows:
            bos = ids[:1] * (ids[:1] == [self.bos] and length > 2)
            for start in range(length, len(ids), step := length - len(bos) - 1):
                yield bos + ids[start - 1 : start + step], [NO_LABEL] * (len(bos) + 1) + labels[start : start + step]

    def _too_long(self, length: int) -> str:
        fixes = [f"data.max_length={self.limit} to cut such rows"]
        if self.settings.allows_windows:
            fixes.append("data.windows=true to go on in further rows")
        if self.context.can_be_passed:
            fixes.append(f"data.max_length={length} or more to train beyond the context")
        return f"has {length:,} tokens, but the model's context is {self.limit:,}. Set {', or '.join(fixes)}."
