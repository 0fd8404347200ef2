"""Folds a stored adapter into its base model, one shard at a time."""

from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from torch import nn
from transformers import PreTrainedModel

from hf_flashpipe.checkpoints.pieces import Entry, in_file_order
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.layers.quantized import dequantized_bytes
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.placeholders import keep_only
from hf_flashpipe.weights.adapters import adapts_one_side_of_a_tie, add_adapters, merge_adapters
from hf_flashpipe.weights.loading import Pretrained
from hf_flashpipe.weights.saving import own_tensors, shard_names, write_configs, write_index, write_shard
from hf_flashpipe.weights.stored_adapter import StoredAdapter


class Merger:
    """Building one checks that the two fit, and reads no weights."""

    def __init__(self, base: Pretrained, adapter: StoredAdapter, max_shard_size: int | str) -> None:
        self._base, self._adapter = base, adapter
        base.resize(adapter.vocabulary(base.family))
        whole = base.empty_model(quantized=False)
        self.bytes = sum(map(dequantized_bytes, whole.parameters()))
        self._groups = self._group_modules(whole, max_shard_size)
        adapter.require_fit(adapted := add_adapters(whole, config := adapter.config(), seed=0))
        self._unties = adapts_one_side_of_a_tie(without_adapters(adapted))
        if self._unties and config.ensure_weight_tying:
            raise FlashPipeError(
                f"{adapter.name} adapts a tied embedding and head together, which can't be merged a shard at a time. "
                "Load it whole with PEFT."
            )

    def write(self, folder: Path) -> None:
        names = shard_names(len(self._groups))
        write_index(
            folder, {name: self._write(folder / name, own) for name, own in zip(names, self._groups, strict=True)}
        )

    def _write(self, path: Path, modules: Sequence[str]) -> dict[str, Entry]:
        model, family = self._base.empty_model(), self._base.family
        keep_only(model, modules)
        self._base.load_into(model, torch.device("cpu"))
        if self._unties and family.head in modules:
            head = model.get_submodule(family.head)
            head.weight = nn.Parameter(model.get_parameter(f"{family.head}.weight").detach().clone())
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        self._adapter.load_into(adapted := add_adapters(model, self._adapter.config(), seed=0))
        tensors, entries = own_tensors(merged := merge_adapters(adapted))
        write_shard(path, tensors, entries := in_file_order(entries))
        if family.head in modules:
            write_configs(merged, path.parent)
        return entries

    def _group_modules(self, whole: PreTrainedModel, max_shard_size: int | str) -> list[list[str]]:
        """A tied head stays with its embedding."""
        family = self._base.family
        tied = [family.embedding, family.head] * family.is_tied(whole)
        units = {name: [name] for name in family.modules() if name not in tied} | ({family.head: tied} if tied else {})
        sizes = {name: sum(p.nbytes for p in whole.get_submodule(name).parameters()) for name in units}
        stand_ins = {name: torch.empty(size, dtype=torch.uint8, device="meta") for name, size in sizes.items()}
        shards = split_torch_state_dict_into_shards(stand_ins, max_shard_size=max_shard_size).filename_to_tensors
        return [[module for name in names for module in units[name]] for names in shards.values()]
