"""What a pipeline needs from a model of any kind, once it is cut."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from hf_flashpipe.distributed.network import Network
from hf_flashpipe.planner.costs import Recomputation
from hf_flashpipe.runtime.activations import Activation, Exports
from hf_flashpipe.runtime.batch import Batch
from hf_flashpipe.runtime.layers.linear import WeightGradientRouter
from hf_flashpipe.runtime.sharing import Sharing

_own_part_only = contextvars.ContextVar("own part only", default=False)


class OnAnotherStage(nn.Module):
    """Takes the place of a module that this rank doesn't run."""

    remote_state: Callable[[], Mapping[str, Tensor]] | None = None  # that module's state dict, as handles

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden_states

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.remote_state is not None and not _own_part_only.get():
            destination.update({prefix + name: handle for name, handle in self.remote_state().items()})

    def _load_from_state_dict(self, *_: Any) -> None:
        """The rank that runs the module loads its part of a whole state dict."""


@contextlib.contextmanager
def own_part_only() -> Iterator[None]:
    """Inside, a stage's `state_dict` leaves out the other stages."""
    token = _own_part_only.set(True)
    try:
        yield
    finally:
        _own_part_only.reset(token)


def is_own_part_only() -> bool:
    return _own_part_only.get()


def count_change(model: nn.Module) -> None:
    """Note an update of a stage, or new adapters. A rank that reads from another waits until both have had as many."""
    if "flashpipe_changes" in vars(model):
        vars(model)["flashpipe_changes"] += 1


def changes_of(model: nn.Module) -> int:
    return int(vars(model).setdefault("flashpipe_changes", 0))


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
    """What it takes to turn the batches of a step into its micro-batches."""

    network: Network
    sharing: Sharing
    count: Callable[[int, int | None], int]  # of micro-batches, for so many documents and tokens, or rows and None
    slice_tokens: Callable[[Sequence[int]], int | None]  # for documents of these lengths; None keeps them whole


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


class ExportingChunk(Chunk, Protocol):
    def export(self, microbatch: Any, activation: Any, recomputation: Recomputation) -> tuple[Activation, Exports]:
        """As `forward`, for a batch that has no objective. The last chunk's output is one of its exports."""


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
