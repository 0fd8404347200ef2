"""What travels through the pipeline with a step's data."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from hf_flashpipe.planner.costs import Recomputation


@dataclass(frozen=True)
class StepOptions:
    """How one batch is run. Without a flush, batches with different options are in flight together."""

    recomputed: Sequence[Recomputation] = ()  # by chunk
    recompute_stages: bool = False  # keep only a chunk's input until its backward
    keep_casts: bool = False  # cast each weight to the dtype of the arithmetic once a step
    autocast_dtype: torch.dtype | None = None
    most_deferred: int | None = None  # the weight gradients that this rank has room to put off

    def autocast(self, device: torch.device) -> torch.autocast:
        """Its cache would last until the step ends, and hold a copy of each micro-batch's input."""
        enabled = self.autocast_dtype is not None
        return torch.autocast(device.type, self.autocast_dtype, enabled=enabled, cache_enabled=False)


class Score(NamedTuple):
    loss: Tensor  # a micro-batch's share of the step's
    gradient: Tensor | None  # by the last chunk's output; None without gradients


class Objective(Protocol):
    def score(self, head: nn.Module, output: Tensor, microbatch: Any, autocast: torch.autocast) -> Score:
        """It adds to the gradients of `head` itself. `autocast` is for its forward, and must not reach its backward."""


class SliceObjective(Objective, Protocol):
    def preview(self, head: nn.Module, output: Tensor, microbatch: Any, autocast: torch.autocast) -> None:
        """At the end of a slice's forward. In training it is scored only when all of its chain has come."""


class Unscored:
    """The objective of a pass that is run for its auxiliary loss alone."""

    def score(self, head: nn.Module, output: Tensor, microbatch: Any, autocast: torch.autocast) -> Score:
        return Score(output.new_zeros(()), None)

    def preview(self, head: nn.Module, output: Tensor, microbatch: Any, autocast: torch.autocast) -> None:
        """It has no use for slices either."""


class AuxiliaryLoss(Protocol):
    """It arises in any chunk, and depends on the whole batch. So a pass without gradients must come first."""

    coefficient: float  # if it is 0, the loss is only measured, which needs no such pass
    value: Tensor  # before its coefficient, once it is settled

    def settle(self, device: torch.device) -> Tensor:
        """Collective, after that pass. Returns its part of the loss, whose gradient the chunks give from then on."""


@dataclass(frozen=True)
class Batch:
    microbatches: Sequence[Any]
    objective: Objective | None  # None if the caller gets the outputs, and computes a loss from them
    fingerprint: int = 0  # of the data, which must be the same on all ranks
    seed: int | None = None  # of its dropout
    tokens: int = 0
    looked_up: Mapping[Tensor, Tensor] = field(default_factory=dict)  # the rows of an embedding that it uses
    unused: Collection[Tensor] = ()  # weights that get no gradient from it, though replicas would sum zeros for them
    has_a_mean: bool = True  # without a label its loss is undefined, though its gradient is 0
    auxiliary_loss: AuxiliaryLoss | None = None
    on_finish: Callable[[], None] = lambda: None  # called once all its passes have run on this rank
    # Collective, after a flush. From the step's loss and its auxiliary loss to the fields of the model's output.
    conclude: Callable[[Tensor, Tensor | None], dict[str, Any]] | None = None
    # The same batch and loss, but the gradient of each process's or pipeline's part is multiplied by its factor.
    scaled: Callable[[Sequence[float]], "Batch"] | None = None
    chains: tuple[int, ...] = ()  # as `Placement.chains`
    options: StepOptions = field(default_factory=StepOptions)
