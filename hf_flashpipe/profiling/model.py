"""Profiles a model on this rank's device, one part at a time, on stand-ins with random weights."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_flashpipe.distributed.ranks import private_randomness
from hf_flashpipe.kernels.loss import LOGITS_PER_CHUNK
from hf_flashpipe.layers.fused_lora import fuse_lora
from hf_flashpipe.models.batches import NO_LABEL, Microbatch, split_documents
from hf_flashpipe.models.chunk import ModelChunk
from hf_flashpipe.models.cutting import keep_only
from hf_flashpipe.models.empty import build_empty_model
from hf_flashpipe.models.families import Family, embedding_weight
from hf_flashpipe.models.liger import liger_options
from hf_flashpipe.models.objective import CrossEntropy
from hf_flashpipe.planner.estimate import chunk_tokens
from hf_flashpipe.planner.profile import Layer, Profile, Workload
from hf_flashpipe.profiling.chunk import ChunkProfiler, update_ms_per_byte
from hf_flashpipe.runtime.batch import StepOptions

_MOST_TOKENS = {"cpu": 512, "cuda": 8192}
_MOST_DOCUMENTS = 3
_TIMED_DOCUMENTS = 8  # the profile lasts about as long as so many take through the whole model
_SMALL_LAYER_BYTES = 2**26  # alone, such a layer would stay in the cache, so two are run


@dataclass(frozen=True)
class ModelProfiler:
    """`model` is whole, and may have adapters and frozen parts. Its weights are never read, so it needs none."""

    model: PreTrainedModel
    workload: Workload
    device: torch.device
    autocast_dtype: torch.dtype | None = None
    master_weights: bool = False  # whether trainable weights will become float32
    compiling: Mapping[str, Any] | None = None  # `torch.compile`'s keywords

    def describe(self) -> object:
        """All that the profile depends on, besides the device and the software."""
        config = {key: value for key, value in self.model.config.to_dict().items() if not key.startswith("_")}
        parts = [self._kind(name) for name in self._family.modules()]
        method = str(self.autocast_dtype), self.compiling, liger_options(self.model)
        return config, parts, self._family.is_tied(self.model), self._sizes, self._labelled_share, method

    def measure(self) -> Profile:
        # Layers of one kind cost the same, so the first of each stand for the rest.
        family, kinds = self._family, dict[object, list[str]]()
        for name in family.layers:
            kinds.setdefault(self._kind(name), []).append(name)
        device, vocabulary, by_name = self.device, self.model.config.vocab_size, dict[str, list[Layer]]()
        with private_randomness(0, device), torch.enable_grad():
            microbatches = [self._random_microbatch(*size) for size in self._sizes]
            update_rate = update_ms_per_byte(sum(p.nbytes for p in self.model.parameters() if p.requires_grad), device)
            skeleton = build_empty_model(self.model.config, self.model.dtype)
            for names in ([family.embedding], *kinds.values(), [family.norm], [family.head]):
                by_name |= dict.fromkeys(names, self._measure_part(skeleton, names, microbatches))

        def part(name: str, index: int) -> Layer:
            layer = by_name[name][index]
            chunk = chunk_tokens(LOGITS_PER_CHUNK, vocabulary, self._labelled_share) if name == family.head else None
            return replace(layer, name=name, update_ms=update_rate * layer.trained, chunk_tokens=chunk)

        stored = self._dtype(cast(torch.Tensor, self.model.get_submodule(family.head).weight))
        first, *longer = (
            Profile(
                tuple(part(name, index) for name in family.layers),
                embedding=(part(family.embedding, index),),
                head=(part(family.norm, index), part(family.head, index)),
                tied=family.is_tied(self.model),
                cast_ratio=min(1.0, (self.autocast_dtype or stored).itemsize / stored.itemsize),
                tokens=documents * length,
            )
            for index, (documents, length) in enumerate(self._sizes)
        )
        return replace(first, longer=tuple(longer))

    def _measure_part(
        self, skeleton: PreTrainedModel, alike: Sequence[str], microbatches: Sequence[Microbatch]
    ) -> list[Layer]:
        """`skeleton` is a model without weights, which holds each part in turn."""
        is_small = sum(p.nbytes for p in self.model.get_submodule(alike[0]).parameters()) < _SMALL_LAYER_BYTES
        names = alike[: 1 + is_small]
        skeleton.set_submodule(self._family.embedding, nn.Embedding(1, 1, device="meta"))  # a chunk asks it for a dtype
        for name in names:
            skeleton.set_submodule(name, self._stand_in(self.model.get_submodule(name), skeleton.config))
        chunk = ModelChunk(skeleton, names, self.device)
        chunk.activation_dtype = self._dtype(embedding_weight(self.model))
        keep_only(skeleton, names)
        nn.Module.to(skeleton, self.device).train()

        is_first, layers = names[0] == self._family.embedding, len(names) * (names[0] in self._family.layers)
        objective, options = CrossEntropy(skeleton.config), StepOptions(autocast_dtype=self.autocast_dtype)
        profiler = ChunkProfiler(chunk, skeleton, is_first, layers, objective, options, self.compiling)
        fuse_lora(skeleton, profiler.router.casts)
        measured = profiler.measure(microbatches, uses=_TIMED_DOCUMENTS * len(alike) / len(names))
        for parameter in skeleton.parameters():  # frees them now; the chunk is in a reference cycle
            parameter.data, parameter.grad = parameter.new_empty(0), None
        return measured

    def _stand_in(self, module: nn.Module, config: object) -> nn.Module:
        substitutes = {id(self.model.config): config}
        for parameter in module.parameters():
            values = torch.empty(parameter.shape, dtype=self._dtype(parameter), device=self.device)
            substitutes[id(parameter)] = nn.Parameter(values.uniform_(-0.02, 0.02), parameter.requires_grad)
        for buffer in filter(lambda buffer: buffer.is_meta, module.buffers()):
            substitutes[id(buffer)] = torch.zeros_like(buffer, device=self.device)
        stand_in = copy.deepcopy(module, substitutes)
        vars(stand_in)["gradient_checkpointing"] = False  # what to recompute is the planner's to say
        return stand_in

    def _random_microbatch(self, documents: int, length: int) -> Microbatch:
        vocabulary = self.model.config.vocab_size
        input_ids = torch.randint(vocabulary, (documents, length))
        labels = input_ids.clone()
        labels[:, : round(length * (1 - self._labelled_share))] = NO_LABEL
        batch = split_documents({"input_ids": input_ids, "labels": labels}, vocabulary)
        return batch.pack([list(range(documents))], 1 / input_ids.numel(), self.device)[0]

    def _kind(self, name: str) -> object:
        module, types = self.model.get_submodule(name), getattr(self.model.config, "layer_types", None)
        number = name.rpartition(".")[2]
        return (
            types[int(number)] if types and number.isdigit() else None,
            tuple((key, tuple(p.shape), str(self._dtype(p)), p.requires_grad) for key, p in module.named_parameters()),
            tuple((type(child).__name__, child.extra_repr()) for child in module.modules()),
        )

    def _dtype(self, weight: torch.Tensor) -> torch.dtype:
        """An adapter may compute its module's `weight` from a frozen one, whose dtype that keeps."""
        is_trained = isinstance(weight, nn.Parameter) and weight.requires_grad
        return torch.float32 if self.master_weights and is_trained else weight.dtype

    @property
    def _sizes(self) -> list[tuple[int, int]]:
        """As (documents, length): the smallest micro-batch and a larger one, or where that is too slow, a smaller."""
        most = _MOST_TOKENS.get(self.device.type, _MOST_TOKENS["cpu"])
        length = max(2, min(self.workload.document_length, most))
        documents = min(_MOST_DOCUMENTS, most // length)
        return [(1, length), (documents, length)] if documents > 1 else [(1, length // 2), (1, length)]

    @property
    def _labelled_share(self) -> float:
        return round(self.workload.labelled_share, 2)

    @functools.cached_property
    def _family(self) -> Family:
        return Family.of(self.model.config)
