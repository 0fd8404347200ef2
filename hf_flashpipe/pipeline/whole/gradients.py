"""A script's `.grad`s. After a backward they are handles to the mean over the processes, as under DDP."""

import contextlib
import enum
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from hf_flashpipe import trace
from hf_flashpipe.distributed.handles.commit import write_in_place
from hf_flashpipe.distributed.handles.handle import Handle, ordinary, slot_of, view_of
from hf_flashpipe.distributed.handles.requests import this_rank
from hf_flashpipe.distributed.handles.shared import SharedGradient
from hf_flashpipe.distributed.handles.slot import Slot, protect_snapshots
from hf_flashpipe.distributed.meetings import Priority
from hf_flashpipe.distributed.ranks import count_ranks, gather_objects
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.pipeline.calls.open_calls import OpenCalls
from hf_flashpipe.runtime import gradients
from hf_flashpipe.torch_private import after_backward

if TYPE_CHECKING:
    from hf_flashpipe.pipeline.whole.model import WholeModel

_PRIVATE = "private"
_NOT_SYNCED = (
    "This uses gradients after a backward under no_sync, or in the middle of an accumulation. DDP has each process's "
    "own there, but a pipeline has only their mean. Do it after the last backward, as under "
    "`if accelerator.sync_gradients`."
)


class Differing(enum.Enum):
    """What becomes of gradients that differ between the processes."""

    AVERAGE = enum.auto()
    KEEP = enum.auto()


class Gradients:
    def __init__(self, whole: "WholeModel") -> None:
        self._whole = whole
        self._published: dict[str, tuple[SharedGradient, weakref.ref[Slot]]] = {}
        self.calls = OpenCalls(self.finish_after_backward)
        self._will_finish = False
        self._syncs: bool | None = None  # None unless the wrapper has been called since the last backward
        self.refusal: str | None = None

    def expect_backward(self, *, syncs: bool) -> None:
        """The wrapper calls this, as only a forward through it makes DDP average the next backward."""
        self._syncs = syncs
        self._will_finish = False
        self.calls.forget_backward()
        for handle in self._whole.parameters.values():
            if handle.requires_grad and "_reports_gradients" not in vars(handle):
                vars(handle)["_reports_gradients"] = handle.register_post_accumulate_grad_hook(_on_private_gradient)

    def finish_after_backward(self) -> None:
        if not self._will_finish and (self._syncs or self.calls.is_reached):
            self._will_finish = True
            after_backward(self._finish_backward)

    @contextlib.contextmanager
    def on_holders(self, differing: Differing = Differing.KEEP) -> Iterator[list[str]]:
        """Collective. Inside, the real parameters have the script's gradients, and may get others.

        Yields the names of those that differ between the processes, and so stay private.
        """
        private = self._commit(differing)
        yield private
        self._publish(private)

    def clip(self, handles: Iterable[Tensor], max_norm: float, norm_type: float) -> Tensor | None:
        """Clip where the gradients are, and return their norm. Returns None if the ranks don't all ask for the same."""
        whole, given = self._whole, set(handles)
        names = [name for name, handle in whole.parameters.items() if handle in given]
        if self.refusal:
            raise FlashPipeError(self.refusal)
        purpose = f"clip {zlib.crc32(repr((names, max_norm, norm_type)).encode())}"
        with whole.meeting(purpose, Priority.OPTIONAL) as all_came:
            if not all_came or len(names) < len(given):
                return None
            with self.on_holders() as private, trace.span("optimizer", "clip"):
                if private:
                    return None
                held = whole.held_parameters()
                own = {name: held[name] for name in names if name in held and held[name].grad is not None}
                by_rank = gather_objects(set(own))
                earlier = set[str]().union(*by_rank[: this_rank()])
                counted = [parameter for name, parameter in own.items() if name not in earlier]
                norm = gradients.global_norm(counted, norm_type, whole.cutter.device)
                gradients.clip(list(own.values()), max_norm, norm)
                return norm

    def _finish_backward(self) -> None:
        whole, syncs = self._whole, self._syncs
        self._will_finish = False
        self._syncs = None
        with whole.required_meeting("A backward"):
            # Unless a single pass has just done so, the holders must hear of new parameters and switched adapters.
            if any(gather_objects(self.calls.has_backbone_calls or not self.calls.is_reached)):
                whole.require_settled("A backward", trains=True)
            self.refusal = _NOT_SYNCED if syncs is False and count_ranks() > 1 else None
            with self.on_holders(Differing.AVERAGE):
                if whole.pipeline is not None:
                    self.calls.finish(whole.pipeline)
            self.calls.head.collect_from({})

    def _commit(self, differing: Differing) -> list[str]:
        handles = self._whole.parameters
        for shared, _ in self._published.values():
            shared.refusal = None  # which is for the script, until `_publish`
        own = {name: state for name, handle in handles.items() if (state := self._state(name, handle)) is not None}
        protect_snapshots({shared for shared, _ in self._published.values()})
        for name, (_, reference) in list(self._published.items()):
            if own.get(name, _PRIVATE) == _PRIVATE:  # the script may have kept the gradient that it has replaced
                if (slot := reference()) is not None:
                    slot.written()
                    slot.leave_home()
                del self._published[name]
        by_rank, private = gather_objects(own), []

        states = {name: {theirs.get(name) for theirs in by_rank} for name in handles}
        unequal = [name for name, found in states.items() if len(found) > 1 or _PRIVATE in found]
        for name in self._published.keys() & unequal:
            slot_of(handles[name].grad).written()
        if differing is Differing.KEEP and unequal:
            checksums = zip(*gather_objects([_checksum(handles[name].grad) for name in unequal]), strict=True)
            private = [name for name, found in zip(unequal, checksums, strict=True) if len(set(found)) > 1]
        elif unequal:
            gather_objects(None)  # all have read the gradients that are about to be replaced

        held: dict[str, Any] = self._whole.held_parameters()
        for name, handle in handles.items():
            if name in private:
                continue
            if name in unequal:
                gradient = _mean(handle) if differing is Differing.AVERAGE else handle.grad
                if name in held:
                    held[name].grad = ordinary(gradient).to(held[name].device, copy=True)
            elif name not in own and name in held:
                held[name].grad = None
            elif own.get(name):
                slot, shared = slot_of(handle.grad), self._published[name][0]
                if this_rank() in shared.holders:
                    write_in_place(slot, held[name].grad)
                slot.settle(shared)
        return private

    def _state(self, name: str, handle: Any) -> str | None:
        """None without a gradient. For the holders' gradient, the steps that are noted on it, and else _PRIVATE."""
        if (gradient := handle.grad) is None:
            return None
        if name not in self._published or not isinstance(gradient, Handle) or view_of(gradient) is not None:
            return _PRIVATE
        shared, reference = self._published[name]
        slot = slot_of(gradient)
        if slot is not reference() or slot.origin is not shared or shared.parameter is not slot_of(handle).home:
            return _PRIVATE
        return repr(slot.steps) if slot.steps else ""

    def _publish(self, private: list[str]) -> None:
        by_rank = gather_objects(
            {name for name, held in self._whole.held_parameters().items() if held.grad is not None}
        )
        for name, handle in self._whole.parameters.items():
            if name in private:
                continue
            holders = tuple(rank for rank, names in enumerate(by_rank) if name in names)
            if not holders:
                handle.grad = None
            elif self._state(name, handle) != "" or self._published[name][0].holders != holders:
                home: Any = slot_of(handle).home
                slot = Slot(handle.shape, handle.dtype)
                slot.settle(shared := SharedGradient(home, holders))
                handle.grad = Handle(slot, handle.device)
                self._published[name] = shared, weakref.ref(slot)
        for shared, _ in self._published.values():
            shared.refusal = self.refusal


def _on_private_gradient(handle: Any) -> None:
    """Autograd has given this process a gradient of its own. A card has no room for those of the whole model."""
    if handle.grad is not None and not isinstance(handle.grad, Handle):
        handle.grad = Handle(Slot.holding(handle.grad), handle.device)
    if (whole := vars(handle)["_whole"]()) is not None:
        whole.gradients.finish_after_backward()


def _mean(handle: Any) -> Tensor:
    total = torch.zeros_like(handle) if handle.grad is None else ordinary(handle.grad).contiguous()
    if count_ranks() > 1:
        dist.all_reduce(total)
    return total.div_(count_ranks())


def _checksum(gradient: Tensor | None) -> int | None:
    if gradient is None:
        return None
    return Slot.holding(ordinary(gradient), stays_in_memory=True).checksum()
