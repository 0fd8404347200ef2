"""What a run was trained on and with, kept in its checkpoints so that a resumed run can say what changed."""

import json
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from hf_flashpipe.distributed.ranks import gather_objects
from hf_flashpipe.errors import FlashPipeError

RECORD = "flashpipe_run.json"
_SAMPLED_VALUES = 4096


@dataclass
class RunRecord:
    """Values are plain, as JSON gives them back."""

    sources: dict[str, dict[str, str]] = field(default_factory=dict)  # "data" and "model": a "name" and a "checksum"
    settings: dict[str, Any] = field(default_factory=dict)  # those that take effect by themselves
    optimizer: dict[str, str] = field(default_factory=dict)  # what it was built with
    changes: list[str] = field(default_factory=list)  # a sentence for each, over all the times that it was resumed
    rows: int | None = None  # that all steps have taken, which is the place in a stream

    def save(self, folder: Path) -> None:
        (folder / RECORD).write_text(json.dumps(asdict(self), indent=2) + "\n", "utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Empty for the first release's checkpoints."""
        path = folder / RECORD
        return cls(**json.loads(path.read_text("utf-8"))) if path.exists() else cls()

    def other_sources(self, earlier: Self) -> dict[str, list[str]]:
        return {
            kind: [f"the {kind} changed from {_describe(before)} to {_describe(now)}"]
            for kind, now in self.sources.items()
            if (before := earlier.sources.get(kind, now))["checksum"] != now["checksum"]
        }


def differences(before: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> list[str]:
    """A key that only one has came with another version of a library."""
    changed = [key for key in now if key in before and before[key] != now[key]]
    return [f"{prefix}{key} changed from {before[key]} to {now[key]}" for key in changed]


def require_consent(changes: Mapping[str, list[str]], despite: Collection[str], folder: Path) -> list[str]:
    """`changes` are by their kind. Returns them all, if the user has said that each kind is meant."""
    if refused := [kind for kind, found in changes.items() if found and kind not in despite]:
        found = "; ".join(change for kind in refused for change in changes[kind])
        raise FlashPipeError(
            f"This is not the run that saved {folder}: {found}. Go back to that, or set flashpipe.resume_despite to "
            f"[{', '.join([*despite, *refused])}] if you mean it."
        )
    return [change for found in changes.values() for change in found]


def checksum_of_weights(weights: Iterable[Tensor]) -> str:
    """Collective. Of the start of each, so that it depends on neither the cut, the dtype nor added tokens."""
    samples = (weight.detach().flatten()[:_SAMPLED_VALUES].cpu().bfloat16() for weight in weights)
    own = {zlib.crc32(sample.view(torch.uint8).numpy().tobytes()) for sample in samples}
    return f"{zlib.crc32(str(sorted(set().union(*gather_objects(own)))).encode()):08x}"


def _describe(source: Mapping[str, str]) -> str:
    return f"{source['name']} (checksum {source['checksum']})".lstrip()
