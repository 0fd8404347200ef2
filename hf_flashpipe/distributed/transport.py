"""Moves tensors between ranks, under NCCL's rules whatever the backend.

NCCL has no tags and runs a group's operations in turn, so two ranks that both send first would deadlock on one
group. Each direction of each link therefore has a group of its own.
"""

import atexit
import functools
import sys
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hf_flashpipe.distributed.groups import new_group, new_link
from hf_flashpipe.distributed.ranks import gather_scalars, own_rank


class Delivery:
    """A transfer under way. Calling it waits, and gives the tensor."""

    def __init__(self, work: Any, on_wire: Tensor, tensor: Tensor, pending: set["Delivery"]) -> None:
        self._work, self._on_wire, self._tensor, self._pending = work, on_wire, tensor, pending
        pending.add(self)

    def __call__(self) -> Tensor:
        if self in self._pending:  # gloo would hang on a second wait
            self._pending.remove(self)
            self._work.wait()
            if self._on_wire is not self._tensor:
                self._tensor.copy_(self._on_wire)
            self._work = None
            self._on_wire = self._tensor
        return self._tensor


class Transport:
    """`open` and `group` are collective: every rank creates and warms up the same groups in the same order."""

    def __init__(self, device: torch.device) -> None:
        self.rank = own_rank()
        self.device = device
        # gloo sends host memory only. Staging through it lets stages share one card, which NCCL refuses.
        self._wire = torch.device("cpu") if dist.is_initialized() and dist.get_backend() == "gloo" else device
        self._links: dict[tuple[int, int], Any] = {}
        self._groups: dict[tuple[int, ...], Any] = {}
        self._sending: dict[int, deque[Delivery]] = defaultdict(deque)
        self._pending: set[Delivery] = set()
        atexit.register(self._finish_at_exit)
        gather_scalars(torch.zeros((), device=device))  # connects the default group, before memory is planned

    def open(self, links: Iterable[tuple[int, int]]) -> None:
        for source, target in sorted(set(links) - set(self._links)):
            self._links[source, target] = new_link(source, target)
            # NCCL connects on first use and blocks until both ends arrive, which a schedule can't promise.
            if self.rank == source:
                self.send(torch.zeros(1, device=self.device), target)
                self.finish()
            elif self.rank == target:
                self.receive(torch.zeros(1, device=self.device), source)()

    def group(self, members: Iterable[int]) -> Any:
        """For collectives. None for a lone rank, and on ranks that are not members."""
        ranks = tuple(sorted(members))
        if len(ranks) > 1 and ranks not in self._groups:
            self._groups[ranks] = new_group(ranks)
            if self.rank in ranks:
                dist.all_reduce(torch.zeros(1, device=self.device), group=self._groups[ranks])
        return self._groups.get(ranks) if self.rank in ranks else None

    def send(self, tensor: Tensor, target: int, in_flight: int = 1) -> None:
        """gloo reports delivery only to `wait`, so the buffers are bounded by waiting for older sends on the link."""
        earlier = self._sending[target]
        while len(earlier) >= in_flight:
            earlier.popleft()()
        tensor = tensor.to(self._wire).contiguous()
        work = dist.isend(tensor, target, group=self._links[self.rank, target])
        earlier.append(Delivery(work, tensor, tensor, self._pending))

    def receive(self, buffer: Tensor, source: int) -> Delivery:
        landing = buffer if buffer.device.type == self._wire.type else torch.empty_like(buffer, device=self._wire)
        work = dist.irecv(landing, source, group=self._links[source, self.rank])
        return Delivery(work, landing, buffer, self._pending)

    def finish(self) -> None:
        """Wait for all that is under way."""
        for delivery in list(self._pending):
            delivery()
        self._sending.clear()

    def _finish_at_exit(self) -> None:
        """Without a flush, the last stage leaves the loop while the others still need its messages."""
        if dist.is_initialized() and not hasattr(sys, "last_value"):
            self.finish()


def connect(device: torch.device) -> Transport:
    """This process's transport. Groups are never freed, so all models share one set."""
    return _connect(dist.group.WORLD, device)


@functools.cache
def _connect(world: object, device: torch.device) -> Transport:
    return Transport(device)
