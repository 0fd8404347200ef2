"""Writes an ordinary HuggingFace folder from the stages, each rank its own shards."""

import collections
import copy
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from hf_flashpipe.checkpoints.pieces import Entry, in_file_order, on_host, pieces, write_safetensors
from hf_flashpipe.distributed.groups import host_group
from hf_flashpipe.distributed.ranks import failing_together, gather_objects, own_rank
from hf_flashpipe.errors import FlashPipeError

if TYPE_CHECKING:
    from peft import PeftModel

_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def save_stages(model: nn.Module, folder: Path, max_shard_size: int | str) -> None:
    """Collective. Weights already in `folder` are replaced only once every rank has written its new ones."""
    shards = _own_shards(model, max_shard_size)
    sizes_by_rank = gather_objects([{name: tensor.nbytes for name, tensor in shard.items()} for shard in shards])
    sizes = [shard for own in sizes_by_rank for shard in own]
    files = [f"model-{number:05d}-of-{len(sizes):05d}.safetensors" for number in range(1, len(sizes) + 1)]
    files = files if len(files) > 1 else [SAFE_WEIGHTS_NAME]
    own_files = files[sum(map(len, sizes_by_rank[: own_rank()])) :][: len(shards)]

    try:
        with failing_together():
            folder.mkdir(parents=True, exist_ok=True)
            for file, shard in zip(own_files, shards, strict=True):
                entries = in_file_order(_entries(shard))
                contents = (on_host(piece) for name in entries for piece in pieces(shard[name]))
                _write(_partial(folder, file), entries, contents)
        with failing_together():
            if own_rank() == 0:
                _publish(model, folder, dict(zip(files, sizes, strict=True)))
    finally:
        for file in own_files if folder.is_dir() else []:
            _partial(folder, file).unlink(missing_ok=True)


def save_adapters(model: "PeftModel", folder: Path) -> None:
    """Collective. PEFT wants one file per adapter, so the first rank writes all ranks' tensors."""
    from peft import get_peft_model_state_dict

    for adapter, config in model.peft_config.items():
        own = get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False)
        by_rank = gather_objects(_entries(own))
        owners = {name: rank for rank, held in reversed(list(enumerate(by_rank))) for name in held}
        entries = in_file_order({name: by_rank[rank][name] for name, rank in sorted(owners.items())})
        contents = _passed_to_first_rank(own, entries, owners)
        with failing_together():
            try:
                if own_rank() == 0:
                    target = folder if adapter == "default" else folder / adapter
                    saved_config = copy.copy(config)
                    saved_config.inference_mode = True  # as PEFT saves it
                    saved_config.save_pretrained(target)
                    _write(_partial(target, ADAPTER_SAFE_WEIGHTS_NAME), entries, contents)
                    _partial(target, ADAPTER_SAFE_WEIGHTS_NAME).replace(target / ADAPTER_SAFE_WEIGHTS_NAME)
            finally:
                collections.deque(contents, maxlen=0)  # the others send, and go on sending if the first has failed


def _passed_to_first_rank(
    own: Mapping[str, Tensor], entries: Mapping[str, Entry], owners: Mapping[str, int]
) -> Iterator[Tensor]:
    """Collective. On the first rank it yields every piece of `entries`, and on the others nothing."""
    for name, entry in entries.items():
        if owners[name] == own_rank() == 0:
            yield from map(on_host, pieces(own[name]))
        elif owners[name] == own_rank():
            for piece in pieces(own[name]):
                dist.send(on_host(piece), 0, group=host_group())
        elif own_rank() == 0:
            for piece in pieces(torch.empty(entry.shape, dtype=entry.dtype, device="meta")):
                dist.recv(received := torch.empty_like(piece, device="cpu"), owners[name], group=host_group())
                yield received


def _entries(tensors: Mapping[str, Tensor]) -> dict[str, Entry]:
    return {name: Entry(tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def _own_shards(model: nn.Module, max_shard_size: int | str) -> list[dict[str, Tensor]]:
    named = model.state_dict().items() if isinstance(model, nn.Sequential) else model.named_parameters()
    tensors = {name: tensor.detach() for name, tensor in named}
    for earlier in gather_objects(list(tensors))[: own_rank()]:
        for name in earlier:  # a tied or replicated weight is written once
            tensors.pop(name, None)
    split = split_torch_state_dict_into_shards(tensors, max_shard_size=max_shard_size)
    return [{name: tensors[name] for name in names} for names in split.filename_to_tensors.values()]


def _partial(folder: Path, file: str) -> Path:
    return folder / f"{file}.partial"


def _write(path: Path, entries: Mapping[str, Entry], contents: Iterator[Tensor]) -> None:
    try:
        write_safetensors(path, entries, contents)
    except OSError as error:
        path.unlink(missing_ok=True)
        raise FlashPipeError(f"Can't write {path}: {error}. Check the folder's free space and rights.") from error


def _publish(model: nn.Module, folder: Path, sizes_by_file: dict[str, dict[str, int]]) -> None:
    for file in sizes_by_file:
        if not _partial(folder, file).exists():
            raise FlashPipeError(f"Rank 0 can't see {file} in {folder}. Save to a folder that all machines share.")
    if isinstance(model, PreTrainedModel):
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        config.save_pretrained(folder)
        model.generation_config.save_pretrained(folder)

    for file in sizes_by_file:
        _partial(folder, file).replace(folder / file)
    for path in folder.iterdir():
        # An earlier model.safetensors would be loaded in place of the new shards.
        if _WEIGHT_FILE.fullmatch(path.name) and path.name not in sizes_by_file:
            path.unlink()
    if len(sizes_by_file) > 1:
        index = {
            "metadata": {"total_size": sum(sum(sizes.values()) for sizes in sizes_by_file.values())},
            "weight_map": {name: file for file, sizes in sizes_by_file.items() for name in sizes},
        }
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n", "utf-8")
