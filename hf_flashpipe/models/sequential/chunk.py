"""Runs some children of an `nn.Sequential`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.sequential import batch_norm
from hf_flashpipe.models.sequential.batch_norm import BatchStatistics
from hf_flashpipe.planner.costs import Recomputation
from hf_flashpipe.runtime.activations import Activation, map_tensors, tensors_of
from hf_flashpipe.runtime.layers.linear import WeightGradientRouter
from hf_flashpipe.runtime.layers.patching import wrap_forward
from hf_flashpipe.runtime.layers.recompute import recomputed, selectively_recomputed

LossFunction = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Rows:
    inputs: Activation
    targets: Tensor
    loss_weight: float  # their share of the step's rows
    entering: Mapping[str, Activation]  # on the meta device: what each child takes, and under "" what the last returns
    statistics: BatchStatistics


class SequentialChunk:
    def __init__(self, model: nn.Sequential, names: Sequence[str], device: torch.device) -> None:
        every = [*child_names(model), ""]
        self._first = names[0]
        self._next = every[every.index(names[-1]) + 1]
        self.head = None if self._next else nn.Identity()
        self.layers = nn.ModuleList(model.get_submodule(name) for name in names)
        self._device = device
        self._statistics = BatchStatistics()
        self.norms = [m for m in self.layers.modules() if isinstance(m, batch_norm.KINDS) and m.track_running_stats]
        for norm in self.norms:
            wrap_forward(norm, self._normalise)

    def compile_layers(self, router: WeightGradientRouter | None = None, /, **options: Any) -> None:
        raise FlashPipeError(
            "torch.compile (dynamo_backend) is on, but can't be used on a cut nn.Sequential. Turn it off."
        )

    def parameters(self) -> list[nn.Parameter]:
        return list(self.layers.parameters())

    def head_parameters(self) -> list[nn.Parameter]:
        return []

    def empty_input(self, rows: Rows) -> Activation:
        return self._empty(rows.entering[self._first])

    def empty_output(self, rows: Rows) -> Activation:
        return self._empty(rows.entering[self._next])

    def forward(self, rows: Rows, activation: Activation | None, recomputation: Recomputation) -> Activation:
        hidden = map_tensors(lambda tensor: tensor.to(self._device), rows.inputs) if activation is None else activation
        self._statistics = rows.statistics
        for index, layer in enumerate(self.layers):
            # A layer may work in place, so it gets a copy of an input that is kept.
            if index < sum(recomputation) and torch.is_grad_enabled():
                run = recomputed if index < recomputation.layers else selectively_recomputed
                hidden = run(lambda layer, kept: layer(map_tensors(Tensor.clone, kept)), layer, hidden)
            else:
                hidden = layer(hidden if index else map_tensors(Tensor.clone, hidden))
        if not self._next:
            return hidden
        dtypes = (like.dtype for like in tensors_of(rows.entering[self._next]))  # which autocast may have changed
        return map_tensors(lambda tensor: tensor.to(next(dtypes)), hidden)

    def _empty(self, like: Activation) -> Activation:
        return map_tensors(lambda one: torch.empty(one.shape, dtype=one.dtype, device=self._device), like)

    def _normalise(self, norm: nn.Module, stock: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        return self._statistics.normalise(norm, input) if norm.training else stock(input)


def child_names(model: nn.Sequential) -> list[str]:
    """`named_children` would leave out a module that appears twice, such as a shared ReLU."""
    return [name for name, _ in model.named_modules(remove_duplicate=False) if name and "." not in name]
