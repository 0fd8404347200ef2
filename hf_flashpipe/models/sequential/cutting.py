"""Any `nn.Sequential` as a pipeline. It is cut between its children, and its micro-batches are runs of rows."""

import copy
import functools
import itertools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.distributed.ranks import draw_seed
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.sequential.batch_norm import BatchStatistics
from hf_flashpipe.models.sequential.chunk import LossFunction, Rows, SequentialChunk, child_names
from hf_flashpipe.models.sequential.objective import RowMean, find_denominators
from hf_flashpipe.runtime.activations import differentiable, tensors_of
from hf_flashpipe.runtime.batch import Batch
from hf_flashpipe.runtime.cut_model import BatchSplitter, OnAnotherStage, remove_modules


class CutSequential:
    """`chunks` gives the children of each chunk that this rank runs, by the chunk's number."""

    def __init__(
        self, model: nn.Sequential, chunks: Mapping[int, Sequence[str]], loss_fn: LossFunction, device: torch.device
    ) -> None:
        self.model = model
        self.tied_parameters = list[nn.Parameter]()
        self.can_sync_rows_sparsely = False
        self.arguments = ("input", "labels")
        self._loss_fn = loss_fn
        self._device = device
        self._shapes = functools.lru_cache(functools.partial(shapes_between_children, without_weights(model)))
        self.chunks = {number: SequentialChunk(model, names, device) for number, names in chunks.items()}
        held = {name for names in chunks.values() for name in names}
        remove_modules(model, {name: OnAnotherStage() for name in child_names(model) if name not in held})

    def sync_model_changes(self) -> None:
        """No child depends on another's settings."""

    def split(self, inputs: dict[str, Any], splitter: BatchSplitter) -> Batch:
        """Each pipeline keeps its own rows, as they may be too large to pass around."""
        rows, targets = _rows_and_targets(inputs)
        checksum = zlib.crc32(targets.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
        shares = splitter.sharing.gather((len(rows), checksum))
        lanes, sizes = len(shares), [size for size, _ in shares]
        turns = splitter.count(min(sizes) * lanes, None) // lanes

        microbatches: list[Rows | None] = [None] * (turns * lanes)
        statistics = BatchStatistics()
        microbatches[splitter.network.replica % lanes :: lanes] = [
            Rows(part, wanted, len(part) / sum(sizes), self._shapes(part.shape, part.dtype), statistics)
            for part, wanted in zip(rows.tensor_split(turns), targets.tensor_split(turns), strict=True)
        ]
        finish = functools.partial(self._update_running_statistics, statistics, splitter)
        seed = draw_seed() if self.model.training else None
        objective = self._objective(rows, targets, splitter)
        return Batch(microbatches, objective, zlib.crc32(repr(shares).encode()), seed, on_finish=finish)

    def _objective(self, rows: Tensor, targets: Tensor, splitter: BatchSplitter) -> RowMean:
        if all(chunk.head is None for chunk in self.chunks.values()):
            return RowMean(self._loss_fn)
        like = self._shapes(rows.shape, rows.dtype)[""]
        stand_in = torch.tensor(0.5, dtype=like.dtype, device=self._device).expand(like.shape)  # a valid probability
        by_pipeline = splitter.sharing.gather(find_denominators(self._loss_fn, stand_in, targets.to(self._device)))
        return RowMean(self._loss_fn, list(map(sum, zip(*by_pipeline, strict=True))))

    def _update_running_statistics(self, statistics: BatchStatistics, splitter: BatchSplitter) -> None:
        for chunk in self.chunks.values():
            for norm in chunk.norms:
                statistics.update(norm, splitter.network.sum_over_replicas)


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
def shapes_between_children(skeleton: nn.Sequential, shape: torch.Size, dtype: torch.dtype) -> dict[str, Any]:
    hidden: Any = torch.empty(shape, dtype=dtype, device="meta")
    entering = {}
    for name in child_names(skeleton):
        entering[name] = hidden
        given = tuple(tensors_of(hidden)[0].shape)
        try:
            hidden = skeleton.get_submodule(name)(hidden)
        except (RuntimeError, NotImplementedError) as error:
            raise FlashPipeError(
                f"Can't find the output shape of the child {name} for an input of {given}: {error}. "
                "Check the input's shape. A child must also run on the meta device, so it can't branch on values."
            ) from error
        parts = hidden if type(hidden) is tuple else (hidden,)
        if not (all(isinstance(part, Tensor) for part in parts) and differentiable(parts)):
            raise FlashPipeError(
                f"The child {name} returns neither a floating-point tensor nor a flat tuple of tensors with one, so "
                "its result can't cross a cut. Put it and the next child into one nested nn.Sequential."
            )
    if not isinstance(hidden, Tensor):
        raise FlashPipeError("The last child returns a tuple, but the loss takes one tensor. Pick it in a child.")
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
