"""Which ranks bring a batch to a step, and what loss each gets back.

A step runs the batches of all, and its gradient is the mean of theirs. The two meanings of a batch differ only here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from hf_flashpipe.distributed.network import Network
from hf_flashpipe.distributed.ranks import gather_objects, gather_objects_on, own_rank


class Sharing(Protocol):
    @property
    def index(self) -> int:
        """The place of this rank's batch among the step's."""

    def index_of(self, rank: int) -> int:
        """As `index`, for any rank."""

    @property
    def gives_own_loss(self) -> bool:
        """Whether a rank gets the loss of its own batch, and not the step's."""

    def gather(self, value: Any) -> list[Any]:
        """Collective. One value for each batch."""

    def gather_on_first_stage(self, value: Any, network: Network) -> list[Any] | None:
        """As `gather`, for something large that no other stage needs. Those get None."""

    def divisors(self, counts: Tensor, given: Sequence[float | None]) -> Tensor:
        """What each batch's summed loss is divided by, from its count of labels and its `num_items_in_batch`."""


class BatchPerProcess:
    """As under DDP: every rank has a batch and a loss of its own."""

    gives_own_loss = True

    @property
    def index(self) -> int:
        return own_rank()

    def index_of(self, rank: int) -> int:
        return rank

    def gather(self, value: Any) -> list[Any]:
        return gather_objects(value)

    def gather_on_first_stage(self, value: Any, network: Network) -> list[Any] | None:
        return gather_objects_on(network.placement.ranks(0), value)

    def divisors(self, counts: Tensor, given: Sequence[float | None]) -> Tensor:
        return torch.tensor(
            [own if count is None else count for own, count in zip(counts, given, strict=True)]
        ).double()


@dataclass(frozen=True)
class BatchPerPipeline:
    """As in our own classes: the stages of a pipeline bring the same batch, and all ranks get the step's loss."""

    network: Network
    pipelines: int

    gives_own_loss = False

    @property
    def index(self) -> int:
        return self.index_of(own_rank())

    def index_of(self, rank: int) -> int:
        return rank % self.pipelines

    def gather(self, value: Any) -> list[Any]:
        return self.network.gather_over_replicas(value) if self.pipelines > 1 else [value]

    def gather_on_first_stage(self, value: Any, network: Network) -> list[Any] | None:
        return self.gather(value) if 0 in network.own_chunks else None

    def divisors(self, counts: Tensor, given: Sequence[float | None]) -> Tensor:
        """Equal shares of the total, so that the mean over the batches is the mean over all their tokens."""
        total = float(counts.sum()) if given[0] is None else given[0]
        return torch.full_like(counts, total / len(counts))
