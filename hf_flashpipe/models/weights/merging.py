"""Folds a stored adapter into its base model. With LoRA that takes one shard in memory at a time."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor
from transformers import PreTrainedModel

from hf_flashpipe.checkpoints.pieces import Entry, in_file_order
from hf_flashpipe.models.placeholders import keep_only
from hf_flashpipe.models.weights.adapters import add_adapters, merge_adapters
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.models.weights.stored_adapter import StoredAdapter
from hf_flashpipe.models.weights.writing import (
    entries_of,
    in_shards,
    own_tensors,
    shard_names,
    write_configs,
    write_index,
    write_shard,
)
from hf_flashpipe.runtime.layers.quantized import dequantized_bytes

_Shard = tuple[Mapping[str, Tensor], dict[str, Entry]]


class Merger:
    """Building one checks that the two fit, and reads no weights."""

    def __init__(self, base: Pretrained, adapter: StoredAdapter, max_shard_size: int | str) -> None:
        self._base = base
        self._adapter = adapter.fitted_to(base)
        self._max_shard_size = max_shard_size
        whole = base.empty_model(quantized=False)
        self.bytes = sum(map(dequantized_bytes, whole.parameters()))
        self._groups = [list(base.family.modules())]  # other methods may share weights between layers
        if adapter.is_lora:
            self._groups = self._group_modules(whole, max_shard_size)
            self._adapter.require_fit(add_adapters(whole, self._adapter.config(), seed=0))

    def write(self, folder: Path) -> None:
        written: list[dict[str, Entry]] = []
        for tensors, entries in self._shards(folder):
            write_shard(folder / f"shard-{len(written)}", tensors, entries)
            written.append(entries)
            del tensors  # before the next is loaded
        names = shard_names(len(written))
        for number, name in enumerate(names):
            (folder / f"shard-{number}").rename(folder / name)
        write_index(folder, dict(zip(names, written, strict=True)))

    def _shards(self, folder: Path) -> Iterator[_Shard]:
        for modules in self._groups:
            yield from self._merged(modules, folder)
        inherited = self._base.unread_tensors(self._base.tensors_read)
        if inherited:
            yield from ((inherited, entries) for entries in in_shards(entries_of(inherited), self._max_shard_size))

    def _merged(self, modules: Sequence[str], folder: Path) -> list[_Shard]:
        model = self._base.empty_model()
        keep_only(model, modules)
        self._base.load_into(model, torch.device("cpu"))
        adapted = add_adapters(model, self._adapter.config(), seed=0)
        if not self._adapter.is_lora:
            self._adapter.require_fit(adapted)
        self._adapter.load_into(adapted)
        tensors, entries = own_tensors(merged := merge_adapters(adapted))
        if self._base.family.head in modules:
            write_configs(merged, folder)
        shards = [in_file_order(entries)] if len(self._groups) > 1 else in_shards(entries, self._max_shard_size)
        return [(tensors, own) for own in shards]

    def _group_modules(self, whole: PreTrainedModel, max_shard_size: int | str) -> list[list[str]]:
        """A tied head stays with its embedding."""
        family = self._base.family
        tied = [family.embedding, family.head] * family.is_tied(whole)
        units = {name: [name] for name in family.modules() if name not in tied} | ({family.head: tied} if tied else {})
        sizes = {name: sum(p.nbytes for p in whole.get_submodule(name).parameters()) for name in units}
        stand_ins = {name: torch.empty(size, dtype=torch.uint8, device="meta") for name, size in sizes.items()}
        shards = split_torch_state_dict_into_shards(stand_ins, max_shard_size=max_shard_size).filename_to_tensors
        return [[module for name in names for module in units[name]] for names in shards.values()]
