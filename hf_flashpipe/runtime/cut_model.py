"""What a pipeline needs from a model of any kind, once it is cut."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from hf_flashpipe.runtime.network import Network
from hf_flashpipe.runtime.runner import Batch
from hf_flashpipe.runtime.stage import Stage


class OnAnotherStage(nn.Module):
    """Takes the place of a module that this rank doesn't run."""

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden


def remove_modules(model: nn.Module, names: Sequence[str]) -> None:
    whole = set(model.parameters())
    for name in names:
        model.set_submodule(name, OnAnotherStage())
    for parameter in whole - set(model.parameters()):
        vars(parameter)["flashpipe_on_another_stage"] = True


def is_on_another_stage(parameter: Tensor) -> bool:
    """Whether a cut removed this parameter from its model."""
    return getattr(parameter, "flashpipe_on_another_stage", False)


class LayeredStage(Stage[Any], Protocol):
    autocast_dtype: torch.dtype | None
    recomputed_layers: int  # so many of its layers, from the first, are checkpointed
    selective_layers: int  # and so many after those keep only the results of their products and attention

    def compile_layers(self, **options: Any) -> None:
        """Takes `torch.compile`'s keywords."""


@dataclass(frozen=True)
class Dealer:
    """What it takes to turn the batches of all pipelines into one step's micro-batches."""

    network: Network
    pipelines: int  # each is given a batch of its own
    count: Callable[[int, int | None], int]  # of micro-batches, for so many documents and tokens, or rows and None

    def gather(self, value: Any) -> list[Any]:
        return self.network.gather_over_replicas(value) if self.pipelines > 1 else [value]


class CutModel(Protocol):
    """This rank's part of a model. Its methods are collective."""

    @property
    def model(self) -> Any: ...

    @property
    def stages(self) -> Mapping[int, LayeredStage]: ...

    @property
    def tied_parameters(self) -> list[nn.Parameter]:
        """Those that both the first and the last stage hold, if this rank runs one of the two but not the other."""

    def settle(self) -> None:
        """Agree on what the user may have changed since the cut."""

    def deal(self, inputs: dict[str, Any], dealer: Dealer) -> Batch:
        """`inputs` are the keywords of a call of the model."""
