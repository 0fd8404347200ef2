"""The links and groups that a placement needs."""

import math
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hf_flashpipe.distributed.groups import host_group
from hf_flashpipe.distributed.transport import Delivery, connect
from hf_flashpipe.schedules.placement import Placement

Value = TypeVar("Value")


class Network:
    """Building one is collective."""

    def __init__(self, placement: Placement, device: torch.device) -> None:
        self.placement = placement
        self.transport = connect(device)
        self.own_chunks = placement.chunks_of(self.transport.rank)
        own_ranks = placement.ranks(self.own_chunks[0])
        self.replica = own_ranks.index(self.transport.rank)
        self.replica_count = len(own_ranks)
        for chunk in range(1, placement.chunks):
            self.link(chunk - 1, chunk)
        groups = [self.transport.group(placement.ranks(chunk)) for chunk in range(placement.chunks)]
        self.replicas = groups[self.own_chunks[0]]  # the group of this rank's, or None
        on_host = {
            ranks: host_group(ranks) for ranks in map(placement.ranks, range(placement.stages)) if len(ranks) > 1
        }
        self._replicas_on_host = on_host.get(own_ranks)

    def link(self, chunk: int, other: int) -> None:
        """Collective: connect, both ways, the replicas of two chunks that round-robin can pair."""
        ours, theirs = self.placement.ranks(chunk), self.placement.ranks(other)
        turns = range(math.lcm(len(ours), len(theirs)))
        pairs = [(ours[turn % len(ours)], theirs[turn % len(theirs)]) for turn in turns]
        self.transport.open(link for pair in pairs if pair[0] != pair[1] for link in (pair, pair[::-1]))

    def ends(self) -> Any:
        """Collective: links the first and the last chunk, and gives the group of all ranks that hold either."""
        self.link(0, self.placement.chunks - 1)
        return self.transport.group({*self.placement.ranks(0), *self.placement.ranks(self.placement.chunks - 1)})

    def send_to_chunk(self, tensor: Tensor, chunk: int) -> None:
        """Called on all replicas, with equal tensors, it gives one to each replica of `chunk`."""
        for target in self.placement.ranks(chunk)[self.replica :: self.replica_count]:
            # The receiver may be a whole pipeline behind, and must not hold us up.
            self.transport.send(tensor, target, in_flight=2 * self.placement.chunks)

    def receive_from_chunk(self, buffer: Tensor, chunk: int) -> Delivery:
        sources = self.placement.ranks(chunk)
        return self.transport.receive(buffer, sources[self.replica % len(sources)])

    def sum_over_replicas(self, tensor: Tensor) -> Tensor:
        if self.replicas is not None:
            dist.all_reduce(tensor, group=self.replicas)
        return tensor

    def copy_from_first_replica(self, tensors: Iterable[Tensor]) -> None:
        if self.replicas is not None:
            for tensor in tensors:
                dist.broadcast(tensor.data, group=self.replicas, group_src=0)

    def gather_over_replicas(self, value: Value) -> list[Value]:
        values = [value] * self.replica_count
        if self.replicas is not None:
            dist.all_gather_object(values, value, group=self._replicas_on_host)
        return values
