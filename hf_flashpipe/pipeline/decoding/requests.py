"""A rank's request for a pass, on its way to the ranks that run it. It is small, and the host must read it."""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from hf_flashpipe.distributed.groups import host_group

# Of the first message, which starts with the pickle's length. Its receive is posted early, which saves a round trip.
_FIRST_BYTES, _LENGTH_BYTES = 2**14, 8


@dataclass(frozen=True)
class Request:
    """Its arrays are numpy's, which pickle far faster than tensors."""

    input_ids: Any
    options: dict[str, Any]  # the decoder's
    cache_name: str | None  # of the decoder's argument, if there is to be a cache
    reordered: list[Any]  # by beam search, since the last pass


class Outbox:
    def __init__(self, ranks: Iterable[int]) -> None:
        self._ranks = list(ranks)
        self._sending: list[tuple[Tensor, Any]] = []

    def send(self, request: Request | None) -> None:
        """None is the last."""
        self.wait()
        pickled = pickle.dumps(request)
        framed = (len(pickled).to_bytes(_LENGTH_BYTES) + pickled).ljust(_FIRST_BYTES)
        parts = torch.frombuffer(bytearray(framed), dtype=torch.uint8).tensor_split([_FIRST_BYTES])
        self._sending = [
            (part, dist.isend(part, rank, group=host_group())) for rank in self._ranks for part in parts if len(part)
        ]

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
