"""Gives each call of attention the fastest exact kernel on this card.

A kind of call is timed when it first comes, and the ranking is kept in the user's cache. Ranks with like cards agree
through their process group's store, where the first ranking stands. So none waits for another, and it serves any
kind of parallelism.
"""

import json
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_flashpipe.console import report
from hf_flashpipe.distributed.ranks import first_proposal, own_rank
from hf_flashpipe.kernels import host_waits
from hf_flashpipe.kernels.backends.interface import Scoring
from hf_flashpipe.kernels.candidates import DEFAULTS, Direction, names_for
from hf_flashpipe.kernels.choices import card_name, choices_for
from hf_flashpipe.kernels.mask import Mask
from hf_flashpipe.kernels.triton.backend import MAX_DECODED_QUERIES, tiles_for
from hf_flashpipe.kernels.tuning.trial import Heads, Outcome, try_candidates
from hf_flashpipe.user_cache import digest

# In all of a process's trials, after which no candidate is started. One may take ten more to compile.
_MOST_SECONDS = 45
_MOST_TOKENS = 8192  # longer documents, and more of them, rank alike


class Problem(NamedTuple):
    """The calls that share a ranking."""

    direction: Direction
    heads: Heads
    is_ragged: bool
    length: int  # a power of two: that of the document that a typical token is in

    @classmethod
    def of(cls, direction: Direction, heads: Heads, lengths: Sequence[int]) -> "Problem":
        typical = sum(length * length for length in lengths) / sum(lengths)
        return cls(direction, heads, len(set(lengths)) > 1, min(2 ** round(math.log2(typical)), _MOST_TOKENS))

    def __str__(self) -> str:
        _, dtype, heads, key_heads, dim = self.heads
        rows = f"{'packed documents' if self.is_ragged else 'rows'} of about {self.length:,} tokens"
        return f"{self.direction}, {rows}, {heads}/{key_heads} heads of {dim} in {str(dtype).removeprefix('torch.')}"

    @property
    def key(self) -> str:
        """Other tiles would rank differently."""
        return f"{self}, tiles {digest(tiles_for(self.heads.device, self.heads.dim, self.heads.dtype))[:8]}"


class Selector:
    def __init__(self) -> None:
        self._rankings: dict[Problem, list[str]] = {}
        self._postponed: set[Problem] = set()
        self._seconds_left = float(_MOST_SECONDS)

    def choose(self, direction: Direction, query: Tensor, key: Tensor, mask: Mask, scoring: Scoring) -> str:
        """The name of a candidate."""
        batch, heads, queries, dim = query.shape
        if queries <= MAX_DECODED_QUERIES or queries != key.shape[2]:
            return DEFAULTS[direction]
        lengths = mask.document_lengths() or [queries] * batch
        problem = Problem.of(direction, Heads(query.device, query.dtype, heads, key.shape[1], dim), lengths)
        if problem.length <= MAX_DECODED_QUERIES:
            return DEFAULTS[direction]
        if problem not in self._rankings and problem not in self._postponed:
            self._settle(problem, lengths)
        able = names_for(direction, query, mask, scoring)
        return next(name for name in self._nearest_ranking(problem) if name in able)

    def _settle(self, problem: Problem, lengths: Sequence[int]) -> None:
        device, outcome = problem.heads.device, None
        self._postponed.discard(problem)
        ranking, source = choices_for(device).rankings.get(problem.key), "as an earlier run timed it"
        if ranking is None and not host_waits.are_allowed(device):
            self._postponed.add(problem)
            host_waits.postpone(lambda: self._settle(problem, lengths))
            return
        if ranking is None:
            outcome = self._try(problem, lengths)
            ranking = list(outcome.seconds) if outcome else self._nearest_ranking(problem)
            source = describe(outcome) if outcome else "untimed, for lack of time or memory"

        topic = f"attention on {card_name(device)}: {problem.key}"
        proposer, agreed = json.loads(first_proposal(topic, json.dumps([own_rank(), ranking])))
        self._rankings[problem] = agreed
        if outcome and outcome.is_complete and set(agreed) == set(ranking):
            choices_for(device).remember_ranking(problem.key, agreed)
        if proposer == own_rank():
            report(f"flashpipe attention takes {agreed[0]} for the {problem} ({source})")

    def _try(self, problem: Problem, lengths: Sequence[int]) -> Outcome | None:
        start = time.monotonic()
        if self._seconds_left <= 0:
            return None
        try:
            deadline = start + self._seconds_left
            return try_candidates(problem.direction, problem.heads, sample(problem, lengths), deadline=deadline)
        except torch.OutOfMemoryError:
            return None
        finally:
            self._seconds_left -= time.monotonic() - start

    def _nearest_ranking(self, problem: Problem) -> list[str]:
        if problem in self._rankings:
            return self._rankings[problem]
        alike = [other for other in self._rankings if other._replace(length=problem.length) == problem]
        nearest = min(alike, key=lambda other: abs(math.log2(other.length / problem.length)), default=None)
        return [DEFAULTS[problem.direction]] if nearest is None else self._rankings[nearest]


def sample(problem: Problem, lengths: Sequence[int]) -> list[int]:
    """The documents that a problem is timed on: those of its first call, or as many of them as it takes."""
    if not problem.is_ragged:
        return [problem.length] * min(len(lengths), _MOST_TOKENS // problem.length)
    longest_first = sorted((min(length, _MOST_TOKENS) for length in lengths), reverse=True)
    taken = longest_first[:: math.ceil(sum(longest_first) / _MOST_TOKENS)]
    return [*taken, 1] if len(set(taken)) == 1 else taken  # which keeps them ragged


def describe(outcome: Outcome) -> str:
    times = ", ".join(f"{name} {seconds * 1000:.3g} ms" for name, seconds in outcome.seconds.items())
    faults = [f"{name} {fault}" for name, fault in outcome.faults.items()]
    return "; ".join([times, *faults, *["there was no time for the others"] * (not outcome.is_complete)])


selector = Selector()
