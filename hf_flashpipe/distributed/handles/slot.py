"""The values of one tensor as this process sees them: where they come from, and what it has written to them."""

import weakref
import zlib
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_flashpipe.distributed.handles.host_copy import HostCopy
from hf_flashpipe.distributed.handles.requests import ask, this_rank
from hf_flashpipe.distributed.handles.shared import Shared, SharedGradient, held_at

_borrowers: "weakref.WeakSet[Slot]" = weakref.WeakSet()  # slots that stand for a shared tensor's present values


@dataclass(frozen=True, eq=False)
class Source:
    """Values that are read when they are needed, as from a checkpoint."""

    name: Hashable  # equal on two ranks only if the values are
    read: Callable[[], Tensor]  # whose result is not written to
    is_constant: bool = True


class View(NamedTuple):
    """A part of a contiguous tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, whole: Tensor) -> Tensor:
        flat = whole.reshape(-1).view(self.dtype)
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.offset)


class Step(NamedTuple):
    """A cast, or an elementwise change with scalar arguments. It is noted, and made only when the values are needed."""

    operator: str  # "to", or the name of an in-place operator
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()


class Reference(NamedTuple):
    """What a holder needs to give a handle's values."""

    address: tuple[int, bool]
    steps: tuple[Step, ...]
    view: View | None

    def resolve(self) -> Tensor:
        return _viewed(after_steps(held_at(self.address), self.steps), self.view)


class Slot:
    """Its values are `copy` if it has one, and else those of `origin` after `steps`."""

    reads_from_other_ranks = 0

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        origin: Source | Shared | SharedGradient | None = None,
        steps: tuple[Step, ...] = (),
    ) -> None:
        self.shape, self.dtype, self.origin, self.steps = torch.Size(shape), dtype, origin, steps
        self.copy: HostCopy | None = None
        self.home: Shared | SharedGradient | None = None  # the tensor whose changes it follows, and that it commits to

    @classmethod
    def holding(cls, values: Tensor, *, stays_in_memory: bool = False) -> "Slot":
        slot = cls(values.shape, values.dtype)
        slot.copy = HostCopy(values, stays_in_memory=stays_in_memory)
        return slot

    @property
    def is_settled(self) -> bool:
        """Whether its home has its values."""
        return self.home is not None and self.origin is self.home and not self.steps

    @property
    def can_defer(self) -> bool:
        return self.copy is None and not (isinstance(self.origin, Source) and not self.origin.is_constant)

    @property
    def holders(self) -> tuple[int, ...]:
        return () if self.origin is None or isinstance(self.origin, Source) else self.origin.holders

    @property
    def readers(self) -> tuple[int, ...]:
        return () if self.origin is None or isinstance(self.origin, Source) else self.origin.readers

    def read(self, view: View | None = None) -> Tensor:
        """The values, on whichever device they arrive. The result must not be written to."""
        if self.copy is not None:
            return _viewed(self.copy.tensor(), view)
        if isinstance(self.origin, Source):
            return _viewed(after_steps(self.origin.read().detach(), self.steps), view)
        return on_a_holder(self.readers, Reference.resolve, self.reference(view))

    def reference(self, view: View | None) -> Reference:
        assert isinstance(self.origin, Shared | SharedGradient)
        return Reference(self.origin.address, self.steps, view)

    def written(self) -> HostCopy:
        """The private copy, which is made at the first write."""
        if self.copy is None:
            self.overwrite(self.read().to("cpu", copy=True))
        assert self.copy is not None
        return self.copy

    def overwrite(self, values: Tensor) -> None:
        self.copy, self.origin, self.steps = HostCopy(values), None, ()

    def snapshot(self, dtype: torch.dtype) -> "Slot":
        """A slot that keeps the present values. It costs nothing for as long as their origin stays as it is."""
        if not self.can_defer:
            return Slot.holding(self.read().to("cpu", dtype, copy=True))
        copy = Slot(self.shape, dtype, self.origin, self.steps + (Step("to", (dtype,)),) * (dtype != self.dtype))
        copy.leave_home()
        return copy

    def settle(self, home: Shared | SharedGradient) -> None:
        """From now on `home` has the values."""
        self.home, self.origin, self.steps, self.copy = home, home, (), None
        _borrowers.discard(self)

    def take_home_of(self, other: "Slot") -> None:
        """This slot has replaced `other` in a parameter, and will be committed to the same tensor."""
        self.home = other.home
        other.leave_home()
        if self.origin is self.home:
            _borrowers.discard(self)

    def leave_home(self) -> None:
        """From now on it keeps the present values, whatever becomes of their origin."""
        self.home = None
        if self.holders:
            _borrowers.add(self)

    def fingerprint(self) -> Hashable:
        """Slots with equal fingerprints have equal values. It reads none, unless they are private."""
        if self.origin is None:
            return self.checksum()
        return self.origin.name if isinstance(self.origin, Source) else self.origin.address, repr(self.steps)

    def checksum(self) -> int:
        return zlib.crc32(self.read().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def protect_snapshots(changing: Collection[object]) -> None:
    """Copy what snapshots still borrow from these shared tensors. All ranks must do so before a holder changes them."""
    for slot in list(_borrowers):
        if slot.origin in changing:
            slot.written()
        if slot.origin is None:
            _borrowers.discard(slot)


def on_a_holder(holders: Sequence[int], function: Callable[..., Any], *args: Any) -> Any:
    if this_rank() in holders:
        return function(*args)
    Slot.reads_from_other_ranks += 1
    return ask(holders[this_rank() % len(holders)], function, *args)


def after_steps(values: Tensor, steps: Sequence[Step], *, in_place: bool = False) -> Tensor:
    for step in steps:
        if step.operator == "to":
            values = values.to(*step.args)
        else:
            operator = getattr(torch.ops.aten, step.operator)
            values = operator(values if in_place else values.clone(), *step.args, **dict(step.kwargs))
        in_place = True  # either step has made a tensor of our own
    return values


def _viewed(whole: Tensor, view: View | None) -> Tensor:
    return whole if view is None else view.of(whole)
