"""What the model's own processor makes of pictures: their tokens in a row, and their pixels in a batch."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoProcessor, PreTrainedConfig
from transformers.utils import PROCESSOR_NAME

from hf_flashpipe.data.formats.readers import NO_LABEL
from hf_flashpipe.data.pictures.files import Picture, open_picture
from hf_flashpipe.data.rows import BadRow
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import Family, has_a_tower
from hf_flashpipe.models.pictures.batch import TOKEN_TYPES, count_pictures
from hf_flashpipe.models.weights.hub import find_file
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.validation import refuse_unknown_keys

_OF_THE_TEXT = ("input_ids", "attention_mask", *TOKEN_TYPES)
_HEADER_TOKENS = 2  # by which an answer is found again, with its own


@dataclass
class PictureProcessor:
    """Of the model `name`. It is loaded when the first picture comes, as text needs none of its packages."""

    name: str
    config: PreTrainedConfig
    family: Family
    tokenizer: Any
    options: Mapping[str, Any] = field(default_factory=dict)  # of its image processor
    trust_remote_code: bool = False

    @classmethod
    def of(cls, pretrained: Pretrained, owner: str, tokenizer: Any, options: Mapping[str, Any]) -> Self | None:
        """None for a model without a tower. The files are `owner`'s, if that has them, as an adapter may."""
        if not has_a_tower(pretrained.config) or not (pretrained.family.sight or pretrained.family.picture_fault):
            return None
        name = owner if find_file(owner, PROCESSOR_NAME) else pretrained.name
        return cls(name, pretrained.config, pretrained.family, tokenizer, options, pretrained.is_trusted)

    @property
    def fault(self) -> str | None:
        """Why the model takes no pictures."""
        return self.family.picture_fault

    @functools.cached_property
    def stock(self) -> Any:
        try:
            processor = AutoProcessor.from_pretrained(
                self.name, trust_remote_code=self.trust_remote_code, **self.options
            )
            known = [*processor.image_processor.valid_kwargs.__annotations__]
        except (OSError, ValueError, TypeError, ImportError, AttributeError) as error:
            raise FlashPipeError(
                f"Can't load the processor of {self.name}, which pictures need. Save one beside the model, or install "
                f"what it asks for. The cause: {' '.join(str(error).split()):.400}"
            ) from error
        refuse_unknown_keys(self.options, known, "data.image_options")
        processor.tokenizer = self.tokenizer
        return processor

    @property
    def token_id(self) -> int:
        return int(self.config.image_token_id)

    def identity(self) -> str:
        return json.dumps([self.stock.to_dict(), self.stock.image_processor.to_dict()], default=str, sort_keys=True)

    def encode(self, text: str, pictures: Sequence[Picture]) -> dict[str, Tensor]:
        """A batch of one row. `text` has the processor's placeholder for each picture."""
        if (places := text.count(self.stock.image_token)) != len(pictures):
            raise BadRow(
                f"has {len(pictures)} pictures, but its text has {self.stock.image_token} {places} times once it is "
                "rendered. Remove that word from it, or set data.chat_template to one that shows pictures."
            )
        return self._run([text], [list(map(open_picture, pictures))])

    def label(self, encoded: Mapping[str, Tensor], ids: list[int], labels: list[int]) -> tuple[list[int], list[int]]:
        """From the labels of a row's text with placeholders, to those of its tokens with the pictures' own."""
        expanded = encoded["input_ids"][0].tolist()
        before, after = ("".join(map(chr, own)) for own in (ids, expanded))
        found = [NO_LABEL] * len(expanded)
        for answer in re.finditer("x+", "".join(" x"[label != NO_LABEL] for label in labels)):
            start = max(0, answer.start() - _HEADER_TOKENS)
            pattern = re.compile(f"(?={re.escape(before[start : answer.end()])})")
            old, new = ([match.start() for match in pattern.finditer(text)] for text in (before, after))
            if len(old) != len(new):
                raise BadRow(
                    "has an answer that can't be found among its pictures' tokens. Put text after each picture."
                )
            shift = new[old.index(start)] - start
            found[answer.start() + shift : answer.end() + shift] = labels[answer.start() : answer.end()]
        return expanded, found

    def count_tiles(self, encoded: Mapping[str, Tensor]) -> int:
        return count_pictures(self.config, encoded)[0]

    def beside(self, input_ids: Tensor, pictures: Sequence[Sequence[Picture]]) -> dict[str, Tensor]:
        """A batch's other keywords. `pictures` are by row."""
        images = [list(map(open_picture, own)) for own in pictures if own]
        encoded = self._run([" ".join([self.stock.image_token] * len(own)) for own in images], images)
        types = {name: (input_ids == self.token_id).long() for name in TOKEN_TYPES if name in encoded}
        return {name: value for name, value in encoded.items() if name not in _OF_THE_TEXT} | types

    def save(self, folder: Path) -> None:
        self.stock.chat_template = self.tokenizer.chat_template
        self.stock.save_pretrained(folder)

    def _run(self, texts: list[str], images: list[list[Any]]) -> dict[str, Tensor]:
        with _padding_with_any_token(self.tokenizer):
            try:
                encoded = self.stock(
                    text=texts, images=images, add_special_tokens=False, padding=True, return_tensors="pt"
                )
            except ValueError as error:
                raise BadRow(f"has a picture that the processor refuses ({error}). Replace it.") from error
        return {name: torch.as_tensor(value) for name, value in encoded.items()}


@contextlib.contextmanager
def _padding_with_any_token(tokenizer: Any) -> Iterator[None]:
    """A batch's tokens from the processor are dropped, so their padding doesn't matter."""
    own = tokenizer.pad_token
    tokenizer.pad_token = own or tokenizer.eos_token
    try:
        yield
    finally:
        tokenizer.pad_token = own
