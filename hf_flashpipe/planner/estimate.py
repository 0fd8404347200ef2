"""A language model's profile from its dimensions and a device's peak rates, with no weights and no device."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hf_flashpipe.planner.hardware import Device
from hf_flashpipe.planner.profile import Layer, Profile, Workload
from hf_flashpipe.planner.slices import LEAST_SLICE_TOKENS, AttentionCost, Slicer, count_pairs

LAYER_KERNELS = ("liger", "compiled", "stock")

_FLOAT32 = 4
_LAUNCH_MS = 0.6  # to queue one pass of a layer from Python, which a fast device then waits for
_ATTENTION_EFFICIENCY = 0.7  # beside that of a matrix product
_ATTENTION_BACKWARD = 2.5  # times its forward
# Over a step, the time of attention's arithmetic beside a linear layer's: 1.2 to 2.5, by the device and the method.
_ATTENTION_WEIGHT = 1.7
_SAVED_BY_A_TOWER_LAYER = 17  # times its width, for each patch: the inputs of its norms, products and activation
_SLICE_SIZES = (256, 512, 1024, 2048)
_LOGIT_PASSES = 6  # by the head's products and the loss
_UPDATE_PASSES = 12  # over a trainable weight's size, by scaling, clipping and a fused AdamW


class Heads(NamedTuple):
    """As the attention kernel gets them. Latent attention has expanded its keys by then."""

    queries: int = 0
    keys: int = 0
    dim: int = 0

    @property
    def kept_values(self) -> int:
        """For each token: its key and its value."""
        return 2 * self.keys * self.dim


@dataclass(frozen=True)
class LayerShape:
    hidden: int
    intermediate: int  # for one token, over all the experts that it goes to
    query_width: int  # 0 without attention
    key_width: int
    linears: tuple[tuple[int, int], ...]  # as (in, out), attention's first
    window: int | None
    other_weights: int  # biases, norms, routers and convolutions
    normalised: tuple[int, int]  # per token: elements of the residual stream, and of projections
    normalises_outputs: bool = False  # of attention and the MLP, as Gemma does, whose norms also scale in float32
    expert_linears: tuple[tuple[int, int], ...] = ()  # of one expert
    experts: int = 0
    experts_per_token: int = 0
    groups_experts: bool = False  # whether flashpipe's forward can take them, and so quantize and adapt them in place
    attention: "LayerShape | None" = None  # its first half, if it may be cut there
    is_attention: bool = False  # whether this is such a half
    heads: Heads = Heads()  # noqa: RUF009
    state_values: int = 0  # in a recurrent layer's state

    @property
    def fuses_projections(self) -> bool:
        return (self.hidden, self.query_width + 2 * self.key_width) in self.linears[:2]

    @property
    def active_linears(self) -> tuple[tuple[int, int], ...]:
        """Those that one token goes through."""
        return self.linears + self.expert_linears * self.experts_per_token

    def carried(self, compute_size: int) -> dict[str, Any]:
        """The fields of its `Layer` that say what it keeps for later slices."""
        return {
            "window": self.window,
            "key_bytes": self.heads.kept_values * compute_size,
            "key_gradient_bytes": self.heads.kept_values * _FLOAT32,
            "state_bytes": self.state_values * _FLOAT32,
        }


@dataclass(frozen=True)
class TowerShape:
    """A vision tower and its projector."""

    modules: tuple[str, ...]  # the largest first
    weights: int
    layers: int
    width: int
    patches_per_token: int
    tokens: int  # of a picture of its usual size


@dataclass(frozen=True)
class Shape:
    hidden: int
    vocabulary: int
    layers: tuple[LayerShape, ...]
    names: tuple[str, ...]  # of the embedding, each layer and the head
    before: tuple[tuple[str, int], ...]  # the first stage's other parts, with their numbers of weights
    after: tuple[tuple[str, int], ...]  # the last stage's: the norm
    idle: tuple[tuple[str, int], ...]  # that text never reaches
    tied: bool
    logits_per_chunk: int
    values_dequantized: int = 0  # of frozen experts, at a time
    caps_logits: bool = False
    halves: tuple[tuple[str, ...], ...] = ()  # their names, by layer
    packs: bool = True  # whether documents can share a row
    takes_slices: bool = True
    tower: TowerShape | None = None
    passed: tuple[int, ...] = ()  # by layer, the values that it passes on for a token, if not just `hidden`

    def slicer(self, *, on_cpu: bool) -> Slicer:
        products = sum(count_weights(layer.active_linears) for layer in self.layers) + self.hidden * self.vocabulary
        widths = Counter[int | None]()
        for layer in self.layers:
            widths[layer.window] += layer.query_width
        costs = (AttentionCost(2 * _ATTENTION_WEIGHT * width / products, window) for window, width in widths.items())
        return Slicer(tuple(costs), LEAST_SLICE_TOKENS[on_cpu], self.packs)


def count_weights(linears: tuple[tuple[int, int], ...]) -> int:
    return sum(inputs * outputs for inputs, outputs in linears)


@dataclass(frozen=True)
class Method:
    """How the model is trained. Sizes are bytes per element."""

    weight_size: int = _FLOAT32
    compute_size: int = 2
    lora_rank: int | None = None  # of float32 adapters on every linear layer but the head; all else is then frozen
    triton_loss: bool = True  # which needs no memory beside the logits. The other works in float32
    layer_kernels: str = "stock"  # one of `LAYER_KERNELS`: what runs the norms, the rotation and the activation
    quantized_size: float | None = None  # of the layers' linear weights, scales included
    quantizes_experts: bool = False
    trains_tower: bool = False  # or its adapters
    splits_backward: bool = False  # whether compiled layers are to hand out their weight gradients


def estimate_profile(shape: Shape, method: Method, device: Device, workload: Workload) -> Profile:
    """At micro-batches from a part of a document up to the whole batch."""
    length = workload.document_length
    # A slice is a part too, and may be so short that the device waits for its kernels to be launched.
    parts = {max(1, length // 8), *(size for size in _SLICE_SIZES if size < length)}
    sizes = sorted({*parts, *(length << power for power in range(workload.documents.bit_length() + 1))})
    first, *longer = (
        _Estimate(shape, method, device, tokens, min(tokens, length), workload).profile() for tokens in sizes
    )
    return replace(first, longer=tuple(longer))


@dataclass(frozen=True)
class _Estimate:
    """Matrix products run at the device's arithmetic rate, and everything else at its memory's."""

    shape: Shape
    method: Method
    device: Device
    tokens: int
    length: int
    workload: Workload

    def profile(self) -> Profile:
        shape, (embedding, *names, head) = self.shape, self.shape.names
        by_kind = {kind: self._with_halves(kind) for kind in set(shape.layers)}
        layers = [
            by_kind[kind].named(name, halves)
            for name, kind, halves in itertools.zip_longest(names, shape.layers, shape.halves)
        ]
        for index, width in enumerate(shape.passed):
            layers[index] = replace(layers[index], output_bytes=self._output_bytes * width // shape.hidden)
        return Profile(
            tuple(layers),
            embedding=(
                *itertools.starmap(self._beside_text, shape.idle),
                self._embedding(embedding),
                *itertools.starmap(self._norm, shape.before),
            ),
            head=(*itertools.starmap(self._norm, shape.after), self._head(head)),
            tied=self.shape.tied,
            cast_ratio=min(1.0, self.method.compute_size / self.method.weight_size),
            tokens=self.tokens,
            trained_size=self.method.weight_size if self._is_full else _FLOAT32,
            slicer=shape.slicer(on_cpu=False) if shape.takes_slices else None,
        )

    def _with_halves(self, shape: LayerShape) -> Layer:
        whole = self._layer(shape)
        if shape.attention is None:
            return whole
        # Alone, a half still adds the other's zeros to the residual stream.
        first, added_ms = self._layer(shape.attention), self._memory_ms(2 * self._output_bytes)
        return whole.in_halves(replace(first, forward_ms=first.forward_ms + added_ms), added_ms)

    def _layer(self, shape: LayerShape) -> Layer:
        tokens, rank, quantized = self.tokens, self.method.lora_rank or 0, self.method.quantized_size
        stored, computed = self.method.weight_size, self.method.compute_size
        weights, experts = count_weights(shape.linears), shape.experts * count_weights(shape.expert_linears)
        active, widest = count_weights(shape.active_linears), shape.hidden * shape.intermediate
        inputs, outputs = (sum(sizes[side] for sizes in shape.active_linears) for side in (0, 1))
        adapters = rank * sum(map(sum, shape.linears + shape.expert_linears * shape.experts))
        is_compiled = self.method.layer_kernels == "compiled"
        # A compiled layer casts its weights in each forward and keeps the casts. It copies what it defers.
        cast_weights = weights * (not quantized) + experts * (not rank)
        cast_bytes = self._cast_bytes(cast_weights) + adapters * computed * (computed != _FLOAT32)
        splits = self._is_full and (self.method.splits_backward or not is_compiled)
        deferred_bytes = tokens * (self._linear_input_bytes(shape) + computed * outputs) * splits
        # Elsewhere PEFT adds the adapters to a copy of all the experts, which the backward needs.
        copied = rank * shape.experts * sum(map(sum, shape.expert_linears)) if shape.groups_experts else experts
        copied_bytes = copied * computed * bool(rank)
        in_4_bits = experts * (shape.groups_experts and self.method.quantizes_experts)
        if rank and shape.groups_experts:  # a few of them, and the gradient of each token's rows
            beside_experts = (
                min(experts, self.shape.values_dequantized) + 2 * tokens * shape.experts_per_token * shape.hidden
            )
            beside_experts *= computed
        else:
            beside_experts = 2 * (copied_bytes or self._cast_bytes(experts))

        read = weights + min(experts, tokens * (active - weights))
        product_ms = max(self._arithmetic_ms(2 * tokens * active), self._memory_ms(read * computed))
        product_ms += self._memory_ms((weights + in_4_bits) * (quantized + computed) if quantized else 0)
        product_ms += self._memory_ms(2 * copied_bytes)
        pair_ms = self._arithmetic_ms(4 * shape.query_width) / _ATTENTION_EFFICIENCY
        attention_ms = pair_ms * count_pairs(self.length, shape.window) * tokens / self.length
        # An adapter reads the input and writes the output once. Compiled, it reads two outputs to add them.
        adapter_ms = self._memory_ms(tokens * computed * (inputs + outputs * (4 if is_compiled else 1)) * bool(rank))
        costly_ms = product_ms + attention_ms + adapter_ms
        other_ms = self._memory_ms(tokens * self._elementwise_bytes(shape)) + self._cast_ms(cast_weights) * is_compiled
        launch_ms = _LAUNCH_MS * (2 if rank else 1) / (1 + shape.is_attention)
        forward_ms = max(launch_ms, costly_ms + other_ms)
        weight_ms = max(product_ms, self._memory_ms(2 * stored * (weights + experts))) * self._is_full
        attention_backward_ms = _ATTENTION_BACKWARD * attention_ms
        backward_ms = max(launch_ms, product_ms + attention_backward_ms + 2 * adapter_ms + 1.5 * other_ms) + weight_ms
        # The key's, value's and up projection's gradients are widened too, though they made no cast of their own.
        backward_ms += 1.5 * self._memory_ms(tokens * (3 - shape.is_attention) * self._input_cast_bytes(shape))
        backward_ms += self._memory_ms(2 * deferred_bytes) * is_compiled
        projected = shape.query_width + 2 * shape.key_width  # which a selective checkpoint copies
        return self._part(
            "",
            round((weights + in_4_bits) * (quantized or stored)) + (experts - in_4_bits + shape.other_weights) * stored,
            adapters * _FLOAT32,
            forward_ms=forward_ms,
            backward_ms=backward_ms,
            weight_backward_ms=weight_ms * splits * (weights / max(1, active)),
            # A checkpoint stops before the last product, unless a norm needs its result.
            recompute_ms=forward_ms - product_ms * widest / max(1, active) * (not shape.normalises_outputs),
            selective_ms=forward_ms - costly_ms + self._memory_ms(2 * tokens * computed * projected),
            saved_bytes=tokens * self._saved_bytes(shape) + cast_bytes * is_compiled + copied_bytes,
            selective_saved_bytes=tokens * self._selectively_saved_bytes(shape),
            deferred_bytes=deferred_bytes,
            working_bytes=tokens * (2 * computed * shape.intermediate + stored * shape.hidden)
            + (max(map(math.prod, shape.linears), default=0) * computed if quantized else self._cast_bytes(widest))
            + beside_experts,
            cast_bytes=cast_bytes * (not is_compiled),
            cast_ms=2 * self._cast_ms(cast_weights) * (not is_compiled),
            attention_ms=attention_ms,
            attention_backward_ms=attention_backward_ms,
            pair_ms=pair_ms,
            pair_backward_ms=_ATTENTION_BACKWARD * pair_ms,
            **shape.carried(computed),
        )

    # The next six are for one token in one layer.

    def _linear_input_bytes(self, shape: LayerShape) -> int:
        """Linear layers that read the same input share it, or its cast."""
        mixed, normed = shape.query_width or shape.hidden, 2 - shape.is_attention
        return self.method.compute_size * (
            (normed + shape.experts_per_token) * shape.hidden + mixed + shape.intermediate
        )

    def _low_rank_bytes(self, shape: LayerShape) -> int:
        return self.method.compute_size * (self.method.lora_rank or 0) * len(shape.linears)

    def _saved_bytes(self, shape: LayerShape) -> int:
        stored, computed = self.method.weight_size, self.method.compute_size
        attention = 2 * shape.key_width + shape.query_width
        attention += (shape.query_width + shape.key_width) * shape.fuses_projections  # values are a view
        attention = attention or 2 * sum(outputs for _, outputs in shape.linears[:2])  # a recurrent layer's, roughly
        activation = (2 if self._is_fused and not shape.experts else 3) * shape.intermediate
        activation += shape.experts_per_token * shape.hidden  # each one's output, for the router's gradient
        sizes = (self._norm_bytes(size, self._is_fused) for size in (stored, computed))
        normalised = sum(count * size for count, size in zip(shape.normalised, sizes, strict=True))
        return (
            self._linear_input_bytes(shape)
            + self._low_rank_bytes(shape)
            + computed * (attention + activation)
            + normalised
        )

    def _selectively_saved_bytes(self, shape: LayerShape) -> int:
        products = sum(outputs for _, outputs in shape.linears) - shape.hidden * (not shape.normalises_outputs)
        results = self.method.compute_size * (products + shape.query_width)
        return self.method.weight_size * shape.hidden + results + self._low_rank_bytes(shape)

    def _elementwise_bytes(self, shape: LayerShape) -> int:
        """Read and written in a forward. Unfused, that is about three passes over what is saved."""
        stored, computed = self.method.weight_size, self.method.compute_size
        if not self._is_fused:
            return 3 * self._saved_bytes(shape)
        norms = 2 * (stored * shape.normalised[0] + computed * shape.normalised[1])
        rotation, activation = 2 * computed * (shape.query_width + shape.key_width), 3 * computed * shape.intermediate
        input_casts = (2 - shape.is_attention) * self._input_cast_bytes(shape)
        residual = (2 - shape.is_attention) * shape.hidden * (2 * stored + computed)
        return norms + rotation + activation + input_casts + residual

    def _input_cast_bytes(self, shape: LayerShape) -> int:
        stored, computed = self.method.weight_size, self.method.compute_size
        return shape.hidden * (stored + computed) * (stored != computed)

    def _beside_text(self, name: str, weights: int) -> Layer:
        """The tower's largest module stands for the work of all."""
        tower, size = self.shape.tower, weights * self.method.weight_size
        pictures = self.workload.pictures_in(self.tokens)
        if not (tower and pictures and name in tower.modules):
            return Layer(name, 0.0, 0.0, 0, size, 0)
        trains, rank, computed = self.method.trains_tower, self.method.lora_rank or 0, self.method.compute_size
        adapters = weights * 2 * rank // tower.width * _FLOAT32 * trains  # roughly, as if its layers were square
        trained = size * trains if self._is_full else adapters
        each = (self.workload.picture_tokens or tower.tokens) * tower.patches_per_token
        patches = pictures * each * (name == tower.modules[0])
        product_ms = self._arithmetic_ms(2 * patches * tower.weights)
        attention_ms = self._arithmetic_ms(4 * patches * each * tower.width * tower.layers) / _ATTENTION_EFFICIENCY
        layer_bytes = round(patches * tower.width * computed * _SAVED_BY_A_TOWER_LAYER)
        forward_ms = product_ms + attention_ms + self._memory_ms(3 * layer_bytes * tower.layers)
        return Layer(
            name,
            forward_ms,
            (forward_ms + product_ms * self._is_full + (_ATTENTION_BACKWARD - 1) * attention_ms) * trains,
            output_bytes=0,
            parameter_bytes=size + adapters,
            trainable_bytes=trained,
            update_ms=self._memory_ms(_UPDATE_PASSES * trained),
            saved_bytes=layer_bytes * tower.layers * trains,
            working_bytes=layer_bytes,
        )

    def _embedding(self, name: str) -> Layer:
        size = self.shape.vocabulary * self.shape.hidden * self.method.weight_size
        # A float32 gradient is added row by row. In half precision a dense one is made, and then added.
        gradient = (self._output_bytes if self.method.weight_size == _FLOAT32 else size) * self._is_full
        forward_ms, backward_ms = self._memory_ms(2 * self._output_bytes), self._memory_ms(4 * gradient)
        return self._part(
            name, size, forward_ms=forward_ms, backward_ms=backward_ms, saved_bytes=0, working_bytes=gradient
        )

    def _norm(self, name: str, weights: int) -> Layer:
        is_fused = self.method.layer_kernels == "liger"  # only layers are compiled
        saved = self.tokens * self.shape.hidden * self._norm_bytes(self.method.weight_size, is_fused)
        size, pass_ms = weights * self.method.weight_size, self._memory_ms(4 * saved)
        return self._part(name, size, forward_ms=pass_ms, backward_ms=pass_ms, saved_bytes=saved)

    def _head(self, name: str) -> Layer:
        shape, labelled = self.shape, self.tokens * self.workload.labelled_share
        weights, logits = shape.vocabulary * shape.hidden, labelled * shape.vocabulary
        chunks = max(1, math.ceil(logits / shape.logits_per_chunk))
        size = weights * self.method.weight_size
        per_chunk_ms = (2 + self._is_full) * self._product_ms(labelled / chunks, weights)
        per_logit = computed = self.method.compute_size
        if not self.method.triton_loss:
            per_logit += _FLOAT32 * ((computed != _FLOAT32) + shape.caps_logits)
        beside_cast = logits / chunks * computed + self._cast_bytes(weights)
        return self._part(
            name,
            size,
            forward_ms=chunks * per_chunk_ms + self._memory_ms(_LOGIT_PASSES * computed * logits),
            backward_ms=0.0,
            saved_bytes=0,
            working_bytes=round(max(logits / chunks * per_logit, beside_cast) + 3 * self._output_bytes),
            cast_bytes=self._cast_bytes(weights),
            cast_ms=2 * chunks * self._cast_ms(weights),
            chunk_tokens=chunk_tokens(shape.logits_per_chunk, shape.vocabulary, self.workload.labelled_share),
        )

    def _part(self, name: str, base_bytes: int, adapter_bytes: int = 0, **costs: float | None) -> Layer:
        trainable = base_bytes if self._is_full else adapter_bytes
        return Layer(
            name,
            output_bytes=self._output_bytes,
            parameter_bytes=base_bytes + adapter_bytes,
            trainable_bytes=trainable,
            update_ms=self._memory_ms(_UPDATE_PASSES * trainable),
            **costs,  # type: ignore[arg-type]
        )

    @property
    def _is_full(self) -> bool:
        return self.method.lora_rank is None

    @property
    def _output_bytes(self) -> int:
        return self.tokens * self.shape.hidden * self.method.weight_size

    @property
    def _is_fused(self) -> bool:
        return self.method.layer_kernels != "stock"

    def _norm_bytes(self, size: int, is_fused: bool) -> int:
        """Per element: the input. Unfused, that in float32 and, for the weight's gradient, the normalised values."""
        if is_fused:
            return size
        return _FLOAT32 + (_FLOAT32 if self.shape.layers[0].normalises_outputs else size) * self._is_full

    def _cast_bytes(self, weights: int) -> int:
        return weights * self.method.compute_size * (self.method.weight_size != self.method.compute_size)

    def _cast_ms(self, weights: int) -> float:
        return self._memory_ms(self._cast_bytes(weights) * (1 + self.method.weight_size / self.method.compute_size))

    def _product_ms(self, tokens: float, weights: int) -> float:
        return max(self._arithmetic_ms(2 * tokens * weights), self._memory_ms(weights * self.method.compute_size))

    def _arithmetic_ms(self, operations: float) -> float:
        peak = self.device.float32_flops if self.method.compute_size == _FLOAT32 else self.device.bf16_flops
        return 1000 * operations / (peak * self.device.efficiency)

    def _memory_ms(self, size: float) -> float:
        return 1000 * size / (self.device.memory_bandwidth * self.device.efficiency)


def chunk_tokens(logits_per_chunk: int, vocabulary: int, labelled_share: float) -> int | None:
    """The tokens, labelled or not, that fill one chunk of the loss."""
    return max(1, int(logits_per_chunk / vocabulary / labelled_share)) if labelled_share else None
