"""Sums a stage's gradients over its replicas, a bucket at a time, while the last backward is still running."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hf_flashpipe.planner.memory import BUCKET_BYTES


class GradientSync:
    """`parameters` are in the order in which their gradients should become ready, the same on every replica."""

    def __init__(self, parameters: Sequence[Tensor], group: Any) -> None:
        self._group = group
        self._unsent = deque(_buckets(parameters))
        self.awaited = set(parameters)
        self._works: list[Any] = []

    def mark_ready(self, parameters: Iterable[Tensor]) -> None:
        """Buckets leave in one order on all replicas, whatever order their gradients come in."""
        self.awaited.difference_update(parameters)
        while self._unsent and self.awaited.isdisjoint(self._unsent[0]):
            self._works.append(dist.all_reduce(_flatten(self._unsent.popleft()), group=self._group, async_op=True))

    def send_the_rest(self) -> None:
        self.mark_ready(list(self.awaited))

    def wait(self) -> None:
        for work in self._works:
            work.wait()


def _buckets(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = []
    size = 0
    for parameter in parameters:
        size += parameter.nbytes
        if not buckets or size > BUCKET_BYTES or parameter.dtype != buckets[-1][0].dtype:
            buckets.append([])
            size = parameter.nbytes
        buckets[-1].append(parameter)
    return buckets


def _flatten(bucket: list[Tensor]) -> Tensor:
    """One tensor, of which each `.grad` becomes a view. A replica that had no micro-batch adds zeros."""
    parts = [(torch.zeros_like(p) if p.grad is None else p.grad).reshape(-1) for p in bucket]
    flat = parts[0] if len(parts) == 1 else torch.cat(parts)
    for parameter, part in zip(bucket, flat.split([len(part) for part in parts]), strict=True):
        parameter.grad = part.view(parameter.shape)
    return flat
