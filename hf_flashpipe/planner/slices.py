"""Where long documents are cut into slices, and how a batch that has some is dealt into micro-batches."""

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.limits import MAX_SLICES
from hf_flashpipe.planner.microbatches import balance
from hf_flashpipe.validation import Amount, Count, Record

# By whether the device is a CPU: a shorter slice is mostly its fixed cost.
LEAST_SLICE_TOKENS = {True: 256, False: 512}
SHORT_DOCUMENT = 3  # times that. A shorter one is cut only to make it fit

_MOST_FOR_BALANCE = 1.5  # slices, over the fewest there could be. With more, the last would be too short for a card
_GRANULES, _LARGEST_GRANULE = 16, 64  # in the longest slice; in tokens, of which a kernel's tile holds a multiple
_BISECTIONS = 16


Chains = tuple[tuple[int, ...], ...]  # of a step with slices: each one's micro-batches, by their tokens


def count_pairs(tokens: float, window: int | None) -> float:
    """Of a query and a key that it sees, in a document's first so many tokens."""
    growing = min(tokens, window or tokens)
    return growing * (growing + 1) / 2 + (tokens - growing) * growing


def keeps_a_window(window: int, tokens: int) -> bool:
    """Whether a layer keeps only the keys in its window. Where that saves little, all are kept, and read in place."""
    return 4 * window <= tokens


def require_few_slices(tokens: int, most_tokens: int) -> None:
    if tokens > MAX_SLICES * most_tokens:
        raise FlashPipeError(
            f"slice_tokens is {most_tokens:,}, which cuts {tokens:,} tokens into more than the limit of {MAX_SLICES:,} "
            f"slices in a step. Set it to {math.ceil(tokens / MAX_SLICES):,} or more."
        )


@dataclass(frozen=True)
class AttentionCost(Record):
    """Of the layers with one window."""

    share: Amount  # the cost of a pair, over that of all else that the model does for a token
    window: Count | None = None


class Chain(NamedTuple):
    """Documents end to end, and the micro-batches that they are cut into."""

    documents: list[int]
    sizes: tuple[int, ...]  # in tokens

    @classmethod
    def in_one_piece(cls, documents: list[int], lengths: Sequence[int]) -> "Chain":
        return cls(documents, (sum(lengths[index] for index in documents),))


@dataclass(frozen=True)
class Slicer(Record):
    """It goes by the model's dimensions and not by timings, so a plan file repeats its cuts."""

    attention: tuple[AttentionCost, ...] = ()
    least_tokens: Count = LEAST_SLICE_TOKENS[False]  # of a slice that is made for speed
    mixes_documents: bool = True  # in a slice, which a recurrent layer rules out

    def attention_cost(self, tokens: float) -> float:
        return sum(kind.share * count_pairs(tokens, kind.window) for kind in self.attention)

    def cost(self, tokens: float) -> float:
        """Of a document's first so many tokens."""
        return tokens + self.attention_cost(tokens)

    def cut(self, lengths: Sequence[int], most_tokens: int) -> tuple[int, ...]:
        """The sizes of slices of about equal cost. Later tokens see more keys, so later slices are shorter."""
        if self.mixes_documents:
            return _cut(self, tuple(lengths), most_tokens)
        return tuple(size for length in lengths for size in _without_ones(_cut(self, (length,), most_tokens)))

    def deal(
        self, lengths: Sequence[int], groups: Sequence[list[int]], microbatches: int, most_tokens: int | None
    ) -> list[Chain]:
        """Into at least so many micro-batches, if the groups suffice. A group's documents stay in one chain.

        A group with a long document starts a chain. The others fill micro-batches of their own, or the ends of chains.
        """
        sizes = [[lengths[index] for index in group] for group in groups]
        costs = [sum(map(self.cost, own)) for own in sizes]
        if not most_tokens or max(lengths) <= most_tokens:
            shares = balance(costs, min(len(groups), microbatches))
            return [Chain.in_one_piece([n for group in share for n in groups[group]], lengths) for share in shares]
        require_few_slices(sum(length for length in lengths if length > most_tokens), most_tokens)
        by_cost = sorted(range(len(groups)), key=lambda group: -costs[group])
        long = [group for group in by_cost if max(sizes[group]) > most_tokens]
        short = [group for group in by_cost if max(sizes[group]) <= most_tokens]

        slices = [len(self.cut(sizes[group], most_tokens)) for group in long]
        needed = round(sum(sum(sizes[group]) for group in short) / most_tokens)
        singles = min(len(short), max(needed, microbatches - sum(slices), not self.mixes_documents))
        begun = [(costs[group], count) for group, count in zip(long, slices, strict=True)] * self.mixes_documents
        shares = balance([costs[group] for group in short], singles, begun)

        chains = []
        for group, added in zip(long, shares[singles:] or [[]] * len(long), strict=True):
            members = [*groups[group], *(index for place in added for index in groups[short[place]])]
            chains.append(Chain(members, self.cut([lengths[index] for index in members], most_tokens)))
        for share in filter(None, shares[:singles]):
            members = [index for place in share for index in groups[short[place]]]
            chains.append(Chain.in_one_piece(members, lengths))
        return chains


@functools.lru_cache(maxsize=256)
def _cut(slicer: Slicer, lengths: tuple[int, ...], most_tokens: int) -> tuple[int, ...]:
    starts, before = [0, *accumulate(lengths)], [0.0, *accumulate(map(slicer.cost, lengths))]
    if (tokens := starts[-1]) <= most_tokens:
        return (tokens,)
    granule = min(_LARGEST_GRANULE, 1 << max(0, (most_tokens // _GRANULES).bit_length() - 1))
    places, widest = [*range(0, tokens, granule), tokens], most_tokens // granule
    documents = (bisect.bisect_right(starts, place) - 1 for place in places)
    done = [before[n] + slicer.cost(place - starts[n]) for n, place in zip(documents, places, strict=True)]

    def bounds_for(cost: float) -> list[int]:
        bounds = [0]
        while (start := bounds[-1]) < len(places) - 1:
            affordable = bisect.bisect_right(done, done[start] + cost) - 1
            bounds.append(max(start + 1, min(affordable, start + widest)))
        return bounds

    fewest = math.ceil((len(places) - 1) / widest)
    count = max(fewest, min(round(done[-1] / slicer.cost(most_tokens)), int(_MOST_FOR_BALANCE * fewest)))
    low, high = 0.0, widest * max(after - cost for cost, after in pairwise(done)) + 1
    for _ in range(_BISECTIONS):  # for the least cost that needs no more slices
        middle = (low + high) / 2
        low, high = (low, middle) if len(bounds_for(middle)) <= count + 1 else (middle, high)
    return tuple(places[stop] - places[start] for start, stop in pairwise(bounds_for(high)))


def _without_ones(sizes: Sequence[int]) -> list[int]:
    """A recurrent layer takes a lone token for a step of decoding, whose kernels have no backward."""
    tokens, bounds = sum(sizes), [0]
    for bound in accumulate(sizes):
        if bound == tokens or bounds[-1] + 1 < bound < tokens - 1:
            bounds.append(bound)
    return [stop - start for start, stop in pairwise(bounds)]
