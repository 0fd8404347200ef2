"""A plan, as users keep it in a file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import StrictBool, StrictInt

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.planner.stored import IF_USED, read_record, to_json
from hf_flashpipe.schedules.catalogue import SCHEDULES
from hf_flashpipe.validation import Amount, Count, Record, Size, one_of

RECOMPUTE_MODES = ("auto", "none", "selective", "layer", "stage")


@dataclass(frozen=True)
class Memory(Record):
    """What a rank holds at its peak, in bytes."""

    weights: Size
    gradients: Size
    optimizer: Size
    stashed: Size  # older weight versions
    activations: Size
    working: Size  # the loss, the layer that is running, and buffers
    casts: Size = field(default=0, metadata=IF_USED)  # the weights in the dtype of the arithmetic, where they are kept

    @property
    def total(self) -> int:
        lasting = self.weights + self.gradients + self.optimizer + self.stashed
        return lasting + self.activations + self.working + self.casts


@dataclass(frozen=True)
class StagePlan(Record):
    modules: tuple[str, ...]
    replicas: Count = 1
    seconds: Amount | None = None  # per micro-batch; None where nothing was timed
    peak_bytes: Size | None = None  # of the rank that holds it; None where memory was not predicted
    recomputed_layers: Size | None = None  # None: left to each batch
    memory: Memory | None = None
    device_bytes: Size | None = None
    selective_layers: Size = field(default=0, metadata=IF_USED)  # after the `recomputed_layers`
    # The most weight gradients that its rank puts off, where memory allows fewer than the schedule would like.
    most_deferred: Size | None = field(default=None, metadata={"exclude_if": lambda most: most is None})
    # Whether it keeps only a slice's input, though `Plan.recompute` doesn't ask for that.
    recomputes_stage: StrictBool = field(default=False, metadata=IF_USED)

    def __post_init__(self) -> None:
        if not self.modules:
            raise FlashPipeError("modules is empty, but a stage needs at least one.")


@dataclass(frozen=True)
class Baseline(Record):
    """Another way to run the same step."""

    stages: Size
    recompute: str
    step_seconds: Amount
    bubble: Amount
    fits: StrictBool


@dataclass(frozen=True)
class Traffic(Record):
    """The bytes that all ranks together send in a step."""

    pipeline: Size
    ddp: Size
    fsdp: Size


@dataclass(frozen=True)
class OtherBatch(Record):
    """The micro-batches of a batch whose size differs from the workload's. Both sizes count doublings."""

    more_documents: StrictInt
    longer_documents: StrictInt
    num_microbatches: Count


@dataclass(frozen=True)
class OtherSlices(Record):
    """The slices of a batch that has as many tokens as so many of its longest document. Both sizes are rounded."""

    documents: Count
    longest_document: Count
    slice_tokens: Count | None


@dataclass(frozen=True)
class Plan(Record):
    """How a model is cut and run, and what to expect of that. docs/plan-files.md describes each field."""

    stages: tuple[StagePlan, ...]  # by chunk
    step_seconds: Amount | None = None
    schedule: Annotated[str, one_of(*SCHEDULES)] | None = None
    num_microbatches: Count | None = None  # per batch
    batches: Count = 1  # per step: one for each pipeline of equal replicas, or one that all ranks share
    recompute: Annotated[str, one_of(*RECOMPUTE_MODES)] = "auto"
    bubble: Amount | None = None
    basis: str | None = None  # where its times come from
    workload: Workload | None = None
    hidden_size: Size | None = None  # these two tell its model from another of the same depth
    vocab_size: Size | None = None
    even_split: Baseline | None = None
    data_parallel: Baseline | None = None
    traffic: Traffic | None = None
    other_batches: tuple[OtherBatch, ...] = field(default=(), metadata=IF_USED)  # that the run came upon
    slice_tokens: Count | None = field(default=None, metadata=IF_USED)  # None: documents stay whole
    other_slices: tuple[OtherSlices, ...] = field(default=(), metadata=IF_USED)

    def __post_init__(self) -> None:
        if not self.stages:
            raise FlashPipeError("stages is empty, but a plan needs at least one.")
        if self.batches > 1 and {stage.replicas for stage in self.stages} != {self.batches}:
            raise FlashPipeError(f"batches is {self.batches}, but must be 1 or every stage's replicas.")

    def save(self, path: Path) -> None:
        path.write_text(to_json(self), "utf-8")

    @classmethod
    def load(cls, path: Path) -> "Plan":
        return read_record(cls, path, "plan")
