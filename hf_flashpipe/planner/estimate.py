"""A Llama-style model's profile from its dimensions and a device's peak rates, with no weights and no device."""

import math
from dataclasses import dataclass, replace

from hf_flashpipe.planner.hardware import Device
from hf_flashpipe.planner.profile import Layer, Profile, Workload

LAYER_KERNELS = ("liger", "compiled", "stock")

_FLOAT32 = 4
_LAUNCH_MS = 0.6  # to queue one pass of a layer from Python, which a fast device then waits for
_ATTENTION_EFFICIENCY = 0.7  # beside that of a matrix product
_LOGIT_PASSES = 6  # by the head's products and the loss
_UPDATE_PASSES = 12  # over a trainable weight's size, by scaling, clipping and a fused AdamW


@dataclass(frozen=True)
class Shape:
    hidden: int
    intermediate: int
    query_width: int
    key_width: int
    vocabulary: int
    linears: tuple[tuple[int, int], ...]  # a layer's, as (in, out), attention's first
    windows: tuple[int | None, ...]  # by layer
    names: tuple[str, ...]  # of the embedding, each layer, the norm and the head
    tied: bool
    biases: int  # of a layer
    norm_weights: int  # of a layer
    normalised: tuple[int, int]  # per token and layer: elements of the residual stream, and of projections
    logits_per_chunk: int
    caps_logits: bool = False
    normalises_outputs: bool = False  # of attention and the MLP, as Gemma does, whose norms also scale in float32

    @property
    def fuses_projections(self) -> bool:
        return (self.hidden, self.query_width + 2 * self.key_width) in self.linears[:2]

    def document_cost(self, length: int) -> float:
        """Proportional to a layer's arithmetic on it."""
        return length + self.query_width / sum(inputs * outputs for inputs, outputs in self.linears) * length**2


@dataclass(frozen=True)
class Method:
    """How the model is trained. Sizes are bytes per element."""

    weight_size: int = _FLOAT32
    compute_size: int = 2
    lora_rank: int | None = None  # of float32 adapters on every linear layer but the head; all else is then frozen
    triton_loss: bool = True  # which needs no memory beside the logits. The other works in float32
    layer_kernels: str = "stock"  # one of `LAYER_KERNELS`: what runs the norms, the rotation and the activation


def estimate_profile(shape: Shape, method: Method, device: Device, workload: Workload) -> Profile:
    """At micro-batches from a part of a document up to the whole batch."""
    length = workload.document_length
    sizes = sorted({max(1, length // 8), *(length << power for power in range(workload.documents.bit_length() + 1))})
    first, *longer = (
        _Estimate(shape, method, device, tokens, min(tokens, length), workload.labelled_share).profile()
        for tokens in sizes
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
    labelled_share: float

    def profile(self) -> Profile:
        embedding, *names, norm, head = self.shape.names
        by_window = {window: self._layer(window) for window in set(self.shape.windows)}
        return Profile(
            tuple(replace(by_window[size], name=name) for name, size in zip(names, self.shape.windows, strict=True)),
            embedding=(self._embedding(embedding),),
            head=(self._norm(norm), self._head(head)),
            tied=self.shape.tied,
            cast_ratio=min(1.0, self.method.compute_size / self.method.weight_size),
            tokens=self.tokens,
        )

    def _layer(self, window: int | None) -> Layer:
        shape, tokens, rank = self.shape, self.tokens, self.method.lora_rank or 0
        stored, computed = self.method.weight_size, self.method.compute_size
        weights, widest = sum(inputs * outputs for inputs, outputs in shape.linears), shape.hidden * shape.intermediate
        inputs, outputs = map(sum, zip(*shape.linears, strict=True))
        adapters, is_compiled = rank * (inputs + outputs), self.method.layer_kernels == "compiled"
        # A compiled layer casts its weights in each forward, keeps the casts, and can't split its backward.
        cast_bytes = self._cast_bytes(weights) + adapters * computed * (computed != _FLOAT32)
        splits = self._is_full and not is_compiled

        product_ms = self._product_ms(tokens, weights)
        seen = self.length / 2 if window is None else min(self.length / 2, window)
        attention_ms = self._arithmetic_ms(4 * tokens * seen * shape.query_width) / _ATTENTION_EFFICIENCY
        # An adapter reads the input and writes the output once. Compiled, it reads two outputs to add them.
        adapter_ms = self._memory_ms(tokens * computed * (inputs + outputs * (4 if is_compiled else 1)) * bool(rank))
        costly_ms = product_ms + attention_ms + adapter_ms
        other_ms = self._memory_ms(tokens * self._elementwise_bytes) + self._cast_ms(weights) * is_compiled
        launch_ms = _LAUNCH_MS * (2 if rank else 1)
        forward_ms = max(launch_ms, costly_ms + other_ms)
        weight_ms = max(product_ms, self._memory_ms(2 * stored * weights)) * self._is_full
        backward_ms = max(launch_ms, product_ms + 2.5 * attention_ms + 2 * adapter_ms + 1.5 * other_ms) + weight_ms
        projected = shape.query_width + 2 * shape.key_width  # which a selective checkpoint copies
        return self._part(
            "",
            (weights + shape.biases + shape.norm_weights) * stored,
            adapters * _FLOAT32,
            forward_ms=forward_ms,
            backward_ms=backward_ms,
            weight_backward_ms=weight_ms * splits,
            # A checkpoint stops before the last product, unless a norm needs its result.
            recompute_ms=forward_ms - product_ms * widest / weights * (not shape.normalises_outputs),
            selective_ms=forward_ms - costly_ms + self._memory_ms(2 * tokens * computed * projected),
            saved_bytes=tokens * self._saved_bytes + cast_bytes * is_compiled,
            selective_saved_bytes=tokens * self._selectively_saved_bytes,
            deferred_bytes=tokens * (self._linear_input_bytes + computed * outputs) * splits,
            working_bytes=tokens * (2 * computed * shape.intermediate + stored * shape.hidden)
            + self._cast_bytes(widest),
            cast_bytes=cast_bytes * (not is_compiled),
            cast_ms=2 * self._cast_ms(weights) * (not is_compiled),
        )

    # The next five are for one token in one layer.

    @property
    def _linear_input_bytes(self) -> int:
        """Each linear layer keeps its own copy of an input that had to be cast; others share theirs."""
        shape, method = self.shape, self.method
        if method.weight_size != method.compute_size and method.layer_kernels != "compiled":
            return method.compute_size * sum(inputs for inputs, _ in shape.linears)
        return method.compute_size * (2 * shape.hidden + shape.query_width + shape.intermediate)

    @property
    def _low_rank_bytes(self) -> int:
        return self.method.compute_size * (self.method.lora_rank or 0) * len(self.shape.linears)

    @property
    def _saved_bytes(self) -> int:
        shape, stored, computed = self.shape, self.method.weight_size, self.method.compute_size
        attention = 2 * shape.key_width + shape.query_width
        attention += (shape.query_width + shape.key_width) * shape.fuses_projections  # values are a view
        activation = (2 if self._is_fused else 3) * shape.intermediate
        sizes = (self._norm_bytes(size, self._is_fused) for size in (stored, computed))
        normalised = sum(count * size for count, size in zip(shape.normalised, sizes, strict=True))
        return self._linear_input_bytes + self._low_rank_bytes + computed * (attention + activation) + normalised

    @property
    def _selectively_saved_bytes(self) -> int:
        shape = self.shape
        products = sum(outputs for _, outputs in shape.linears) - shape.hidden * (not shape.normalises_outputs)
        results = self.method.compute_size * (products + shape.query_width)
        return self.method.weight_size * shape.hidden + results + self._low_rank_bytes

    @property
    def _elementwise_bytes(self) -> int:
        """Read and written in a forward. Unfused, that is about three passes over what is saved."""
        shape, stored, computed = self.shape, self.method.weight_size, self.method.compute_size
        if not self._is_fused:
            return 3 * self._saved_bytes
        norms = 2 * (stored * shape.normalised[0] + computed * shape.normalised[1])
        rotation, activation = 2 * computed * (shape.query_width + shape.key_width), 3 * computed * shape.intermediate
        input_casts = 5 * shape.hidden * (stored + computed) * (stored != computed)
        return norms + rotation + activation + input_casts + 2 * shape.hidden * (2 * stored + computed)  # the residual

    def _embedding(self, name: str) -> Layer:
        size = self.shape.vocabulary * self.shape.hidden * self.method.weight_size
        # A float32 gradient is added row by row. In half precision a dense one is made, and then added.
        gradient = (self._output_bytes if self.method.weight_size == _FLOAT32 else size) * self._is_full
        forward_ms, backward_ms = self._memory_ms(2 * self._output_bytes), self._memory_ms(4 * gradient)
        return self._part(
            name, size, forward_ms=forward_ms, backward_ms=backward_ms, saved_bytes=0, working_bytes=gradient
        )

    def _norm(self, name: str) -> Layer:
        is_fused = self.method.layer_kernels == "liger"  # only layers are compiled
        saved = self.tokens * self.shape.hidden * self._norm_bytes(self.method.weight_size, is_fused)
        size, pass_ms = self.shape.hidden * self.method.weight_size, self._memory_ms(4 * saved)
        return self._part(name, size, forward_ms=pass_ms, backward_ms=pass_ms, saved_bytes=saved)

    def _head(self, name: str) -> Layer:
        shape, labelled = self.shape, self.tokens * self.labelled_share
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
            chunk_tokens=chunk_tokens(shape.logits_per_chunk, shape.vocabulary, self.labelled_share),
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
        return _FLOAT32 + (_FLOAT32 if self.shape.normalises_outputs else size) * self._is_full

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
