"""A process's private copy of a tensor. Large ones go to a temporary file, as a script may write to every weight."""

import collections
import contextlib
import functools
import mmap
import os
import tempfile
import weakref
from typing import IO, Any

import torch
from torch import Tensor

_LEAST_BYTES_ON_DISK = 2**22

_free_offsets: dict[int, list[int]] = collections.defaultdict(list)  # by size, as a model has few different ones


class HostCopy:
    def __init__(self, values: Tensor, *, stays_in_memory: bool = False) -> None:
        """It takes `values` over, so nobody else may write to them."""
        self._tensor: Tensor | None = values.detach().cpu().contiguous()
        self._dtype, self._shape = values.dtype, values.shape
        if values.nbytes >= _LEAST_BYTES_ON_DISK and not stays_in_memory:
            with contextlib.suppress(OSError):  # with a full disk it stays in memory
                self._extent = _Extent(self._tensor)
                self._tensor = None

    def tensor(self) -> Tensor:
        """Writes to the result change this copy. The file is mapped only for as long as the result lives."""
        if self._tensor is not None:
            return self._tensor
        return torch.frombuffer(self._extent.mapped(), dtype=self._dtype).view(self._shape)

    def pinned(self) -> Tensor:
        """As `tensor`, but at an address that stays valid."""
        if self._tensor is None:
            self._tensor = self.tensor().clone()
            del self._extent
        return self._tensor


class _Mapping(mmap.mmap):
    extent: Any  # which must not be used again while it is mapped


class _Extent:
    """A stretch of the process's one file, which has no name and so can't be left behind."""

    def __init__(self, values: Tensor) -> None:
        file, self._size = _file(os.getpid()), values.nbytes
        free = _free_offsets[self._size]
        end = -(-file.seek(0, os.SEEK_END) // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        self._offset = file.seek(free.pop() if free else end)
        file.write(values.view(-1).view(torch.uint8).numpy().data)
        file.flush()
        weakref.finalize(self, free.append, self._offset)

    def mapped(self) -> mmap.mmap:
        mapping = _Mapping(_file(os.getpid()).fileno(), self._size, offset=self._offset)
        mapping.extent = self
        return mapping


@functools.cache
def _file(process: int) -> IO[bytes]:
    return tempfile.TemporaryFile(prefix="flashpipe-")
