"""What a chunk costs, from the profile of its parts."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from hf_flashpipe.planner.profile import Layer, Profile, Stretch, Workload
from hf_flashpipe.planner.slices import Chains, keeps_a_window

_COPIES_IN_A_LOSS = 4  # of its input: that itself, its log-softmax, and the gradients of both


class Recomputation(NamedTuple):
    """Of a chunk: its first `layers` are checkpointed whole, and so many after those selectively."""

    layers: int = 0
    selective: int = 0

    @classmethod
    def of_all(cls, layers: int, mode: str) -> "Recomputation":
        """What a mode other than "auto" means for a chunk of so many layers."""
        return cls(layers * (mode == "layer"), layers * (mode == "selective"))

    def at_least(self, other: "Recomputation") -> "Recomputation":
        """Each layer keeps no more than it would under either."""
        layers = max(self.layers, other.layers)
        return Recomputation(layers, max(sum(self), sum(other)) - layers)


@dataclass(frozen=True, eq=False)
class ChunkCost:
    """Seconds and bytes for one micro-batch. Tuples are by level of recomputation, which indexes `levels`."""

    is_first: bool
    is_last: bool
    levels: tuple[Recomputation, ...]  # from none: one more layer selectively, and once all are, one more whole
    forward: float
    backward: float
    weight_backward: float  # the part of `backward` that can be deferred
    rerun: float  # the forward without the loss
    recompute: tuple[float, ...]
    cast: float  # added where the weights' casts are not kept
    update: float
    received_bytes: int
    sent_bytes: int

    parameter_bytes: int
    trainable_bytes: int
    cast_bytes: int
    head_gradient_bytes: int  # these exist from the first forward on
    embedding_bytes: int  # trainable, of the table that it looks up or is tied to
    largest_bytes: int  # trainable, of one part
    tied: Layer | None  # the embedding, if the head shares its weight
    input_bytes: int
    buffer_bytes: int  # for transfers
    kept: tuple[int, ...]  # from its forward until its backward
    loss_bytes: int  # beyond `kept`
    backward_start: tuple[int, ...]  # all that it holds early in its backward
    backward_end: int  # and late in it
    embedding_gradient_bytes: int  # a backward's own, before it is added to an earlier one
    deferred_bytes: int

    attention: float = 0.0  # the part of `forward` that grows with the keys that are seen
    attention_backward: float = 0.0
    # For the longest chain of slices: from its first forward on, and from its first backward on.
    key_bytes: int = 0
    key_gradient_bytes: int = 0

    @property
    def layers(self) -> int:
        return self.levels[-1].layers

    @property
    def selective_level(self) -> int:
        """The highest at which no layer is recomputed whole."""
        return len(self.levels) - 1 - self.layers

    def level_for(self, mode: str) -> int:
        return {"selective": self.selective_level, "layer": len(self.levels) - 1}.get(mode, 0)

    @functools.cached_property
    def weights(self) -> "Weights":
        return Weights.of((self,))


@dataclass(frozen=True)
class CallerCost:
    """What each process spends on the head and on a loss of its own, between a step's forwards and its backwards."""

    seconds: float = 0.0
    head_bytes: int = 0
    gradient_bytes: int = 0
    working_bytes: int = 0

    @classmethod
    def of(cls, profile: Profile, workload: Workload | None) -> "CallerCost":
        if not (workload and workload.reads and profile.head):
            return cls()
        tokens = (workload.rows_read or workload.documents) * workload.document_length
        sized = profile.at(tokens)
        head, hidden = sized.head[-1], sized.layers[-1].output_bytes
        # Our own loss holds a chunk of logits once. A caller who reads hidden states is taken to work in chunks too.
        chunks = math.ceil(tokens / (head.chunk_tokens or tokens))
        held = (chunks if workload.reads == "logits" else 1) * profile.at(tokens / chunks).head[-1].working_bytes
        working = _COPIES_IN_A_LOSS * (hidden + held)
        return cls((head.forward_ms + head.backward_ms) / 1000, head.parameter_bytes, head.trained, working)


class CostTable:
    """Times are those of a typical micro-batch, and memory that of the largest.

    Spans count units, of which a layer has one, or two where it may be cut in half.
    """

    def __init__(self, typical: Profile, largest: Profile, units_per_layer: int = 1, chains: Chains = ()) -> None:
        self._typical = typical
        self._chains = chains
        self._largest = largest
        self._has_selective = largest.has_selective
        self._units_per_layer = units_per_layer
        self.trained_size = typical.trained_size
        # A transformer's layers are alike, so most spans cost the same as one that is already known.
        kinds: dict[Layer, int] = {}
        units = units_of(typical, units_per_layer)
        self._kinds = tuple(kinds.setdefault(unit.named(""), len(kinds)) for unit in units)
        self._known: dict[object, ChunkCost] = {}
        self._by_span: dict[range, ChunkCost] = {}
        self.layer_seconds = [(unit.forward_ms + unit.backward_ms) / 1000 for unit in units]
        self.layer_seconds[0] += sum(part.forward_ms + part.backward_ms for part in typical.embedding) / 1000
        self.layer_seconds[-1] += sum(part.forward_ms + part.backward_ms for part in typical.head) / 1000
        self.seconds = sum(self.layer_seconds)

    def __getitem__(self, span: range) -> ChunkCost:
        if span not in self._by_span:
            ends = span.start == 0, span.start % self._units_per_layer, span.stop == len(self._kinds)
            key = self._kinds[max(0, span.start - 1) : span.stop], ends
            if key not in self._known:
                self._known[key] = self._add_up(span)
            self._by_span[span] = self._known[key]
        return self._by_span[span]

    def _add_up(self, span: range) -> ChunkCost:
        profile, is_first, is_last = self._largest, span.start == 0, span.stop == len(self._kinds)
        stretch = Stretch(span.start / self._units_per_layer, span.stop / self._units_per_layer)
        timed, timed_layers = self._typical.parts(stretch), self._typical.layers_in(stretch)
        layers = profile.layers_in(stretch)
        embedding, head = profile.embedding * is_first, profile.head * is_last
        carried = [_carried(layer, self._chains) for layer in layers]
        parts = (*embedding, *(layers := tuple(one.layer for one in carried)), *head)

        earlier = Stretch(stretch.start - 1 / self._units_per_layer, stretch.start)
        before = (embedding or layers[:1])[-1] if is_first else profile.layers_in(earlier)[0]
        inputs = [
            min(source.output_bytes, layer.saved) for source, layer in zip((before, *layers), layers, strict=False)
        ]
        tied_bytes = profile.tied_table.trained if profile.tied_table else 0
        whole = sum(part.saved for part in parts) + layers[-1].output_bytes * is_last  # the loss leaves its gradient
        levels = _levels(layers, timed_layers, inputs, self._has_selective)
        working = max(layer.working_bytes for layer in layers)
        received, sent = (0 if is_first else before.output_bytes), (0 if is_last else layers[-1].output_bytes)

        return ChunkCost(
            is_first,
            is_last,
            tuple(level.recomputation for level in levels),
            forward=sum(part.forward_ms for part in timed) / 1000,
            backward=sum(part.backward_ms for part in timed) / 1000,
            weight_backward=sum(part.weight_backward_ms for part in timed) / 1000,
            rerun=sum(part.forward_ms for part in timed[: len(timed) - len(head)]) / 1000,
            recompute=tuple(level.added_ms / 1000 for level in levels),
            cast=sum(part.cast_ms for part in timed) / 1000,
            update=sum(part.update_ms for part in timed) / 1000,
            received_bytes=0 if is_first else self._typical.layers_in(earlier)[0].output_bytes,
            sent_bytes=0 if is_last else timed_layers[-1].output_bytes,
            parameter_bytes=sum(part.parameter_bytes for part in parts),
            trainable_bytes=sum(part.trained for part in parts),
            cast_bytes=sum(part.cast_bytes for part in parts),
            head_gradient_bytes=sum(part.trained for part in head),
            embedding_bytes=sum(part.trained for part in profile.embedding) if is_first else tied_bytes * is_last,
            largest_bytes=max(part.trained for part in parts),
            tied=profile.tied_table,
            input_bytes=received + layers[-1].output_bytes * (is_last and not self._chains),
            buffer_bytes=2 * (received + sent),
            kept=tuple(whole - level.freed_bytes for level in levels),
            loss_bytes=max((part.working_bytes for part in head), default=0),
            backward_start=tuple(max(whole - level.freed_bytes, level.revived_bytes) + working for level in levels),
            backward_end=layers[0].saved + working,
            embedding_gradient_bytes=max((part.working_bytes for part in embedding), default=0),
            deferred_bytes=sum(layer.deferred_bytes for layer in layers),
            attention=sum(layer.attention_ms for layer in timed_layers) / 1000,
            attention_backward=sum(layer.attention_backward_ms for layer in timed_layers) / 1000,
            key_bytes=sum(one.key_bytes for one in carried),
            key_gradient_bytes=sum(one.gradient_bytes for one in carried),
        )


class _Carried(NamedTuple):
    layer: Layer  # without what it now saves here
    key_bytes: int = 0
    gradient_bytes: int = 0


def _carried(layer: Layer, chains: Chains) -> _Carried:
    """What a layer holds for the longest chain."""
    if not chains:
        return _Carried(layer)
    sizes = max((chain for chain in chains if len(chain) > 1), key=sum)
    tokens, states = sum(sizes), len(sizes) * layer.state_bytes
    if layer.window and keeps_a_window(layer.window, tokens):
        tails, seen = sum(min(size, layer.window) for size in sizes), layer.window + max(sizes)
        return _Carried(layer, tails * layer.key_bytes, seen * (layer.key_bytes + 2 * layer.key_gradient_bytes))
    lighter = replace(layer, saved_bytes=max(0, layer.saved - max(sizes) * layer.key_bytes))
    return _Carried(lighter, tokens * layer.key_bytes + states, tokens * layer.key_gradient_bytes)


def units_of(profile: Profile, units_per_layer: int) -> Sequence[Layer]:
    return profile.layers if units_per_layer == 1 else [half for layer in profile.layers for half in layer.halves]


class _Level(NamedTuple):
    recomputation: Recomputation
    added_ms: float
    freed_bytes: int
    revived_bytes: int  # the most that is held while a layer is recomputed, when all after it have been freed


def _levels(layers: Sequence[Layer], timed: Sequence[Layer], inputs: Sequence[int], selective: bool) -> list[_Level]:
    """`inputs` are the bytes that each layer keeps when it is checkpointed whole."""
    middle = [max(size, layer.selectively_saved) for size, layer in zip(inputs, layers, strict=True)]
    peaks = [before + layer.saved for before, layer in zip(accumulate(middle, initial=0), layers, strict=False)]
    levels = [_Level(Recomputation(), 0.0, 0, 0)]
    for index, layer in enumerate(layers if selective else ()):
        _, added, freed, revived = levels[-1]
        added, freed = added + timed[index].selective_ms, freed + layer.saved - middle[index]
        levels.append(_Level(Recomputation(0, index + 1), added, freed, max(revived, peaks[index])))

    # By layer, the highest peak among those after it, which stay selective.
    later_peaks = [*accumulate(reversed(peaks[1:]), max, initial=0)][::-1] if selective else [0] * len(layers)
    revived = lowered = 0
    for index, times in enumerate(timed):
        _, added, freed, _ = levels[-1]
        added += (times.forward_ms if times.recompute_ms is None else times.recompute_ms) - times.selective_ms
        revived, gain = max(revived, peaks[index] - lowered), middle[index] - inputs[index]
        lowered, rest = lowered + gain, (len(layers) - index - 1) * selective
        peak = max(revived, later_peaks[index] - lowered)
        levels.append(_Level(Recomputation(index + 1, rest), added, freed + gain, peak))
    return levels


@dataclass(frozen=True)
class Weights:
    """Of all the chunks on one rank."""

    parameter_bytes: int
    trainable_bytes: int
    update: float
    tied_bytes: int  # trainable, and also held by a rank at the other end
    embedding_bytes: int

    @classmethod
    def of(cls, chunks: tuple[ChunkCost, ...]) -> "Weights":
        tied, ends = chunks[0].tied or _NOTHING, chunks[0].is_first + chunks[-1].is_last
        twice = tied if ends == 2 else _NOTHING
        return cls(
            sum(chunk.parameter_bytes for chunk in chunks) - twice.parameter_bytes,
            sum(chunk.trainable_bytes for chunk in chunks) - twice.trained,
            sum(chunk.update for chunk in chunks) - twice.update_ms / 1000,
            tied.trained if ends == 1 else 0,
            max(chunk.embedding_bytes for chunk in chunks),
        )


_NOTHING = Layer("", 0, 0, 0, 0)
