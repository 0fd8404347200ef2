"""Profiles a model on this rank's device, a few parts at a time, on stand-ins with random weights."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_flashpipe.distributed.ranks import private_randomness
from hf_flashpipe.kernels.loss import LOGITS_PER_CHUNK
from hf_flashpipe.models.batches import NO_LABEL, Microbatch, split_documents
from hf_flashpipe.models.chunk import ModelChunk
from hf_flashpipe.models.empty import empty_like
from hf_flashpipe.models.experts.casting import cast_experts
from hf_flashpipe.models.experts.four_bits import quantized_stacks
from hf_flashpipe.models.families import Family, embedding_weight
from hf_flashpipe.models.layer_kernels.choice import LayerKernels
from hf_flashpipe.models.objectives.tokens import cross_entropy_of
from hf_flashpipe.models.placeholders import keep_only
from hf_flashpipe.models.shape import layer_types, position_limit, shape_of, tower_shape
from hf_flashpipe.pipeline.profiling.attention import with_attention
from hf_flashpipe.pipeline.profiling.chunk import ChunkProfiler, measure_in_turns, update_ms_per_byte
from hf_flashpipe.pipeline.profiling.tower import TowerChunk
from hf_flashpipe.planner.estimate import chunk_tokens
from hf_flashpipe.planner.profile import Layer, Profile, Workload
from hf_flashpipe.planner.slices import LEAST_SLICE_TOKENS, SHORT_DOCUMENT, Chain
from hf_flashpipe.runtime.batch import StepOptions
from hf_flashpipe.runtime.layers.fused_lora import fuse_lora
from hf_flashpipe.runtime.layers.quantized import (
    is_4bit_linear,
    is_quantized,
    is_quantized_linear,
    quantize_like,
    random_quantized_weight,
    stored_bytes,
    unpacked_shape,
)
from hf_flashpipe.runtime.layers.trained_rows import spare_table_copies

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
    with_halves: bool = False  # whether a layer might be cut in two
    splits_backward: bool = False

    def describe(self) -> object:
        """All that the profile depends on, besides the device and the software."""
        config = {key: value for key, value in self.model.config.to_dict().items() if not key.startswith("_")}
        parts = [self._kind(name) for name in self._family.modules()]
        method: tuple[object, ...] = (
            str(self.autocast_dtype),
            self.compiling,
            LayerKernels.of(self.model).names,
            self._four_bit_settings(),
        )
        method += self.with_halves, self.splits_backward and self.compiling is not None, self._family.slicing_fault
        if self._shows_pictures:
            method += self.workload.pictures_in(1), self.workload.picture_tokens
        return config, parts, self._family.is_tied(self.model), self._sizes, self._labelled_share, method

    def measure(self) -> Profile:
        family = self._family
        device, vocabulary, by_name = self.device, self._config.vocab_size, dict[str, list[Layer]]()
        with private_randomness(0, device), torch.enable_grad():
            microbatches = [self._random_microbatch(*size) for size in self._sizes]
            update_rate = update_ms_per_byte(sum(p.nbytes for p in self.model.parameters() if p.requires_grad), device)
            first_stage, last_stage = (family.embedding, *family.before), (*family.after, family.head)
            # The cut turns on what the head costs beside the commonest layer, so those two are timed together.
            commonest, *rarer = self._alike_layers()
            for parts in ([commonest, *self._timed_head], *([names] for names in rarer)):
                by_name |= self._measure_parts(parts, microbatches)
            for names in filter(None, (first_stage, family.after)):
                by_name |= self._shared_out(names, _measure(self._profiler_of(names), microbatches))
            if self._shows_pictures:
                by_name |= self._measure_tower()
            shape, dtype = shape_of(self.model), self.autocast_dtype or self._dtype(embedding_weight(self.model))
            for alike in (commonest, *rarer) * shape.takes_slices:
                own = shape.layers[family.layers.index(alike[0])]
                by_name |= dict.fromkeys(alike, with_attention(by_name[alike[0]], microbatches, own, dtype))

        for name in set(family.non_text_modules) - by_name.keys():
            size = sum(map(stored_bytes, self.model.get_submodule(name).parameters()))
            by_name[name] = [Layer(name, 0.0, 0.0, 0, size, 0, recompute_ms=0.0)] * len(microbatches)
        if not family.predicts_tokens:  # such a head takes next to no time
            weights = list(self.model.get_submodule(family.head).parameters())
            sizes = sum(map(stored_bytes, weights)), sum(weight.nbytes for weight in weights if weight.requires_grad)
            by_name[family.head] = [Layer(family.head, 0.0, 0.0, 0, *sizes, recompute_ms=0.0)] * len(microbatches)

        def part(name: str, index: int) -> Layer:
            layer = by_name[name][index]
            chunk = chunk_tokens(LOGITS_PER_CHUNK, vocabulary, self._labelled_share) if name == family.head else None
            place = family.layer_of(name)
            names = [half.name for half in family.halves[place[0]]] if place and layer.halves else []
            halves = tuple(replace(half, update_ms=update_rate * half.trained) for half in layer.halves)
            timed = replace(layer, update_ms=update_rate * layer.trained, chunk_tokens=chunk, halves=halves)
            if place and shape.passed:
                size = self._dtype(embedding_weight(self.model)).itemsize
                timed = replace(timed, output_bytes=math.prod(self._sizes[index]) * shape.passed[place[0]] * size)
            return timed.named(name, names)

        table = self.model.get_submodule(family.head if family.predicts_tokens else family.embedding)
        stored = self._dtype(cast(torch.Tensor, table.weight))
        first, *longer = (
            Profile(
                tuple(part(name, index) for name in family.layers),
                embedding=tuple(part(name, index) for name in (*family.non_text_modules, *first_stage)),
                head=tuple(part(name, index) for name in last_stage),
                tied=family.is_tied(self.model),
                cast_ratio=min(1.0, (self.autocast_dtype or stored).itemsize / stored.itemsize),
                tokens=documents * length,
                trained_size=min(
                    (self._dtype(p).itemsize for p in self.model.parameters() if p.requires_grad), default=4
                ),
                slicer=shape.slicer(on_cpu=device.type == "cpu") if shape.takes_slices else None,
            )
            for index, (documents, length) in enumerate(self._sizes)
        )
        return replace(first, longer=tuple(longer))

    def confirms(self, profile: Profile) -> bool:
        """Whether the parts that the plan turns on still take the time that `profile` says."""
        by_size = [{part.name: part for part in one.parts()} for one in (profile, *profile.longer)]
        with private_randomness(0, self.device), torch.enable_grad():
            microbatches = [self._random_microbatch(*size) for size in self._sizes]
            for alike in (self._alike_layers()[0], *self._timed_head):
                profiler = self._profiler(alike)
                holds = profiler.still_takes(microbatches, [parts[alike[0]] for parts in by_size])
                _free_weights(profiler)
                if not holds:
                    return False
        return True

    def _alike_layers(self) -> list[list[str]]:
        """The commonest first. Layers of one kind cost the same, so the first of each stand for the rest."""
        kinds: dict[object, list[str]] = {}
        for name in self._family.layers:
            kinds.setdefault(self._kind(name), []).append(name)
        return sorted(kinds.values(), key=len, reverse=True)

    def _measure_parts(
        self, parts: Sequence[Sequence[str]], microbatches: Sequence[Microbatch]
    ) -> dict[str, list[Layer]]:
        """Each part names modules that are alike. Only the first may be of layers."""
        family, profilers = self._family, [self._profiler(alike) for alike in parts]
        if self.with_halves and family.halves and (place := family.layer_of(self._representatives(parts[0])[0])):
            profilers.append(self._profiler_of([family.layers[place[0]]], half=family.halves[place[0]][0].name))
        measured = measure_in_turns(profilers, microbatches)
        for profiler in profilers:
            _free_weights(profiler)
        if len(measured) > len(parts):
            measured[0] = list(map(Layer.in_halves, measured[0], measured.pop()))
        return {name: layers for alike, layers in zip(parts, measured, strict=True) for name in alike}

    def _measure_tower(self) -> dict[str, list[Layer]]:
        """One picture is timed, and a micro-batch is taken to hold its share of the workload's."""
        shape = tower_shape(self.model)
        skeleton, tokens = self._skeleton(shape.modules), self.workload.picture_tokens or shape.tokens
        keep_only(skeleton, shape.modules)
        nn.Module.to(skeleton, self.device).train()
        chunk = TowerChunk(skeleton.get_submodule(self._family.backbone), tokens, self.device)
        profiler = ChunkProfiler(
            chunk, skeleton, is_first=True, options=StepOptions(autocast_dtype=self.autocast_dtype)
        )
        fuse_lora(skeleton, profiler.router.casts)
        [one] = _measure(profiler, [chunk.picture])
        scaled = [one.times(self.workload.pictures_in(math.prod(size))) for size in self._sizes]
        return self._shared_out(shape.modules, scaled)

    def _shared_out(self, names: Sequence[str], together: Sequence[Layer]) -> dict[str, list[Layer]]:
        """Of parts that can only run together, the first stands for the work of all. Each has its own weights."""
        found = {}
        for name in names:
            weights = list(self.model.get_submodule(name).parameters())
            sizes = [self._stored_bytes(weight) for weight in weights]
            trained = sum(size for size, weight in zip(sizes, weights, strict=True) if weight.requires_grad)
            own = together if name == names[0] else [Layer(name, 0.0, 0.0, 0, 0, recompute_ms=0.0)] * len(together)
            found[name] = [replace(layer, parameter_bytes=sum(sizes), trainable_bytes=trained) for layer in own]
        return found

    def _stored_bytes(self, weight: Tensor) -> int:
        return stored_bytes(weight) if is_quantized(weight) else weight.numel() * self._dtype(weight).itemsize

    def _representatives(self, alike: Sequence[str]) -> Sequence[str]:
        """The first layer may get its input from parts that come before it, so the others are preferred."""
        family = self._family
        others = [name for name in alike if name != family.layers[0] or not family.before] or alike
        is_small = sum(p.nbytes for p in self.model.get_submodule(alike[0]).parameters()) < _SMALL_LAYER_BYTES
        return others[: 1 + (is_small and not family.shared_keys)]

    def _profiler(self, alike: Sequence[str]) -> ChunkProfiler:
        wholes = self._representatives(alike)
        return self._profiler_of(wholes, uses=_TIMED_DOCUMENTS * len(alike) / len(wholes))

    def _skeleton(self, names: Sequence[str]) -> PreTrainedModel:
        """A model that has weights in these parts alone."""
        skeleton = empty_like(self.model)
        for name in names:
            skeleton.set_submodule(name, self._stand_in(self.model.get_submodule(name), skeleton.config))
        return skeleton

    def _profiler_of(
        self, wholes: Sequence[str], half: str | None = None, uses: float = _TIMED_DOCUMENTS
    ) -> ChunkProfiler:
        skeleton = self._skeleton(wholes)
        chunk = ModelChunk(skeleton, names := [half] if half else wholes, self.device)
        chunk.activation_dtype = self._dtype(embedding_weight(self.model))
        keep_only(skeleton, names)
        nn.Module.to(skeleton, self.device).train()

        is_first, layers = names[0] == self._family.embedding, len(names) * (wholes[0] in self._family.layers)
        objective, options = cross_entropy_of(skeleton), StepOptions(autocast_dtype=self.autocast_dtype)
        how = self.compiling, self.splits_backward, 0 if half else uses
        profiler = ChunkProfiler(chunk, skeleton, is_first, layers, objective, options, *how)
        fuse_lora(skeleton, profiler.router.casts)
        spare_table_copies(skeleton)
        cast_experts(skeleton, profiler.router.casts)
        return profiler

    def _stand_in(self, module: nn.Module, config: PreTrainedConfig) -> nn.Module:
        substitutes: dict[int, object] = {id(self._config): config.get_text_config()}
        for linear in filter(is_quantized_linear, module.modules()):
            substitutes[id(linear.weight)] = random_quantized_weight(
                linear, embedding_weight(self.model).dtype, self.device
            )
        for _, experts, attribute in quantized_stacks(module):
            shape = unpacked_shape(stack := getattr(experts, attribute))
            matrix = torch.empty(shape[1:], dtype=embedding_weight(self.model).dtype).uniform_(-0.02, 0.02)
            substitutes[id(stack)] = quantize_like(stack, matrix.expand(shape), self.device)
        for parameter in (parameter for parameter in module.parameters() if not is_quantized(parameter)):
            values = torch.empty(parameter.shape, dtype=self._dtype(parameter), device=self.device)
            substitutes[id(parameter)] = nn.Parameter(values.uniform_(-0.02, 0.02), parameter.requires_grad)
        for buffer in filter(lambda buffer: buffer.is_meta, module.buffers()):
            substitutes[id(buffer)] = torch.zeros_like(buffer, device=self.device)
        attributes = (value for part in module.modules() for value in vars(part).values())
        # Pruning leaves a computed weight on its module, and only leaves can be copied.
        substitutes |= {
            id(value): value.detach() for value in attributes if isinstance(value, Tensor) and value.grad_fn
        }
        stand_in = copy.deepcopy(module, substitutes)
        vars(stand_in)["gradient_checkpointing"] = False  # what to recompute is the planner's to say
        return stand_in

    def _random_microbatch(self, documents: int, length: int) -> Microbatch:
        vocabulary = self._config.vocab_size
        input_ids = torch.randint(min(vocabulary, len(embedding_weight(self.model))), (documents, length))
        labels = input_ids.clone()
        labels[:, : round(length * (1 - self._labelled_share))] = NO_LABEL
        batch = split_documents({"input_ids": input_ids, "labels": labels}, vocabulary)
        in_rows = not self._family.packs
        return batch.pack(
            [Chain.in_one_piece(list(range(documents)), batch.lengths)],
            1 / input_ids.numel(),
            self.device,
            in_rows=in_rows,
        )[0]

    def _kind(self, name: str) -> object:
        module = self.model.get_submodule(name)
        return (
            dict(zip(self._family.layers, layer_types(self.model), strict=True)).get(name),
            tuple((key, tuple(p.shape), str(self._dtype(p)), p.requires_grad) for key, p in module.named_parameters()),
            tuple((type(child).__name__, child.extra_repr()) for child in module.modules()),
        )

    def _four_bit_settings(self) -> list[str]:
        linears: Any = filter(is_4bit_linear, self.model.modules())
        return sorted({f"{linear.compute_dtype} {linear.weight.compress_statistics}" for linear in linears})

    def _dtype(self, weight: torch.Tensor) -> torch.dtype:
        """An adapter may compute its module's `weight` from a frozen one, whose dtype that keeps."""
        is_trained = isinstance(weight, nn.Parameter) and weight.requires_grad
        return torch.float32 if self.master_weights and is_trained else weight.dtype

    @property
    def _sizes(self) -> list[tuple[int, int]]:
        """As (documents, length): the smallest micro-batch and a larger one, or where that is too slow, a smaller.

        A slice comes first where it is far shorter than both, as they would not show its fixed cost.
        """
        most = _MOST_TOKENS.get(self.device.type, _MOST_TOKENS["cpu"])
        length = max(2, min(self.workload.document_length, most, position_limit(self.model) or most))
        documents = min(_MOST_DOCUMENTS, most // length)
        sizes = [(1, length), (documents, length)] if documents > 1 else [(1, length // 2), (1, length)]
        shortest_slice = LEAST_SLICE_TOKENS[self.device.type == "cpu"]
        return [(1, shortest_slice)] * (length >= SHORT_DOCUMENT * shortest_slice) + sizes

    @property
    def _shows_pictures(self) -> bool:
        return bool(self.workload.pictures and self._family.sight)

    @property
    def _timed_head(self) -> list[list[str]]:
        return [[self._family.head]] if self._family.predicts_tokens else []

    @property
    def _labelled_share(self) -> float:
        return round(self.workload.labelled_share, 2)

    @functools.cached_property
    def _family(self) -> Family:
        return Family.of(self.model)

    @functools.cached_property
    def _config(self) -> PreTrainedConfig:
        return self.model.config.get_text_config()


def _measure(profiler: ChunkProfiler, microbatches: Sequence[Any]) -> list[Layer]:
    [layers] = measure_in_turns([profiler], microbatches)
    _free_weights(profiler)
    return layers


def _free_weights(profiler: ChunkProfiler) -> None:
    """At once: a chunk is in a reference cycle."""
    for parameter in profiler.parameters:
        parameter.data = parameter.new_empty(0)
        parameter.grad = None
