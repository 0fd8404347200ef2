"""What each part of a model costs on one device. It is measured, estimated, or read from a file."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, NamedTuple, Self

from pydantic import StrictBool

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.planner.optimizers import OPTIMIZERS, OptimizerState
from hf_flashpipe.planner.slices import Slicer
from hf_flashpipe.planner.stored import IF_USED, read_record
from hf_flashpipe.validation import Amount, Count, Record, Size, one_of

OUTPUTS = ("logits", "hidden_states")


class Stretch(NamedTuple):
    """A run of layers. Either end may lie halfway through one, between its attention and its MLP."""

    start: float
    stop: float

    def pieces(self) -> list[tuple[int, int | None]]:
        """Each layer's index, and which half of it is meant, if not both."""
        return [
            (index, 1 if index < self.start else 0 if index + 1 > self.stop else None)
            for index in range(math.floor(self.start), math.ceil(self.stop))
        ]


@dataclass(frozen=True)
class Workload(Record):
    """A typical batch, to plan for.

    Args:
        documents: in one pipeline's batch.
        document_length: their mean, in tokens.
        labelled_share: of the tokens. The head runs on those only, so it moves the best cut.
        longest_document: in tokens. Memory must suffice for it too.
        optimizer_states: the copies of the trainable weights that outlive a step. AdamW keeps two.
        optimizer: the Trainer's name for it, where its state is not such copies, as that of "adamw_8bit" isn't.
        accumulates: whether one of the copies is an accumulated gradient, which replicas can't share out.
        reads: "logits" or "hidden_states", if the caller computes its loss from those. Each process then runs the head.
        rows_read: the documents whose outputs each process gets, if not all of them.
        pictures: in a document, on average. Each tile or crop that the tower sees by itself counts as one.
        picture_tokens: of one, on average. They are part of `document_length`. 0 stands for the model's usual size.
    """

    documents: Size
    document_length: Size
    labelled_share: Amount = 1.0
    longest_document: Size = 0
    optimizer_states: Size = 2
    optimizer: Annotated[str | None, one_of(*OPTIMIZERS, None)] = field(default=None, metadata=IF_USED)
    accumulates: StrictBool = field(default=False, metadata=IF_USED)
    reads: Annotated[str | None, one_of(*OUTPUTS, None)] = field(default=None, metadata=IF_USED)
    rows_read: Size = field(default=0, metadata=IF_USED)
    pictures: Amount = field(default=0.0, metadata=IF_USED)
    picture_tokens: Size = field(default=0, metadata=IF_USED)

    def __post_init__(self) -> None:
        if min(self.documents, self.document_length) <= 0:
            name = "documents" if self.documents <= 0 else "document_length"
            raise FlashPipeError(f"{name} is {getattr(self, name)}, but must be above 0.")

    @property
    def optimizer_state(self) -> OptimizerState:
        copies = max(0, self.optimizer_states - self.accumulates)
        return OPTIMIZERS[self.optimizer] if self.optimizer else OptimizerState(copies)

    def with_pictures(self, pictures: int, tokens: int, documents: int) -> Self:
        """From their totals in a sample of so many documents."""
        return replace(self, pictures=round(pictures / documents, 2), picture_tokens=round(tokens / max(1, pictures)))

    def pictures_in(self, tokens: int) -> float:
        return self.pictures * tokens / self.document_length

    def with_optimizer(self, name: str, accumulates: bool) -> Self:
        """One that is not known is taken for AdamW."""
        state = OPTIMIZERS.get(name, OPTIMIZERS["adamw"])
        named = name if state.own_bytes else None
        return replace(self, optimizer_states=state.copies + accumulates, optimizer=named, accumulates=accumulates)


@dataclass(frozen=True)
class Layer(Record):
    """For one micro-batch."""

    name: str
    forward_ms: Amount
    backward_ms: Amount
    output_bytes: Size
    parameter_bytes: Size
    trainable_bytes: Size | None = None  # None: all its parameters
    weight_backward_ms: Amount = 0.0  # the part of `backward_ms` that a zero-bubble schedule defers
    recompute_ms: Amount | None = None  # None: `forward_ms`
    update_ms: Amount = 0.0  # clipping and the optimizer, once a step
    saved_bytes: Size | None = None  # kept for the backward, its input included. None: `output_bytes`
    deferred_bytes: Size = field(default=0, metadata={"alias": "put_off_bytes"})  # kept until its weight gradient
    working_bytes: Size = 0  # the most that it needs beyond `saved_bytes` while it runs
    chunk_tokens: Count | None = None  # the most that it works on at a time
    # `saved_bytes` under selective recomputation, if it has that, and the time that it adds.
    selective_saved_bytes: Size | None = field(default=None, metadata={"exclude_if": lambda size: size is None})
    selective_ms: Amount = field(default=0.0, metadata=IF_USED)
    # Its weights as cast for the arithmetic, and the time added by casting for each product in place of once a step.
    cast_bytes: Size = field(default=0, metadata=IF_USED)
    cast_ms: Amount = field(default=0.0, metadata=IF_USED)
    halves: tuple["Layer", ...] = field(default=(), metadata=IF_USED)  # each by itself, if it may be cut in two
    # The parts of its two passes that are attention, and what each takes for one pair of a query and a key.
    attention_ms: Amount = field(default=0.0, metadata=IF_USED)
    attention_backward_ms: Amount = field(default=0.0, metadata=IF_USED)
    pair_ms: Amount = field(default=0.0, metadata=IF_USED)
    pair_backward_ms: Amount = field(default=0.0, metadata=IF_USED)
    window: Count | None = field(default=None, metadata=IF_USED)
    # What it keeps for later slices: a token's key and value, their gradient's sums, and a slice's recurrent state.
    key_bytes: Size = field(default=0, metadata=IF_USED)
    key_gradient_bytes: Size = field(default=0, metadata=IF_USED)
    state_bytes: Size = field(default=0, metadata=IF_USED)

    def __post_init__(self) -> None:
        if len(self.halves) not in (0, 2):
            raise FlashPipeError(f"halves has {len(self.halves)} entries, but must have two.")
        for part, whole in (("weight_backward_ms", "backward_ms"), ("trainable_bytes", "parameter_bytes")):
            if (getattr(self, part) or 0) > getattr(self, whole):
                raise FlashPipeError(f"{part} is {getattr(self, part)}, but it is a part of {whole}, which is less.")

    @property
    def trained(self) -> int:
        return self.parameter_bytes if self.trainable_bytes is None else self.trainable_bytes

    @property
    def saved(self) -> int:
        return self.output_bytes if self.saved_bytes is None else self.saved_bytes

    @property
    def selectively_saved(self) -> int:
        return self.saved if self.selective_saved_bytes is None else min(self.saved, self.selective_saved_bytes)

    def in_halves(self, first: "Layer", added_ms: float = 0.0) -> Self:
        """The second has the rest, and its own input to keep. `added_ms` is what each loses by running alone."""
        rest: dict[str, Any] = {
            name: max(0, whole - (getattr(first, name) or 0))
            for name in _ADDITIVE
            if (whole := getattr(self, name)) is not None
        }
        rest["forward_ms"] += 2 * added_ms
        rest["weight_backward_ms"] = min(rest["weight_backward_ms"], rest["backward_ms"])
        if "selective_saved_bytes" in rest:
            rest["selective_saved_bytes"] += self.output_bytes
        return replace(self, halves=(first, replace(self, **rest)))

    def attending(self, count_pairs: Callable[[int | None], float]) -> Self:
        """With at least as many pairs as `count_pairs` gives for its window. A profile's documents may be shorter."""
        pairs = count_pairs(self.window)
        forward = max(0.0, pairs * self.pair_ms - self.attention_ms)
        backward = max(0.0, pairs * self.pair_backward_ms - self.attention_backward_ms)
        return replace(
            self,
            forward_ms=self.forward_ms + forward,
            backward_ms=self.backward_ms + backward,
            recompute_ms=self.recompute_ms and self.recompute_ms + forward,
            attention_ms=self.attention_ms + forward,
            attention_backward_ms=self.attention_backward_ms + backward,
            halves=tuple(half.attending(count_pairs) for half in self.halves),
        )

    def times(self, factor: float) -> Self:
        """For so many times the input."""
        amounts = {name: value * factor for name in _PER_MICROBATCH if (value := getattr(self, name)) is not None}
        scaled: dict[str, Any] = {name: value if name in _TIMES else round(value) for name, value in amounts.items()}
        return replace(self, **scaled)

    def named(self, name: str, halves: Sequence[str] = ()) -> Self:
        named = (replace(half, name=own) for half, own in zip(self.halves, halves or ("", ""), strict=False))
        return replace(self, name=name, halves=tuple(named))


@dataclass(frozen=True)
class Profile(Record):
    """The model may be cut between any two `layers`, and inside them if all have halves.

    `embedding` stays with the first, and `head` with the last.
    """

    layers: tuple[Layer, ...]
    embedding: tuple[Layer, ...] = ()
    head: tuple[Layer, ...] = ()  # its forward includes the loss, and the backward of that
    tied: StrictBool = False  # whether the head holds the embedding's weight too
    cast_ratio: Amount = 1.0  # the weights' size in the dtype of the arithmetic, over their stored size
    tokens: Count | None = None  # of the micro-batch
    longer: tuple["Profile", ...] = ()  # the same at more tokens, in rising order
    trained_size: Count = field(default=4, metadata={"exclude_if": lambda size: size == 4})  # a trained weight's bytes
    slicer: Slicer | None = field(default=None, metadata=IF_USED)  # None if documents must stay whole

    def __post_init__(self) -> None:
        if not self.layers:
            raise FlashPipeError("layers is empty, but a model needs at least one.")
        if self.tied and not (self.embedding and self.head):
            raise FlashPipeError("tied is true, but the embedding or the head is missing.")
        for index, (shorter, sample) in enumerate(pairwise([self, *self.longer])):
            if not 0 < (shorter.tokens or 0) < (sample.tokens or 0):
                raise FlashPipeError(
                    f"longer[{index}].tokens is {sample.tokens}, after {shorter.tokens}. They must rise."
                )
            if sample._names() != self._names():
                raise FlashPipeError(f"longer[{index}].layers must name the same parts as the first length does.")

    def __hash__(self) -> int:
        return hash((self.tokens, self.layers[0]))  # tables are looked up by profile, which may have many layers

    @classmethod
    def load(cls, path: Path) -> "Profile":
        return read_record(cls, path, "profile")

    @property
    def tied_table(self) -> Layer | None:
        """Among the first stage's parts, which may include a tower, it is the one that is as large as the head."""
        if not self.tied:
            return None
        return min(self.embedding, key=lambda part: abs(part.parameter_bytes - self.head[-1].parameter_bytes))

    @property
    def has_selective(self) -> bool:
        return any(layer.selective_saved_bytes is not None for layer in self.layers)

    @property
    def has_halves(self) -> bool:
        return all(layer.halves for layer in self.layers)

    def layers_in(self, span: Stretch) -> tuple[Layer, ...]:
        return tuple(self.layers[n] if half is None else self.layers[n].halves[half] for n, half in span.pieces())

    def parts(self, span: range | Stretch | None = None) -> tuple[Layer, ...]:
        """Those of the stage that holds these layers; by default, of the whole model."""
        span = span or range(len(self.layers))
        before, after = self.embedding * (span.start == 0), self.head * (span.stop == len(self.layers))
        return (*before, *self.layers_in(Stretch(span.start, span.stop)), *after)

    def with_idle_head(self) -> "Profile":
        """The last stage still holds and updates the head, but the callers run it."""
        idle = {
            **dict.fromkeys(set(_TIMES) - {"update_ms"}, 0.0),
            "saved_bytes": 0,
            "working_bytes": 0,
            "cast_bytes": 0,
        }
        return replace(self, head=(*self.head[:-1], *(replace(head, **idle) for head in self.head[-1:])))  # type: ignore[arg-type]

    def attending(self, count_pairs: Callable[[int | None], float]) -> "Profile":
        return replace(self, layers=tuple(layer.attending(count_pairs) for layer in self.layers))

    def with_late_loss(self) -> "Profile":
        """As slices have it: the head and the loss run at the start of the backward."""
        late = (replace(head, forward_ms=0, backward_ms=head.forward_ms + head.backward_ms) for head in self.head[-1:])
        return replace(self, head=(*self.head[:-1], *late))

    def at(self, tokens: float) -> "Profile":
        """On the line through the two nearest lengths, or from a lone length to zero."""
        assert self.tokens is not None
        pairs: Sequence[tuple[Profile | None, Profile]] = list(pairwise([self, *self.longer])) or [(None, self)]
        low, high = next((pair for pair in pairs if tokens <= (pair[1].tokens or 0)), pairs[-1])
        ends = (low and low.tokens) or 0, high.tokens or 0

        def scaled(group: str) -> tuple[Layer, ...]:
            highs = getattr(high, group)
            lows = getattr(low, group) if low else [None] * len(highs)
            return tuple(_between(*pair, *ends, tokens) for pair in zip(lows, highs, strict=True))

        groups: dict[str, Any] = {group: scaled(group) for group in ("layers", "embedding", "head")}
        return replace(self, **groups, tokens=None, longer=())

    def _names(self) -> list[list[str]]:
        groups = self.embedding, self.layers, self.head
        return [[part.name for layer in group for part in (layer, *layer.halves)] for group in groups]


def mean_profile(profiles: Sequence[Profile]) -> Profile:
    """Of one model's, with the times averaged."""

    def mean(layers: Sequence[Layer]) -> Layer:
        times: dict[str, Any] = {name: fmean(getattr(layer, name) or 0 for layer in layers) for name in _TIMES}
        halves = zip(*(layer.halves for layer in layers), strict=True)
        return replace(layers[0], **times, halves=tuple(map(mean, halves)))

    groups: dict[str, Any] = {
        group: tuple(map(combine, zip(*(getattr(profile, group) for profile in profiles), strict=True)))
        for group, combine in (("layers", mean), ("embedding", mean), ("head", mean), ("longer", mean_profile))
    }
    return replace(profiles[0], **groups)


_TIMES = [field.name for field in fields(Layer) if field.name.endswith("_ms")]
_PER_STEP = ("name", "parameter_bytes", "trainable_bytes", "update_ms", "chunk_tokens", "cast_bytes", "halves")
_CARRIED = ("key_bytes", "key_gradient_bytes", "state_bytes")
_RATES = ("pair_ms", "pair_backward_ms", "window", *_CARRIED)
_PER_MICROBATCH = [field.name for field in fields(Layer) if field.name not in (*_PER_STEP, *_RATES)]
_SIZES = ("parameter_bytes", "trainable_bytes", "cast_bytes", "saved_bytes", "selective_saved_bytes", "deferred_bytes")
_ADDITIVE = (*_TIMES, *_SIZES, *_CARRIED)


def _between(low: Layer | None, high: Layer, low_tokens: int, high_tokens: int, tokens: float) -> Layer:
    values: dict[str, Any] = {}
    for name in _PER_MICROBATCH:
        start, end = (low and getattr(low, name)) or 0, getattr(high, name)
        if end is None:
            continue
        sizes: list[float] = [low_tokens, high_tokens, tokens]
        if name == "working_bytes" and high.chunk_tokens:
            sizes = [size / max(1, math.ceil(size / high.chunk_tokens)) for size in sizes]
        # Noise must not make more tokens cheaper, nor fewer of them free.
        slope = max(0.0, (end - start) / (sizes[1] - sizes[0])) if sizes[1] != sizes[0] else 0.0
        value = max(end + slope * (sizes[2] - sizes[1]), min(start, end) * min(1.0, sizes[2] / (sizes[0] or 1)))
        values[name] = value if name in _TIMES else round(value)
    values["weight_backward_ms"] = min(values["weight_backward_ms"], values["backward_ms"])
    pairs = zip(low.halves if low else (None, None), high.halves, strict=False)
    return replace(high, **values, halves=tuple(_between(*pair, low_tokens, high_tokens, tokens) for pair in pairs))
