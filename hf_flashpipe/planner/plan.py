"""A plan: which modules each stage holds. It is also a file that users keep, so it has a format version."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from hf_flashpipe.errors import FlashPipeError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class StagePlan:
    modules: tuple[str, ...]
    replicas: int = 1
    seconds: float | None = None  # per micro-batch; None where nothing was timed
    peak_bytes: int | None = None  # None where memory was not predicted


@dataclass(frozen=True)
class Plan:
    stages: tuple[StagePlan, ...]
    step_seconds: float | None = None  # an estimate, without transfers and the optimizer

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n", "utf-8")

    @classmethod
    def load(cls, path: Path) -> "Plan":
        try:
            stored = json.loads(path.read_text("utf-8-sig"))
            version = stored["format_version"]
            if version == FORMAT_VERSION:
                stages = (StagePlan(**{**stage, "modules": tuple(stage["modules"])}) for stage in stored["stages"])
                return cls(tuple(stages), stored["step_seconds"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise FlashPipeError(f"{path} is not a plan file: {cause}. Use the plan.json of an earlier run.") from error
        raise FlashPipeError(
            f"{path} has format_version {version}, but this release reads {FORMAT_VERSION}. Upgrade hf_flashpipe."
        )


def estimate_step_seconds(stage_seconds: list[float], microbatches: int) -> float:
    """One micro-batch crosses every stage; the others follow at the pace of the slowest."""
    return sum(stage_seconds) + (microbatches - 1) * max(stage_seconds)
