"""Named tensors, and one plain object, through torch.distributed.checkpoint, with no unrestricted pickle."""

import io
import pickle
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from hf_flashpipe.checkpoints.atomic_folder import unwritable
from hf_flashpipe.checkpoints.pieces import on_host, pieces
from hf_flashpipe.distributed.groups import host_group
from hf_flashpipe.distributed.ranks import count_ranks, failing_together, own_rank
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.torch_private import CHECKPOINT_INDEX_CLASSES, place_in_file

_OBJECT = "object"


def write_tensors(folder: Path, tensors: Mapping[str, Tensor], plain: object) -> None:
    """Collective. The ranks give different tensors. The first rank's `plain` is kept."""
    with failing_together():
        if own_rank() == 0:
            tensors = {**tensors, _OBJECT: _encode(plain)}
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that a lone process is alone
            group = host_group() if count_ranks() > 1 else None
            writer, planner = _Writer(folder), _PiecePlanner()
            dcp.save(dict(tensors), storage_writer=writer, planner=planner, process_group=group, no_dist=group is None)
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise unwritable(folder, f"on rank {rank}, {cause.__context__ or cause}") from None


def holds_tensors(folder: Path) -> bool:
    return (folder / ".metadata").is_file()


class StoredTensors:
    """Each rank reads what it needs, by itself."""

    def __init__(self, folder: Path) -> None:
        self._reader = _Reader(folder)
        self.index: dict[str, TensorStorageMetadata] = {
            name: entry
            for name, entry in self._reader.read_metadata().state_dict_metadata.items()
            if isinstance(entry, TensorStorageMetadata)  # any other would be unpickled
        }

    def read(self, devices: Mapping[str, torch.device]) -> dict[str, Tensor]:
        """Each onto its device, a piece at a time. Scalars, such as an optimizer's step, stay on the host."""
        tensors = {}
        for name, device in devices.items():
            entry = self.index[name]
            tensors[name] = torch.empty(
                entry.size, dtype=entry.properties.dtype, device=device if entry.size else "cpu"
            )
        self.read_into(tensors)
        return tensors

    def read_into(self, tensors: dict[str, Tensor]) -> None:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            dcp.load(tensors, storage_reader=self._reader, no_dist=True)

    def read_plain(self) -> Any:
        return _decode(self.read({_OBJECT: torch.device("cpu")})[_OBJECT])


class _PiecePlanner(dcp.DefaultSavePlanner):
    """Stores each tensor as shards of itself, which any reader of the format joins again."""

    def create_local_plan(self) -> SavePlan:
        plan, items = super().create_local_plan(), []
        for item in plan.items:
            assert item.tensor_data is not None
            name, start = item.index.fqn, 0
            for piece in pieces(self.state_dict[name]):
                offsets = torch.Size([start, *[0] * piece.ndim][: piece.ndim])
                data = replace(item.tensor_data, chunk=ChunkStorageMetadata(offsets, piece.shape))
                items.append(WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data))
                start += len(piece) if piece.ndim else 0
        self.plan = replace(plan, items=items)
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        assert write_item.tensor_data is not None
        tensor, chunk = self.state_dict[write_item.index.fqn].detach(), write_item.tensor_data.chunk
        return on_host(tensor.narrow(0, chunk.offsets[0], chunk.sizes[0]) if tensor.ndim else tensor)


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        """The stock method holds all of a file's tensors in host memory until it closes the file."""
        name, results = f"__{own_rank()}_0.distcp", []
        with Path(self.path, name).open("wb") as file:
            for item in plan.items:
                start = file.tell()
                torch.save(planner.resolve_data(item), file)
                size = file.tell() - start
                results.append(WriteResult(item.index, size, place_in_file(name, start, size)))
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def storage_meta(self) -> None:
        """Leaves out the folder's path, which is private and is about to change."""


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            return _IndexUnpickler(file).load()


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in CHECKPOINT_INDEX_CLASSES.get(module, ()):
            raise FlashPipeError(
                f"The checkpoint's .metadata would run {module}.{name}, which flashpipe never saves. Don't trust it."
            )
        return super().find_class(module, name)


def _encode(plain: object) -> Tensor:
    buffer = io.BytesIO()
    torch.save(plain, buffer)
    encoded = torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)
    _decode(encoded)  # now, while there is still a run to mend
    return encoded


def _decode(encoded: Tensor) -> Any:
    try:
        return torch.load(io.BytesIO(encoded.numpy().tobytes()), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        classes = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(encoded.numpy().tobytes()))
        raise FlashPipeError(
            f"The training state holds {', '.join(classes)}, which would need unrestricted pickle to load. Keep to "
            "tensors and plain values, or allow a class that you trust with torch.serialization.add_safe_globals."
        ) from error
