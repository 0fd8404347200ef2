"""Any `nn.Sequential` as a pipeline. It is cut between its children, and its micro-batches are runs of rows."""

import copy
import functools
import itertools
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.runtime import batch_norm
from hf_flashpipe.runtime.batch_norm import BatchStatistics
from hf_flashpipe.runtime.cut_model import Dealer, remove_modules
from hf_flashpipe.runtime.ranks import draw_seed
from hf_flashpipe.runtime.recompute import checkpointed, selectively_checkpointed
from hf_flashpipe.runtime.runner import Batch

LossFunction = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Rows:
    inputs: Tensor
    targets: Tensor
    loss_weight: float  # their share of the step's rows
    entering: Mapping[str, Tensor]  # on the meta device: what each child takes, and under "" what the last returns
    statistics: BatchStatistics


class SequentialStage:
    def __init__(self, model: nn.Sequential, names: Sequence[str], loss_fn: LossFunction, device: torch.device) -> None:
        every = [*child_names(model), ""]
        self._first, self._next = names[0], every[every.index(names[-1]) + 1]
        self.is_last = not self._next
        self.layers = nn.ModuleList(model.get_submodule(name) for name in names)
        self.autocast_dtype: torch.dtype | None = None
        self.recomputed_layers = self.selective_layers = 0
        self._loss_fn, self._device, self._statistics = loss_fn, device, BatchStatistics()
        self.norms = [m for m in self.layers.modules() if isinstance(m, batch_norm.KINDS) and m.track_running_stats]
        for norm in self.norms:
            vars(norm)["forward"] = functools.partial(self._normalise, norm, norm.forward)

    def compile_layers(self, **options: Any) -> None:
        raise FlashPipeError(
            "torch.compile (dynamo_backend) is on, but can't be used on a cut nn.Sequential. Turn it off."
        )

    def parameters(self) -> list[nn.Parameter]:
        return list(self.layers.parameters())

    def loss_parameters(self) -> list[nn.Parameter]:
        return []

    def empty_input(self, rows: Rows) -> Tensor:
        return self._empty(rows.entering[self._first])

    def empty_output(self, rows: Rows) -> Tensor:
        return self._empty(rows.entering[self._next])

    def forward(self, rows: Rows, activation: Tensor | None) -> Tensor:
        hidden, self._statistics = rows.inputs.to(self._device) if activation is None else activation, rows.statistics
        with self._autocast():
            for index, layer in enumerate(self.layers):
                # A layer may work in place, so it gets a copy of an input that is kept.
                if index < self.recomputed_layers + self.selective_layers and torch.is_grad_enabled():
                    run = checkpointed if index < self.recomputed_layers else selectively_checkpointed
                    hidden = run(lambda layer, kept: layer(kept.clone()), layer, hidden)
                else:
                    hidden = layer(hidden if index else hidden.clone())
        return hidden if self.is_last else hidden.to(rows.entering[self._next].dtype)

    def loss(self, rows: Rows, output: Tensor) -> tuple[Tensor, Tensor | None]:
        output = output.detach().requires_grad_(torch.is_grad_enabled())
        with self._autocast():
            loss = self._loss_fn(output, rows.targets.to(self._device)) * rows.loss_weight
        return loss.detach(), torch.autograd.grad(loss, output)[0] if output.requires_grad else None

    def _empty(self, like: Tensor) -> Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device=self._device)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None)

    def _normalise(self, norm: nn.Module, stock: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        return self._statistics.normalise(norm, input) if norm.training else stock(input)


class CutSequential:
    """`stages` gives the children of each stage that this rank runs, by the stage's number."""

    def __init__(
        self, model: nn.Sequential, stages: Mapping[int, Sequence[str]], loss_fn: LossFunction, device: torch.device
    ) -> None:
        self.model, self.tied_parameters = model, list[nn.Parameter]()
        self._shapes = functools.lru_cache(functools.partial(shapes_between_children, without_weights(model)))
        self.stages = {number: SequentialStage(model, names, loss_fn, device) for number, names in stages.items()}
        held = {name for names in stages.values() for name in names}
        remove_modules(model, [name for name in child_names(model) if name not in held])

    def settle(self) -> None:
        """No child depends on another's settings."""

    def deal(self, inputs: dict[str, Any], dealer: Dealer) -> Batch:
        """Each pipeline keeps its own rows, as they may be too large to pass around."""
        rows, targets = _rows_and_targets(inputs)
        checksum = zlib.crc32(targets.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
        shares = dealer.gather((len(rows), checksum))
        lanes, sizes = dealer.pipelines, [size for size, _ in shares]
        turns = dealer.count(min(sizes) * lanes, None) // lanes

        microbatches: list[Rows | None] = [None] * (turns * lanes)
        statistics = BatchStatistics()
        microbatches[dealer.network.replica % lanes :: lanes] = [
            Rows(part, wanted, len(part) / sum(sizes), self._shapes(part.shape, part.dtype), statistics)
            for part, wanted in zip(rows.tensor_split(turns), targets.tensor_split(turns), strict=True)
        ]
        finish = functools.partial(self._update_running_statistics, statistics, dealer)
        seed = draw_seed() if self.model.training else None
        return Batch(microbatches, zlib.crc32(repr(shares).encode()), seed, on_finish=finish)

    def _update_running_statistics(self, statistics: BatchStatistics, dealer: Dealer) -> None:
        for stage in self.stages.values():
            for norm in stage.norms:
                statistics.update(norm, dealer.network.sum_over_replicas)


def child_names(model: nn.Sequential) -> list[str]:
    """`named_children` would leave out a module that appears twice, such as a shared ReLU."""
    return [name for name, _ in model.named_modules(remove_duplicate=False) if name and "." not in name]


def check_sequential(model: nn.Sequential) -> None:
    if type(model).forward is not nn.Sequential.forward:
        raise FlashPipeError(
            f"{type(model).__name__} has a forward of its own, so it can't be cut between its children. "
            "Pass a plain nn.Sequential."
        )
    owners: dict[Tensor, str] = {}
    for name in child_names(model):
        child = model.get_submodule(name)
        for tensor in itertools.chain(child.parameters(), child.buffers()):
            if owners.setdefault(tensor, name) != name:
                raise FlashPipeError(
                    f"The children {owners[tensor]} and {name} share a weight, so they can't go to different stages. "
                    "Put them, and those between, into one nested nn.Sequential."
                )


def without_weights(model: nn.Sequential) -> nn.Sequential:
    """A copy on the meta device, which tells every rank the shapes at every cut."""
    stand_ins: dict[int, Any] = {id(buffer): buffer.to("meta") for buffer in model.buffers()}
    stand_ins |= {id(p): nn.Parameter(p.to("meta"), requires_grad=False) for p in model.parameters()}
    return copy.deepcopy(model, stand_ins).eval()


@torch.no_grad()
def shapes_between_children(skeleton: nn.Sequential, shape: torch.Size, dtype: torch.dtype) -> dict[str, Tensor]:
    hidden, entering = torch.empty(shape, dtype=dtype, device="meta"), {}
    for name in child_names(skeleton):
        entering[name] = hidden
        try:
            hidden = skeleton.get_submodule(name)(hidden)
        except (RuntimeError, NotImplementedError) as error:
            raise FlashPipeError(
                f"Can't find the output shape of the child {name} for an input of {tuple(hidden.shape)}: {error}. "
                "Check the input's shape. A child must also run on the meta device, so it can't branch on values."
            ) from error
        if not (isinstance(hidden, Tensor) and hidden.is_floating_point()):
            raise FlashPipeError(
                f"The child {name} doesn't return one floating-point tensor, which is all that can cross a cut. "
                "Put it and the next child into one nested nn.Sequential."
            )
    return {**entering, "": hidden}


def _rows_and_targets(inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    rows, targets = inputs.get("input"), inputs.get("labels")
    if len(inputs) != 2 or not all(isinstance(tensor, Tensor) and tensor.ndim for tensor in (rows, targets)):
        raise FlashPipeError("A cut nn.Sequential returns the loss alone. Call it as model(input, labels).loss.")
    assert rows is not None and targets is not None
    if len(rows) != len(targets) or not len(rows):
        raise FlashPipeError(
            f"The input has {len(rows)} rows and labels {len(targets)}. Give one or more of each, as many."
        )
    return rows.detach(), targets
