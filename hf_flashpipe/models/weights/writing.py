"""Writes an ordinary HuggingFace folder from the stages."""

import collections
import contextlib
import copy
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import (
    ADAPTER_SAFE_WEIGHTS_NAME,
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
)

from hf_flashpipe.checkpoints.pieces import Entry, in_file_order, on_host, pieces, write_safetensors
from hf_flashpipe.checkpoints.result_folder import saving_to
from hf_flashpipe.distributed.groups import host_group
from hf_flashpipe.distributed.ranks import gather_objects, own_rank
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.transformers_private import has_own_adapters
from hf_flashpipe.models.weights.inheritance import Inheritance
from hf_flashpipe.models.weights.older_readers import widen_config
from hf_flashpipe.models.weights.peft_private import auto_mapping
from hf_flashpipe.models.weights.quantization import write_base_quantization
from hf_flashpipe.models.weights.stored_form import StoredForm
from hf_flashpipe.runtime.cut_model import own_part_only

if TYPE_CHECKING:
    from peft import PeftModel

PEFT_PREFIX = "base_model.model."  # of the names in a PeftModel, and in an adapter's file

_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def saves_adapters(model: nn.Module) -> bool:
    """Whether its saves hold adapters, and not all the weights."""
    return without_adapters(model) is not model or has_own_adapters(model)


def write_weights(
    model: nn.Module, folder: Path, max_shard_size: int | str, state: Mapping[str, Tensor] | None = None
) -> None:
    """Collective. Write this rank's part of the model's state dict, or of `state`. With adapters, write those alone."""
    if not saves_adapters(model):
        _write_shards(model, folder, max_shard_size, state)
        return
    for adapter, place in _adapter_folders(model, folder).items():  # PEFT wants one file for each
        own = adapter_tensors(model, adapter, state)
        by_rank = gather_objects(entries_of(own))
        owners = {name: rank for rank, held in reversed(list(enumerate(by_rank))) for name in held}
        entries = in_file_order({name: by_rank[rank][name] for name, rank in sorted(owners.items())})
        _write_on_first_rank(place / ADAPTER_SAFE_WEIGHTS_NAME, own, entries, owners)


def _adapter_folders(model: Any, folder: Path) -> dict[str, Path]:
    """PEFT saves every adapter, and transformers the active one."""
    if without_adapters(model) is not model:
        return {adapter: adapter_folder(folder, adapter) for adapter in model.peft_config}
    if len(active := model.active_adapters()) > 1:
        raise FlashPipeError(f"The adapters {active} are all active, but one is saved. Choose it with set_adapter.")
    return {active[0]: folder}


def write_configs(model: nn.Module, folder: Path) -> None:
    if saves_adapters(model):
        base = without_adapters(model)
        for adapter, place in _adapter_folders(model, folder).items():
            config = cast("PeftModel", model).peft_config[adapter]
            saved = copy.copy(config)
            saved.inference_mode = True  # as PEFT saves it
            vars(saved).update({key: sorted(value) for key, value in vars(saved).items() if isinstance(value, set)})
            mapping = None if config.task_type else auto_mapping(base)
            saved.save_pretrained(place, auto_mapping_dict=mapping)
            write_base_quantization(base.config, place)
    elif isinstance(model, PreTrainedModel):
        whole = copy.deepcopy(model.config)
        whole.architectures = [type(model).__name__]
        whole.dtype = model.dtype
        if model.is_remote_code():
            custom_object_save(model, folder, config=whole)  # type: ignore[arg-type]
        whole.save_pretrained(folder)
        widen_config(folder / CONFIG_NAME, whole, Inheritance.of(model).config)
        for name, content in Inheritance.of(model).files.items():
            (folder / name).write_bytes(content)
        write_generation_config(model, folder)


def write_generation_config(model: PreTrainedModel, folder: Path) -> None:
    """Its own `save_pretrained` refuses settings that loading only warned of."""
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME, keys_to_pop=["compile_config"])


def adapter_tensors(model: nn.Module, adapter: str, state: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
    """This rank's part of what PEFT saves, which includes embeddings that were resized or adapted."""
    from peft import get_peft_model_state_dict

    tables = Inheritance.of(without_adapters(model)).was_resized or "auto"  # PEFT misses that in a vision model
    with (
        warnings.catch_warnings(action="ignore", category=UserWarning),  # which say so, at every save on every rank
        own_part_only() if state is None else contextlib.nullcontext(),
    ):
        tensors = get_peft_model_state_dict(
            model, None if state is None else dict(state), adapter_name=adapter, save_embedding_layers=tables
        )
    prefix = PEFT_PREFIX if without_adapters(model) is model else ""
    return {prefix + name: tensor for name, tensor in tensors.items()}


def own_state(model: nn.Module) -> dict[str, Tensor]:
    with own_part_only():
        return model.state_dict()


def weight_files(folder: Path) -> list[Path]:
    """An earlier model.safetensors would be loaded in place of new shards."""
    return [path for path in folder.glob("model*") if _WEIGHT_FILE.fullmatch(path.name)]


def _write_shards(
    model: nn.Module, folder: Path, max_shard_size: int | str, state: Mapping[str, Tensor] | None
) -> None:
    """Each rank writes its own if all see the folder."""
    trained, own = own_tensors(model, state)
    inherited = Inheritance.of(model).tensors
    tensors: Mapping[str, Tensor] = collections.ChainMap(trained, inherited)  # type: ignore[arg-type]
    by_rank = gather_objects(in_shards(entries_of(inherited) | own, max_shard_size))
    shards = [(rank, entries) for rank, held in enumerate(by_rank) for entries in held]
    by_file = dict(zip(shard_names(len(shards)), shards, strict=True))
    is_shared = all(gather_objects(folder.is_dir()))
    if not is_shared:
        for file, (rank, entries) in by_file.items():
            _write_on_first_rank(folder / file, tensors, entries, dict.fromkeys(entries, rank))
    with saving_to(folder.parent):
        for file, (rank, entries) in by_file.items():
            if is_shared and rank == own_rank():
                write_shard(folder / file, tensors, entries)
        if own_rank() == 0:
            write_index(folder, {file: entries for file, (_, entries) in by_file.items()})


def shard_names(count: int) -> list[str]:
    return (
        [f"model-{n:05d}-of-{count:05d}.safetensors" for n in range(1, count + 1)] if count > 1 else [SAFE_WEIGHTS_NAME]
    )


def write_shard(path: Path, tensors: Mapping[str, Tensor], entries: Mapping[str, Entry]) -> None:
    write_safetensors(path, entries, (on_host(piece) for name in entries for piece in pieces(tensors[name])))


def write_index(folder: Path, by_file: Mapping[str, Mapping[str, Entry]]) -> None:
    if len(by_file) > 1:
        index = {
            "metadata": {"total_size": sum(entry.nbytes for entries in by_file.values() for entry in entries.values())},
            "weight_map": {name: file for file, entries in by_file.items() for name in entries},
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


def entries_of(tensors: Mapping[str, Tensor]) -> dict[str, Entry]:
    return {name: Entry(tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def own_tensors(
    model: nn.Module, state: Mapping[str, Tensor] | None = None
) -> tuple[Mapping[str, Tensor], dict[str, Entry]]:
    """Collective. A tied or replicated weight is written once."""
    tensors = own_state(model) if state is None else state
    is_sequential = isinstance(model, nn.Sequential)
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    earlier = {name for held in gather_objects(list(tensors))[: own_rank()] for name in held}
    tensors = {name: t for name, t in tensors.items() if name not in earlier and (is_sequential or name not in tied)}
    if not isinstance(model, PreTrainedModel):
        return tensors, entries_of(tensors)
    stored = StoredForm(model, tensors)
    return stored, stored.entries


def in_shards(entries: Mapping[str, Entry], max_shard_size: int | str) -> list[dict[str, Entry]]:
    empty = {name: torch.empty(entry.shape, dtype=entry.dtype, device="meta") for name, entry in entries.items()}
    split = split_torch_state_dict_into_shards(empty, max_shard_size=max_shard_size)
    return [in_file_order({name: entries[name] for name in names}) for names in split.filename_to_tensors.values()]
