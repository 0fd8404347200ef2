"""Writes an ordinary HuggingFace folder from the stages."""

import collections
import copy
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import (
    ADAPTER_SAFE_WEIGHTS_NAME,
    GENERATION_CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
)

from hf_flashpipe.checkpoints.pieces import Entry, in_file_order, on_host, pieces, write_safetensors
from hf_flashpipe.checkpoints.result_folder import saving_to
from hf_flashpipe.distributed.groups import host_group
from hf_flashpipe.distributed.ranks import gather_objects, own_rank
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.peft_private import auto_mapping

if TYPE_CHECKING:
    from peft import PeftModel

_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def write_weights(model: nn.Module, folder: Path, max_shard_size: int | str) -> None:
    """Collective. With adapters, those alone."""
    if without_adapters(model) is model:
        _write_shards(model, folder, max_shard_size)
        return
    for adapter in cast("PeftModel", model).peft_config:  # PEFT wants one file for each
        own = adapter_tensors(model, adapter)
        by_rank = gather_objects(_entries(own))
        owners = {name: rank for rank, held in reversed(list(enumerate(by_rank))) for name in held}
        entries = in_file_order({name: by_rank[rank][name] for name, rank in sorted(owners.items())})
        _write_on_first_rank(adapter_folder(folder, adapter) / ADAPTER_SAFE_WEIGHTS_NAME, own, entries, owners)


def write_configs(model: nn.Module, folder: Path) -> None:
    if (base := without_adapters(model)) is not model:
        for adapter, config in cast("PeftModel", model).peft_config.items():
            saved = copy.copy(config)
            saved.inference_mode = True  # as PEFT saves it
            vars(saved).update({key: sorted(value) for key, value in vars(saved).items() if isinstance(value, set)})
            mapping = None if config.task_type else auto_mapping(base)
            saved.save_pretrained(adapter_folder(folder, adapter), auto_mapping_dict=mapping)
    elif isinstance(model, PreTrainedModel):
        whole = copy.deepcopy(model.config)
        whole.architectures, whole.dtype = [type(model).__name__], model.dtype
        whole.save_pretrained(folder)
        write_generation_config(model, folder)


def write_generation_config(model: PreTrainedModel, folder: Path) -> None:
    """Its own `save_pretrained` refuses settings that loading only warned of."""
    model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME, keys_to_pop=["compile_config"])


def adapter_tensors(model: nn.Module, adapter: str) -> dict[str, Tensor]:
    """This rank's part of what PEFT saves, which includes embeddings that were resized or adapted."""
    from peft import get_peft_model_state_dict

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # which say so, at every save on every rank
        return get_peft_model_state_dict(model, adapter_name=adapter)


def weight_files(folder: Path) -> list[Path]:
    """An earlier model.safetensors would be loaded in place of new shards."""
    return [path for path in folder.glob("model*") if _WEIGHT_FILE.fullmatch(path.name)]


def _write_shards(model: nn.Module, folder: Path, max_shard_size: int | str) -> None:
    """Each rank writes its own if all see the folder."""
    own = _own_shards(model, max_shard_size)
    by_rank = gather_objects([in_file_order(_entries(shard)) for shard in own])
    shards = [(rank, entries) for rank, held in enumerate(by_rank) for entries in held]
    files = [f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)]
    by_file = dict(zip(files if len(files) > 1 else [SAFE_WEIGHTS_NAME], shards, strict=True))
    tensors = {name: tensor for shard in own for name, tensor in shard.items()}
    is_shared = all(gather_objects(folder.is_dir()))
    for file, (rank, entries) in () if is_shared else by_file.items():
        _write_on_first_rank(folder / file, tensors, entries, dict.fromkeys(entries, rank))
    with saving_to(folder.parent):
        for file, (rank, entries) in by_file.items():
            if is_shared and rank == own_rank():
                contents = (on_host(piece) for name in entries for piece in pieces(tensors[name]))
                write_safetensors(folder / file, entries, contents)
        if own_rank() == 0 and len(by_file) > 1:
            index = {
                "metadata": {"total_size": sum(entry.nbytes for _, entries in shards for entry in entries.values())},
                "weight_map": {name: file for file, (_, entries) in by_file.items() for name in entries},
            }
            (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n", "utf-8")


def _write_on_first_rank(
    path: Path, own: Mapping[str, Tensor], entries: Mapping[str, Entry], owners: Mapping[str, int]
) -> None:
    contents = _passed_to_first_rank(own, entries, owners)
    with saving_to(path.parent.parent):
        try:
            if own_rank() == 0:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_safetensors(path, entries, contents)
        finally:
            collections.deque(contents, maxlen=0)  # the others send, and go on sending if the first has failed


def adapter_folder(folder: Path, adapter: str) -> Path:
    return folder if adapter == "default" else folder / adapter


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
