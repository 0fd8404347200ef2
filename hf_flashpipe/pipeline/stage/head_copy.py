"""Gives the stages that lack the head a copy of it, so that each process can compute logits."""

import copy
import io
import pickle
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hf_flashpipe.distributed.ranks import failing_together, gather_objects, own_rank
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import Family
from hf_flashpipe.models.placeholders import HeadElsewhere
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.runtime.layers.patching import unwrap_forwards
from hf_flashpipe.torch_private import become

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Weight(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    is_trained: bool
    checksum: int


class HeadCopy:
    """The copy is no child of the stage, so `parameters()` and checkpoints leave it out. All ranks call each method."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        # Both by the weight's name in the model, where a tied one has the embedding's.
        self._sent: dict[str, _Weight] = {}
        self._copies: dict[str, Tensor] = {}  # the same objects for good, as the user may refer to them
        self._is_in_use = False

    @torch.inference_mode(False)
    def refresh(self) -> nn.Module:
        """Collective. Returns the head, or its copy. Only weights that have changed are sent."""
        head, placement = self._head, self._pipeline.settings.placement
        if placement.stages == 1:
            return head
        self._is_in_use = True
        holder, named = placement.ranks(placement.chunks - 1)[0], dict(self._pipeline.model.named_parameters())
        with failing_together():
            own = _describe(head, named) if own_rank() == holder else None
        descriptions, held = zip(*gather_objects((own, set(named))), strict=True)
        pickled, weights = descriptions[holder]
        for name, weight in weights.items():
            if self._sent.get(name) != weight and not all(name in theirs for theirs in held):
                dist.broadcast((named[name] if name in named else self._make_room(name, weight)).data, holder)
                self._sent[name] = weight
        if not isinstance(head, HeadElsewhere):
            return head
        head.use_copy(module := _Unpickler(pickled, self._copies | named).load().to(self._pipeline.device))
        return module

    def drop(self, *, only_trained: bool = False) -> None:
        for name in [name for name, weight in self._sent.items() if weight.is_trained or not only_trained]:
            del self._sent[name]
            if isinstance(head := self._head, HeadElsewhere):
                head.use_copy(None)
            if name in self._copies:
                become(self._copies[name], nn.Parameter(self._copies[name].to("meta"), requires_grad=False))

    def drop_if_unused(self) -> None:
        """Before each training step of the single pass, whose plan has no room for it."""
        if not self._is_in_use:
            self.drop()
        self._is_in_use = False

    @property
    def _head(self) -> nn.Module:
        return self._pipeline.model.get_submodule(Family.of(self._pipeline.model).head)

    def _make_room(self, name: str, weight: _Weight) -> Tensor:
        head: Any = self._head
        values = torch.empty(weight.shape, dtype=weight.dtype, device=self._pipeline.device)
        if name == f"{Family.of(self._pipeline.model).head}.weight" and hasattr(head, "table"):
            self._copies[name] = head.table.weight
        if name in self._copies:
            become(self._copies[name], nn.Parameter(values, weight.is_trained))
        return self._copies.setdefault(name, nn.Parameter(values, weight.is_trained))


def _describe(head: nn.Module, named: Mapping[str, Tensor]) -> tuple[bytes, dict[str, _Weight]]:
    """The module without its weights, which may be wrapped in adapters, and what each weight is like."""
    bare = copy.deepcopy(head, {id(weight): weight for weight in named.values()})
    unwrap_forwards(nn.ModuleList([bare]))
    pickler = _Pickler(buffer := io.BytesIO(), named)
    try:
        pickler.dump(bare)
    except (pickle.PicklingError, AttributeError) as error:
        raise FlashPipeError(f"The head can't be copied to the other stages ({error}). Remove its hooks.") from error
    return buffer.getvalue(), pickler.weights


def _checksum(weight: Tensor) -> int:
    """A user may write to `.data`, which leaves no other trace. Only a number for each row leaves the device."""
    rows = torch.atleast_2d(weight.detach()).contiguous().view(_WORDS[weight.itemsize])
    return zlib.crc32(rows.sum(-1, dtype=rows.dtype).cpu().numpy().tobytes())


class _Pickler(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO, named: Mapping[str, Tensor]) -> None:
        super().__init__(buffer)
        self._names = {id(weight): name for name, weight in named.items()}
        self.weights: dict[str, _Weight] = {}

    def persistent_id(self, value: Any) -> str | None:
        if (name := self._names.get(id(value))) and name not in self.weights:
            if type(value) is not nn.Parameter:
                raise FlashPipeError(f"{name} is quantized, so it can't be copied. Add it to llm_int8_skip_modules.")
            self.weights[name] = _Weight(value.shape, value.dtype, value.requires_grad, _checksum(value))
        return name


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, weights: Mapping[str, Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._weights = weights

    def persistent_load(self, name: str) -> Tensor:
        return self._weights[name]
