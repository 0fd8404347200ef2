"""A plan: what each stage holds, and what to expect of it. Users keep it as a file."""

from dataclasses import dataclass, field
from pathlib import Path

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.planner.stored import IF_USED, read_record, require_positive, to_json
from hf_flashpipe.schedules.catalogue import SCHEDULES

RECOMPUTE_MODES = ("auto", "none", "selective", "layer", "stage")


@dataclass(frozen=True)
class Memory:
    """What a rank holds at its peak, in bytes."""

    weights: int
    gradients: int
    optimizer: int
    stashed: int  # older weight versions
    activations: int
    working: int  # the loss, the layer that is running, and buffers
    casts: int = field(default=0, metadata=IF_USED)  # the weights in the dtype of the arithmetic, where they are kept

    @property
    def total(self) -> int:
        lasting = self.weights + self.gradients + self.optimizer + self.stashed
        return lasting + self.activations + self.working + self.casts


@dataclass(frozen=True)
class StagePlan:
    modules: tuple[str, ...]
    replicas: int = 1
    seconds: float | None = None  # per micro-batch; None where nothing was timed
    peak_bytes: int | None = None  # of the rank that holds it; None where memory was not predicted
    recomputed_layers: int | None = None  # None: left to each batch
    memory: Memory | None = None
    device_bytes: int | None = None
    selective_layers: int = field(default=0, metadata=IF_USED)  # after the `recomputed_layers`

    def __post_init__(self) -> None:
        require_positive(self, "replicas")
        if not self.modules:
            raise FlashPipeError("modules is empty, but a stage needs at least one.")


@dataclass(frozen=True)
class Baseline:
    """Another way to run the same step."""

    stages: int
    recompute: str
    step_seconds: float
    bubble: float
    fits: bool


@dataclass(frozen=True)
class Traffic:
    """The bytes that all ranks together send in a step."""

    pipeline: int
    ddp: int
    fsdp: int


@dataclass(frozen=True)
class Plan:
    stages: tuple[StagePlan, ...]
    step_seconds: float | None = None
    schedule: str | None = None
    num_microbatches: int | None = None  # per batch
    batches: int = 1  # per step: one for each pipeline of equal replicas, or one that all ranks share
    recompute: str = "auto"
    bubble: float | None = None
    basis: str | None = None  # where its times come from
    workload: Workload | None = None
    hidden_size: int | None = None  # these two tell its model from another of the same depth
    vocab_size: int | None = None
    even_split: Baseline | None = None
    data_parallel: Baseline | None = None
    traffic: Traffic | None = None

    def __post_init__(self) -> None:
        require_positive(self, "num_microbatches", "batches")
        if not self.stages:
            raise FlashPipeError("stages is empty, but a plan needs at least one.")
        if self.schedule is not None and self.schedule not in SCHEDULES:
            raise FlashPipeError(f"schedule is {self.schedule!r}, but must be one of: {', '.join(SCHEDULES)}.")
        if self.recompute not in RECOMPUTE_MODES:
            raise FlashPipeError(f"recompute is {self.recompute!r}, but must be one of: {', '.join(RECOMPUTE_MODES)}.")
        if self.batches > 1 and {stage.replicas for stage in self.stages} != {self.batches}:
            raise FlashPipeError(f"batches is {self.batches}, but must be 1 or every stage's replicas.")

    def save(self, path: Path) -> None:
        path.write_text(to_json(self), "utf-8")

    @classmethod
    def load(cls, path: Path) -> "Plan":
        return read_record(cls, path, "plan")
