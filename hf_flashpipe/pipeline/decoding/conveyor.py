"""Moves the ranks' passes through the stages, one behind the other, so that all stages work at once.

All ranks count the same ticks, and never meet. A rank's pass enters the first chunk at its slot in each round, moves on
by a chunk a tick, and comes back before its slot in the next round. Both ends of a transfer post it after one tick,
which makes it safe under NCCL. With two stages, and passes A and B:

    tick      0   1          2    3
    rank 0    A   B  sample  A'   B'  sample
    rank 1        A          B  sample  A'
"""

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from transformers import DynamicCache

from hf_flashpipe.distributed.ranks import count_ranks, draw_seed, own_rank, private_randomness
from hf_flashpipe.models.caches import fill_up
from hf_flashpipe.models.chunk import ModelChunk
from hf_flashpipe.models.families import Family, without_adapters
from hf_flashpipe.models.head import logits_of
from hf_flashpipe.pipeline.decoding.requests import Inbox, Outbox, Request
from hf_flashpipe.pipeline.language_model import CutLanguageModel
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.schedules.actions import Forward


class Conveyor:
    """For one call of `generate`. Building one is collective. Each rank must `submit` until it has given None.

    A pass comes back as its last position's logits, or without `runs_head` as that position's hidden state.
    """

    def __init__(self, pipeline: Pipeline, *, runs_head: bool) -> None:
        self._pipeline = pipeline
        self._cut = cast(CutLanguageModel, pipeline.cut)
        self._model = without_adapters(pipeline.model)
        self._config = self._model.config.get_text_config()
        self._transport = pipeline.network.transport
        self._runs_head = runs_head
        self._rank = own_rank()
        placement, askers = pipeline.settings.placement, range(count_ranks())
        # By the rank that asks: the ranks that run its chunks, and its slot.
        self._routes = [
            [placement.rank_of(Forward(chunk, asker)) for chunk in range(placement.chunks)] for asker in askers
        ]
        self._slots = [asker // min(placement.replicas) for asker in askers]
        self._period = max(placement.chunks, self._slots[-1] + 1)
        self._transport.open((route[-1], asker) for asker, route in enumerate(self._routes) if route[-1] != asker)

        self._tick = 0
        self._live = [asker for asker in askers if self._rank in (asker, *self._routes[asker])]
        self._requests: dict[int, tuple[int, Request | None]] = {}  # by asker: the latest, and its round
        self._own = deque[Request | None]()
        self._inputs: dict[int, Callable[[], Tensor]] = {}  # by asker, for its next chunk on this rank
        self._caches = defaultdict[int, dict[int, DynamicCache]](dict)  # by asker, and then by chunk
        self._outbox = Outbox(set(self._routes[self._rank]) - {self._rank}, self._routes[self._rank][0])
        self._inboxes = {asker: Inbox(asker) for asker in self._live if asker != self._rank}
        self._seed = draw_seed() + self._rank if self._cut.is_random else None

    def submit(self, request: Request | None) -> Tensor | None:
        """Work until this pass has come back. After None, work until the other ranks need this one no more."""
        self._outbox.send(request)
        self._own.append(request)
        result = None
        while self._live and result is None:
            result = self._run_tick()
        if request is None:
            self._transport.finish()
            self._outbox.wait()
        return result and result()

    def _run_tick(self) -> Callable[[], Tensor] | None:
        tick, self._tick = self._tick, self._tick + 1
        outputs = {
            asker: self._run_chunk(chunk, asker, request)
            for asker, chunk, request in self._passes(
                tick, lambda asker, chunk: self._routes[asker][chunk] == self._rank
            )
        }

        def is_an_end(asker: int, chunk: int) -> bool:
            return self._rank in self._link(asker, chunk)

        result = None
        for asker, chunk, request in self._passes(tick, is_an_end):
            source, target = self._link(asker, chunk)
            is_last = chunk == len(self._routes[asker]) - 1
            if target != self._rank:
                self._transport.send(outputs[asker], target, in_flight=len(self._routes))
                continue
            if source == self._rank:
                delivery = outputs[asker].detach
            else:
                delivery = self._transport.receive(self._buffer(request, None if is_last else chunk + 1), source)
            if is_last:
                result = delivery
            else:
                self._inputs[asker] = delivery
        return result

    def _link(self, asker: int, chunk: int) -> tuple[int, int]:
        """The ranks between which this chunk's output moves."""
        route = [*self._routes[asker], asker]
        return route[chunk], route[chunk + 1]

    def _passes(self, tick: int, is_wanted: Callable[[int, int], bool]) -> list[tuple[int, int, Request]]:
        """Those that are at a chunk in this tick, each with its asker and that chunk."""
        found = []
        for asker in list(self._live):
            turn, chunk = divmod(tick - self._slots[asker], self._period)
            if turn < 0 or chunk >= len(self._routes[asker]) or not is_wanted(asker, chunk):
                continue
            if self._requests.get(asker, (-1, None))[0] < turn:
                take = self._own.popleft if asker == self._rank else self._inboxes[asker].receive
                self._requests[asker] = turn, take()
            if (request := self._requests[asker][1]) is None:
                self._live.remove(asker)
                self._caches.pop(asker, None)
            else:
                found.append((asker, chunk, request))
        return found

    def _buffer(self, request: Request, chunk: int | None) -> Tensor:
        """For what enters this chunk, or else for what comes back to the asker."""
        if chunk is not None:
            return self._cut.chunks[chunk].empty_input(request)
        width = self._config.vocab_size if self._runs_head else self._cut.embedding_width
        return torch.empty(len(request.input_ids), 1, width, dtype=torch.float32, device=self._pipeline.device)

    def _run_chunk(self, number: int, asker: int, request: Request) -> Tensor:
        chunk: ModelChunk = self._cut.chunks[number]
        activation = self._inputs.pop(asker)() if number else None
        input_ids = torch.as_tensor(request.input_ids).to(chunk.device)
        options: dict[str, Any] = {
            name: torch.as_tensor(value).to(chunk.device) for name, value in request.options.items()
        }
        pictures = request.pictures.to(chunk.device) if request.pictures else None
        # Dropout must leave the generator alone, from which this rank samples.
        with _drawing_from(self._seed and self._seed + self._tick * len(self._routes) ** 2, chunk.device):
            if request.cache_name is None:
                output = chunk.infer(input_ids, activation, pictures, use_cache=False, **options)
            else:
                cache = self._cache(number, asker, request)
                length = cache.get_seq_length() + input_ids.shape[1]
                options |= {"use_cache": True, request.cache_name: cache}
                output = chunk.infer(input_ids, activation, pictures, **options)
                fill_up(cache, input_ids, length)
            if chunk.head is None:
                return output
            last = output[:, -1:]
            return (logits_of(self._model, Family.of(self._model), last) if self._runs_head else last).float()

    def _cache(self, number: int, asker: int, request: Request) -> DynamicCache:
        if number not in self._caches[asker]:
            self._caches[asker][number] = DynamicCache(config=self._config)
        cache = self._caches[asker][number]
        for beams in request.reordered:
            cache.reorder_cache(cast(torch.LongTensor, torch.as_tensor(beams)))
        return cache


def _drawing_from(seed: int | None, device: torch.device) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if seed is None else private_randomness(seed, device)
