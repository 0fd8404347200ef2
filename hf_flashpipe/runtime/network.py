"""The links and groups that a layout needs."""

import math
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hf_flashpipe.runtime.groups import host_group
from hf_flashpipe.runtime.transport import Delivery, connect
from hf_flashpipe.schedules.layout import Layout

Value = TypeVar("Value")


class Network:
    """Building one is collective."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout, self.transport = layout, connect(device)
        self.own_stages = layout.stages_of(self.transport.rank)
        own_ranks = layout.ranks(self.own_stages[0])
        self.replica, self.replica_count = own_ranks.index(self.transport.rank), len(own_ranks)
        for stage in range(1, layout.stages):
            self.link(stage - 1, stage)
        groups = [self.transport.group(layout.ranks(stage)) for stage in range(layout.stages)]
        self.replicas = groups[self.own_stages[0]]  # the group of this rank's, or None
        replicated = [stage for stage in range(layout.stages) if len(layout.ranks(stage)) > 1]
        self._replicas_on_host = {stage: host_group(layout.ranks(stage)) for stage in replicated}.get(
            self.own_stages[0]
        )

    def link(self, stage: int, other: int) -> None:
        """Collective: connect, both ways, the replicas of two stages that round-robin can pair."""
        ours, theirs = self.layout.ranks(stage), self.layout.ranks(other)
        turns = range(math.lcm(len(ours), len(theirs)))
        pairs = [(ours[turn % len(ours)], theirs[turn % len(theirs)]) for turn in turns]
        self.transport.open(link for pair in pairs if pair[0] != pair[1] for link in (pair, pair[::-1]))

    def ends(self) -> Any:
        """Collective: links the first and the last stage, and gives the group of all ranks that hold either."""
        self.link(0, self.layout.stages - 1)
        return self.transport.group({*self.layout.ranks(0), *self.layout.ranks(self.layout.stages - 1)})

    def send_to_stage(self, tensor: Tensor, stage: int) -> None:
        """Called on all replicas, with equal tensors, it gives one to each replica of `stage`."""
        for target in self.layout.ranks(stage)[self.replica :: self.replica_count]:
            # The receiver may be a whole pipeline behind, and must not hold us up.
            self.transport.send(tensor, target, in_flight=2 * self.layout.stages)

    def receive_from_stage(self, buffer: Tensor, stage: int) -> Delivery:
        sources = self.layout.ranks(stage)
        return self.transport.receive(buffer, sources[self.replica % len(sources)])

    def sum_over_replicas(self, tensor: Tensor) -> Tensor:
        if self.replicas is not None:
            dist.all_reduce(tensor, group=self.replicas)
        return tensor

    def copy_from_first_replica(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.replicas is not None else ():
            dist.broadcast(tensor.data, group=self.replicas, group_src=0)

    def gather_over_replicas(self, value: Value) -> list[Value]:
        values = [value] * self.replica_count
        if self.replicas is not None:
            dist.all_gather_object(values, value, group=self._replicas_on_host)
        return values
