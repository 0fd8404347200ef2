"""How a result was prompted in training, which is saved beside it so that it can be prompted the same way."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from hf_flashpipe.data.chats.parts import PICTURE_MARK, PICTURES
from hf_flashpipe.data.chats.templates import ChatTemplate
from hf_flashpipe.data.encoding import picture_fault
from hf_flashpipe.data.pictures.files import Picture
from hf_flashpipe.data.pictures.processor import PictureProcessor
from hf_flashpipe.data.rows import BadRow
from hf_flashpipe.data.tokenizer import start_tokens
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.weights.hub import find_file
from hf_flashpipe.validation import Record, checked

PROMPT_FORMAT = "prompt_format.json"


def question(text: str, pictures: Sequence[Picture] = ()) -> dict[str, Any]:
    """A user's turn, which opens with these pictures."""
    return {"role": "user", "content": PICTURE_MARK * len(pictures) + text} | ({PICTURES: pictures} if pictures else {})


@dataclass(frozen=True)
class PromptFormat(Record):
    separator: str | None = None  # what follows a plain prompt. None means the tokenizer's chat template
    template_keywords: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, tokenizer: Any) -> Self:
        """A model that no recipe made is asked through its chat template, or else continues the text."""
        if (path := find_file(name, PROMPT_FORMAT)) is None:
            return cls(None if tokenizer.chat_template else "")
        try:
            return checked(cls, json.loads(Path(path).read_bytes()), "")
        except ValueError as error:
            raise FlashPipeError(f"{path} is not valid: {error} Mend it, or remove it.") from error

    @property
    def is_chat(self) -> bool:
        return self.separator is None

    def save(self, folder: Path) -> None:
        (folder / PROMPT_FORMAT).write_text(json.dumps(asdict(self), indent=2, default=str) + "\n", "utf-8")

    def inputs(
        self, tokenizer: Any, messages: list[dict[str, Any]], processor: PictureProcessor | None
    ) -> dict[str, Tensor]:
        """`generate`'s keywords for one row. Its turns may come from `question`."""
        pictures = [picture for turn in messages for picture in turn.get(PICTURES, ())]
        if not pictures:
            ids = torch.tensor([self.encode(tokenizer, messages)])
            return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if (fault := picture_fault(processor)) or not self.is_chat:
            raise BadRow(f"has a picture, but {fault or 'the model is prompted with plain text'}. Leave it out.")
        assert processor is not None
        template = ChatTemplate(tokenizer, self.template_keywords, lambda: processor.stock.image_token)
        return processor.encode(template.prompt(messages), pictures)

    def encode(self, tokenizer: Any, messages: Sequence[dict[str, str]]) -> list[int]:
        """A plain prompt is the last message alone."""
        if self.separator is None:
            options = {"add_generation_prompt": True, "tokenize": False, **self.template_keywords}
            return tokenizer(tokenizer.apply_chat_template(messages, **options), add_special_tokens=False)["input_ids"]
        text = messages[-1]["content"].removesuffix(self.separator) + self.separator
        return start_tokens(tokenizer) + tokenizer(text, add_special_tokens=False)["input_ids"]
