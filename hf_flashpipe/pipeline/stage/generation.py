"""`generate` on a cut model.

The rank that asks runs transformers' own loop, so sampling, beams, stopping and streamers are all stock. Only the
forward differs: it has every stage run its layers, each with a cache of its own.
"""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from hf_flashpipe.distributed.groups import host_group
from hf_flashpipe.distributed.meetings import ask_for_errand
from hf_flashpipe.distributed.ranks import count_ranks, gather_objects, own_rank
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.loss import capped
from hf_flashpipe.models.chunk import ModelChunk
from hf_flashpipe.models.families import Family, without_adapters
from hf_flashpipe.models.head import logit_cap, overriding
from hf_flashpipe.pipeline.pipeline import Pipeline, evaluating
from hf_flashpipe.runtime.batch import StepOptions

_FOR_THE_DECODER = ("attention_mask", "position_ids", "cache_position")
_MISTAKES = (ValueError, TypeError, FlashPipeError)  # in a call, which the caller may catch
_IMPLIED = ("use_cache", "return_dict", "logits_to_keep")


def generate(pipeline: Pipeline, *args: Any, **kwargs: Any) -> Any:
    """All ranks may call it, with the same prompts or each with its own, or the first alone."""
    ask_for_errand("generate", functools.partial(_follow, pipeline.name), pipeline.settings.timeout_seconds)
    return _take_turns(pipeline, (args, kwargs))


def _follow(pipeline: str) -> None:
    _take_turns(Pipeline.by_name[pipeline], None)


def _take_turns(pipeline: Pipeline, request: tuple[tuple[Any, ...], dict[str, Any]] | None) -> Any:
    """Ranks that ask the same get one answer."""
    with watched(pipeline.settings.timeout_seconds):
        pipeline.drain()
        own = None if request is None else repr(_describe(request))
        asked, adapters = zip(*gather_objects((own, _adapters_in_use(pipeline.model))), strict=True)
        if len(set(adapters) - {None}) > 1:
            raise FlashPipeError("The stages have different adapters switched on. Switch them on every process.")
        answer: Any = None
        for description in dict.fromkeys(filter(None, asked)):
            stages = _Stages(pipeline, leader=asked.index(description))
            with torch.no_grad(), evaluating(pipeline.model):  # in training, checkpointing would drop the cache
                result = stages.lead(*request) if request and stages.leader == own_rank() else stages.follow()
            if asked.count(description) > 1:
                result = _broadcast(send_to_device(result, "cpu"), stages.leader)
            answer = result if description == own else answer
    if isinstance(answer, Exception):
        raise answer
    return send_to_device(answer, pipeline.device)


@dataclass(frozen=True)
class _Pass:
    input_ids: Tensor
    options: dict[str, Tensor]  # the decoder's
    cache_name: str | None  # of the decoder's argument, if there is to be a cache
    reordered: list[Tensor]  # by beam search, since the last pass


class _Stages:
    """For one call of `generate`. Of a stage's replicas, the first takes part."""

    def __init__(self, pipeline: Pipeline, leader: int) -> None:
        self.leader = leader
        self._pipeline = pipeline
        self._model = without_adapters(pipeline.model)
        self._config = self._model.config.get_text_config()
        self._family = Family.of(self._model)
        placement = pipeline.settings.placement
        self._ranks = [placement.ranks(chunk)[0] for chunk in range(placement.chunks)]
        self._caches: dict[int, DynamicCache] = {}
        self._reordered = list[Tensor]()
        self._cached_tokens = 0

    def lead(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An error is returned, so that the others are never left waiting."""
        model: Any = self._model
        forward = functools.update_wrapper(functools.partial(self._forward), model.forward)
        try:
            with overriding(model, forward=forward):
                # A recurrent layer's state has no stand-in, so such models run all tokens again for each new one.
                result = type(model).generate(
                    model, *args, **kwargs | ({} if self._family.packs else {"use_cache": False})
                )
        except _MISTAKES as error:
            result = error
        _broadcast(None, self.leader)
        if isinstance(result, Mapping):  # its cache holds no keys
            return cast(Any, type(result))(
                **{name: value for name, value in result.items() if not isinstance(value, Cache)}
            )
        return result

    def follow(self) -> Any:
        while (step := _broadcast(None, self.leader)) is not None:
            self._run_or_end(step)

    def _forward(self, input_ids: Tensor | None = None, **inputs: Any) -> CausalLMOutputWithPast:
        given: Any = {name: value for name, value in inputs.items() if isinstance(value, Tensor | Cache) or value}
        cache_name = next((name for name, value in given.items() if isinstance(value, Cache)), None)
        if unknown := given.keys() - {cache_name, *_FOR_THE_DECODER, *_IMPLIED}:
            raise FlashPipeError(f"generate on a cut model can't honour {min(unknown)}. Give it token ids only.")
        assert input_ids is not None
        if cache_name:
            self._follow_cache(given[cache_name], input_ids)
        options = {name: given[name].cpu() for name in _FOR_THE_DECODER if name in given}
        step = _Pass(input_ids.cpu(), options, cache_name, self._reordered)
        self._reordered = []
        logits: Any = self._run_or_end(_broadcast(step, self.leader))
        return CausalLMOutputWithPast(
            logits=logits.to(input_ids.device), **{cache_name: given[cache_name]} if cache_name else {}
        )

    def _follow_cache(self, cache: Cache, input_ids: Tensor) -> None:
        """The loop's own cache holds only a length."""
        if type(cache) is not DynamicCache or cache.get_seq_length() != self._cached_tokens:
            raise FlashPipeError(
                "generate on a cut model keeps a dynamic cache on each stage. Leave out cache_implementation, a cache "
                "of your own, and assisted decoding."
            )
        if not self._cached_tokens:
            reorder = cache.reorder_cache
            vars(cache)["reorder_cache"] = lambda beams: self._reordered.append(beams.cpu()) or reorder(beams)  # type: ignore[func-returns-value]
        self._cached_tokens += input_ids.shape[1]
        self._count_tokens(cache, input_ids, ())

    def _run_or_end(self, step: _Pass) -> Tensor | None:
        """An error inside a pass leaves the next stage waiting, so it ends the run on every rank."""
        with watched(self._pipeline.settings.timeout_seconds, fatal=True):
            try:
                return self._run(step)
            except _MISTAKES as error:
                raise RuntimeError(f"A stage failed in generate: {type(error).__name__}: {error}") from error

    def _run(self, step: _Pass) -> Tensor | None:
        """On the leader, returns the last position's logits."""
        pipeline, rank, hidden = self._pipeline, own_rank(), None
        device, transport = pipeline.device, pipeline.network.transport
        with StepOptions(autocast_dtype=pipeline.autocast_dtype).autocast(device):
            for number in (number for number, holder in enumerate(self._ranks) if holder == rank):
                chunk = cast(ModelChunk, pipeline.cut.chunks[number])
                if number and self._ranks[number - 1] != rank:
                    shape = (*step.input_ids.shape, self._config.hidden_size)
                    empty = torch.empty(shape, dtype=chunk.activation_dtype, device=device)
                    hidden = transport.receive(empty, self._ranks[number - 1])()
                hidden = self._run_chunk(number, chunk, step, hidden if number else None)
                if chunk.head is not None:
                    hidden = capped(chunk.head(hidden[:, -1]).float(), logit_cap(self._model))[:, None]
                elif self._ranks[number + 1] != rank:
                    transport.send(hidden, self._ranks[number + 1])
        transport.finish()
        if rank in (last := self._ranks[-1], self.leader) and last != self.leader:
            box = [hidden.cpu() if rank == last and hidden is not None else None]
            passing: Any = dist.send_object_list if rank == last else dist.recv_object_list
            passing(box, self.leader if rank == last else last, group=host_group())
            return box[0]
        return hidden

    def _run_chunk(self, number: int, chunk: ModelChunk, step: _Pass, activation: Tensor | None) -> Tensor:
        input_ids, options = send_to_device((step.input_ids, step.options), chunk.device)
        if step.cache_name is None:
            return chunk.infer(input_ids, activation, use_cache=False, **options)
        if number not in self._caches:
            self._caches[number] = DynamicCache(config=self._config)
        for beams in step.reordered:
            self._caches[number].reorder_cache(cast(torch.LongTensor, beams))
        output = chunk.infer(
            input_ids, activation, use_cache=True, **options, **{step.cache_name: self._caches[number]}
        )
        self._count_tokens(self._caches[number], input_ids, chunk.attending_layers)
        return output

    def _count_tokens(self, cache: Cache, input_ids: Tensor, own_layers: Collection[int]) -> None:
        """Masks and positions are sized by the first layer's cache, so other stages' layers get one value a token."""
        stand_in = torch.zeros(len(input_ids), 1, input_ids.shape[1], 1, device=input_ids.device)
        for index in range(len(self._family.layers)):
            if index not in own_layers:
                cache.update(stand_in, stand_in, index)


def _broadcast(value: Any, source: int) -> Any:
    box = [value]
    if count_ranks() > 1:
        dist.broadcast_object_list(box, source, group=host_group())
    return box[0]


def _describe(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _describe(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_describe, value))
    if isinstance(value, Tensor):
        return value.tolist()
    return value if isinstance(value, str | int | float | GenerationConfig | None) else type(value).__name__


def _adapters_in_use(model: nn.Module) -> str | None:
    layer = next((module for module in model.modules() if hasattr(module, "lora_A")), None)
    return layer and repr(layer.disable_adapters or layer.active_adapters)  # type: ignore[return-value]
