"""Moves tensors between stages, under NCCL's rules whatever the backend.

NCCL has no tags and runs a group's operations in turn, so two ranks that both send first would deadlock on one
group. Each direction of each link therefore has a group of its own.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hf_flashpipe.runtime.ranks import count_ranks, own_rank


class Transport:
    """Building one is collective: every rank creates and warms up the same groups in the same order."""

    def __init__(self, device: torch.device) -> None:
        self.rank, self.last_rank = own_rank(), count_ranks() - 1
        self._sending: dict[int, tuple[Any, Tensor]] = {}
        # gloo sends host memory only. Staging through it lets stages share one card, which NCCL refuses.
        self._wire = torch.device("cpu") if self.last_rank and dist.get_backend() == "gloo" else device
        self._links: dict[tuple[int, int], Any] = {}
        for low in range(self.last_rank):
            for source, target in ((low, low + 1), (low + 1, low)):
                self._links[source, target] = dist.new_group([low, low + 1])
                # NCCL connects on first use and blocks until both ends arrive, which a schedule can't promise.
                if self.rank == source:
                    self.send(torch.zeros(1, device=device), target)
                    self.finish_sends()
                elif self.rank == target:
                    self.receive(torch.zeros(1, device=device), source)()
        self._ends = dist.new_group([0, self.last_rank]) if self.last_rank else None

    def send(self, tensor: Tensor, target: int) -> None:
        # gloo reports delivery only to `wait`. One send in flight per link bounds the buffers that are kept for it.
        if target in self._sending:
            self._sending.pop(target)[0].wait()
        tensor = tensor.to(self._wire).contiguous()
        self._sending[target] = dist.isend(tensor, target, group=self._links[self.rank, target]), tensor

    def receive(self, buffer: Tensor, source: int) -> Callable[[], Tensor]:
        """Start filling `buffer`. Calling the result waits for it."""
        landing = buffer if buffer.device.type == self._wire.type else torch.empty_like(buffer, device=self._wire)
        work: Any = dist.irecv(landing, source, group=self._links[source, self.rank])

        def arrived() -> Tensor:
            work.wait()
            return buffer if landing is buffer else buffer.copy_(landing)

        return arrived

    def finish_sends(self) -> None:
        while self._sending:
            self._sending.popitem()[1][0].wait()

    def sum_between_ends(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self._ends)

    def copy_from_first_to_last(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, src=0, group=self._ends)


def connect(device: torch.device) -> Transport:
    """This process's transport. Groups are never freed, so all models share one set."""
    return _connect(dist.group.WORLD, device)


@functools.cache
def _connect(world: object, device: torch.device) -> Transport:
    return Transport(device)
