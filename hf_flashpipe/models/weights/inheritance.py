"""What a base model has and training doesn't touch, which its result gets too."""

import contextlib
import functools
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn
from transformers import AutoTokenizer

from hf_flashpipe.models.weights.hub import find_file
from hf_flashpipe.models.weights.older_readers import widen_tokenizer_config

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# Other programs read these in place of tokenizer.json, and transformers no longer writes them.
VOCABULARY_FILES = ("tokenizer.model", "tekken.json", "vocab.json", "merges.txt")


@dataclass
class Inheritance:
    config: Mapping[str, Any] = field(default_factory=dict)  # its config.json
    files: Mapping[str, bytes] = field(default_factory=dict)
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # that its class doesn't load. They stay mapped
    was_resized: bool = False  # for new tokens

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        return vars(model).get("flashpipe_inheritance") or cls()

    def attach_to(self, model: nn.Module) -> None:
        vars(model)["flashpipe_inheritance"] = self


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Or a processor."""
    tokenizer.save_pretrained(folder)
    if (config := folder / "tokenizer_config.json").exists():
        widen_tokenizer_config(config)
    inner = getattr(tokenizer, "tokenizer", tokenizer)
    if source := getattr(inner, "name_or_path", None):
        for path in _vocabulary_files(source, len(inner)):
            if path.exists() and not (folder / path.name).exists():
                shutil.copyfile(path, folder / path.name)


@functools.cache
def _vocabulary_files(source: str, tokens: int) -> list[Path]:
    """None if tokens were added, which those files lack. A hub that doesn't answer must not stop a save."""
    with contextlib.suppress(OSError, ValueError):
        found = [Path(path) for name in VOCABULARY_FILES if (path := find_file(source, name))]
        if found and len(AutoTokenizer.from_pretrained(source, trust_remote_code=False)) == tokens:
            return found
    return []
