"""A rank's request for a pass, on its way to the ranks that run it. It is small, and the host must read it."""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from hf_flashpipe.distributed.groups import host_group
from hf_flashpipe.models.pictures.shown import Shown

# Of the first message, which starts with the pickle's length. Its receive is posted early, which saves a round trip.
_FIRST_BYTES, _LENGTH_BYTES = 2**14, 8


@dataclass(frozen=True)
class Request:
    """Its arrays are numpy's, which pickle far faster than tensors."""

    input_ids: Any
    options: dict[str, Any]  # the decoder's
    cache_name: str | None  # of the decoder's argument, if there is to be a cache
    reordered: list[Any]  # by beam search, since the last pass
    pictures: Shown | None = None

    def without_pixels(self) -> "Request":
        return replace(self, pictures=self.pictures.without_pixels()) if self.pictures else self


class Outbox:
    def __init__(self, ranks: Iterable[int], first_stage: int) -> None:
        self._ranks = list(ranks)
        self._first_stage = first_stage
        self._sending: list[tuple[Tensor, Any]] = []

    def send(self, request: Request | None) -> None:
        """None is the last."""
        self.wait()
        for rank in self._ranks:
            pickled = pickle.dumps(
                request if request is None or rank == self._first_stage else request.without_pixels()
            )
            framed = (len(pickled).to_bytes(_LENGTH_BYTES) + pickled).ljust(_FIRST_BYTES)
            parts = torch.frombuffer(bytearray(framed), dtype=torch.uint8).tensor_split([_FIRST_BYTES])
            self._sending += [(part, dist.isend(part, rank, group=host_group())) for part in parts if len(part)]

    def wait(self) -> None:
        while self._sending:
            self._sending.pop()[1].wait()


class Inbox:
    def __init__(self, asker: int) -> None:
        self._asker = asker
        self._first = torch.empty(_FIRST_BYTES, dtype=torch.uint8, device="cpu")
        self._receiving: Any = dist.irecv(self._first, asker, group=host_group())

    def receive(self) -> Request | None:
        self._receiving.wait()
        framed = self._first.numpy().tobytes()
        if (missing := _LENGTH_BYTES + int.from_bytes(framed[:_LENGTH_BYTES]) - _FIRST_BYTES) > 0:
            dist.recv(rest := self._first.new_empty(missing), self._asker, group=host_group())
            framed += rest.numpy().tobytes()
        request = cast(Request | None, pickle.loads(framed[_LENGTH_BYTES:]))
        if request is not None:
            self._receiving = dist.irecv(self._first, self._asker, group=host_group())
        return request
