"""Takes tensors to the disk a piece at a time, so that the host never holds more, and the device nothing new."""

import functools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

PIECE_BYTES = 2**24


def pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """Views of whole rows, each within `PIECE_BYTES` unless one row is more."""
    if tensor.nbytes <= PIECE_BYTES:
        return (tensor.detach(),)
    return tensor.detach().split(max(1, PIECE_BYTES * len(tensor) // tensor.nbytes))


def on_host(piece: Tensor) -> Tensor:
    """With a storage of its own. It is made contiguous after the move, as before it that would take device memory."""
    return piece.to("cpu", copy=True).contiguous()


class Entry(NamedTuple):
    """What a file's header says of a tensor."""

    dtype: torch.dtype
    shape: torch.Size

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


def in_file_order(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """The widest dtypes first, which keeps every tensor aligned."""
    return dict(sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize))


def write_safetensors(path: Path, entries: Mapping[str, Entry], contents: Iterable[Tensor]) -> None:
    """`contents` are the entries' pieces in turn, on the host. The library would want them all there at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, entry in entries.items():
        start, end = end, end + entry.nbytes
        header[name] = {"dtype": _dtype_name(entry.dtype), "shape": list(entry.shape), "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for piece in contents:
            file.write(piece.reshape(-1).view(torch.uint8).numpy().data)


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return safetensors.deserialize(safetensors.torch.save({"sample": torch.empty(1, dtype=dtype)}))[0][1]["dtype"]
