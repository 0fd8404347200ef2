"""What a pipeline needs from a model of any kind, once it is cut."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from hf_flashpipe.distributed.network import Network
from hf_flashpipe.distributed.ranks import gather_objects, own_rank
from hf_flashpipe.planner.costs import Recomputation
from hf_flashpipe.runtime.activations import Activation
from hf_flashpipe.runtime.batch import Batch
from hf_flashpipe.runtime.layers.linear import WeightGradientRouter


class OnAnotherStage(nn.Module):
    """Takes the place of a module that this rank doesn't run."""

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden_states


def remove_modules(model: nn.Module, placeholders: Mapping[str, OnAnotherStage]) -> None:
    whole = set(model.parameters())
    for name, placeholder in placeholders.items():
        model.set_submodule(name, placeholder)
    for parameter in whole - set(model.parameters()):
        vars(parameter)["flashpipe_on_another_stage"] = True


def is_on_another_stage(parameter: Tensor) -> bool:
    """Whether a cut removed this parameter from its model."""
    return getattr(parameter, "flashpipe_on_another_stage", False)


@dataclass(frozen=True)
class BatchSplitter:
    """What it takes to turn the batches of all pipelines into one step's micro-batches."""

    network: Network
    pipelines: int  # each is given a batch of its own
    count: Callable[[int, int | None], int]  # of micro-batches, for so many documents and tokens, or rows and None
    as_ddp: bool = False  # every rank gives a batch, and gets that batch's loss

    @property
    def index(self) -> int:
        """Of this rank's batch among the step's."""
        return own_rank() if self.as_ddp else self.network.replica * (self.pipelines > 1)

    def gather(self, value: Any) -> list[Any]:
        if self.as_ddp:
            return gather_objects(value)
        return self.network.gather_over_replicas(value) if self.pipelines > 1 else [value]


class Chunk(Protocol):
    """A run of layers, as the executor and the profiler use it."""

    @property
    def head(self) -> nn.Module | None:
        """What the objective applies to the output. Only the last chunk has one."""

    def parameters(self) -> Sequence[Tensor]:
        """Those that `forward` uses, in the model's order."""

    def head_parameters(self) -> Sequence[Tensor]:
        """Those that only the head uses. Their gradients are complete before the last backward starts."""

    def empty_input(self, microbatch: Any) -> Activation:
        """A buffer for what enters the chunk. Every rank knows the micro-batch, so no shape is sent."""

    def empty_output(self, microbatch: Any) -> Activation:
        """A buffer for the gradient of what leaves it."""

    def forward(self, microbatch: Any, activation: Any, recomputation: Recomputation) -> Activation:
        """Run the layers. `activation` has the form of `empty_input`, or is None for the first chunk."""

    def compile_layers(self, router: WeightGradientRouter | None = None, /, **options: Any) -> None:
        """Takes `torch.compile`'s keywords. With a `router`, weight gradients still go through that."""


class CutModel(Protocol):
    """This rank's part of a model. Its methods are collective."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def arguments(self) -> Sequence[str]:
        """The names of those that a call of the model takes, in order."""

    @property
    def chunks(self) -> Mapping[int, Chunk]: ...

    @property
    def tied_parameters(self) -> list[nn.Parameter]:
        """Those that both the first and the last stage hold, if this rank runs one of the two but not the other."""

    @property
    def can_sync_rows_sparsely(self) -> bool:
        """Whether the tied parameter is a table, of which each batch says what rows it looks up."""

    def sync_model_changes(self) -> None:
        """Agree on what the user may have changed since the cut."""

    def split(self, inputs: dict[str, Any], splitter: BatchSplitter) -> Batch:
        """`inputs` are the keywords of a call of the model."""
