"""The forward passes of `generate` on a cut model, with a cache on each stage.

Each rank that has prompts runs transformers' own loop, so sampling, beams, stopping and streamers are all stock. The
ranks go in rounds: all say which pass they need next, and those passes follow each other through the stages.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from hf_flashpipe.distributed.groups import host_group
from hf_flashpipe.distributed.ranks import gather_objects, own_rank
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.loss import capped
from hf_flashpipe.models.chunk import ModelChunk
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.head import logit_cap
from hf_flashpipe.pipeline.pipeline import Pipeline, evaluating
from hf_flashpipe.runtime.batch import StepOptions

MISTAKES = (ValueError, TypeError, FlashPipeError)  # in a call, which the caller may catch

_FOR_THE_DECODER = ("attention_mask", "position_ids", "cache_position")
_IMPLIED = ("input_ids", "use_cache", "return_dict", "logits_to_keep")


@contextlib.contextmanager
def decoding_on(pipeline: Pipeline) -> Iterator["Decoding"]:
    """Collective. A rank leaves once no rank needs another pass, even if its own loop has raised."""
    decoding = Decoding(pipeline)
    with evaluating(pipeline.model):  # in training, checkpointing would drop the cache
        try:
            yield decoding
        except Exception:
            decoding.serve()
            raise
        decoding.serve()


def _find_cache(inputs: Mapping[str, Any]) -> tuple[str | None, Cache | None]:
    """With the name of its argument, which depends on transformers' version."""
    return next(((name, value) for name, value in inputs.items() if isinstance(value, Cache)), (None, None))


def _find_unknown_input(inputs: Mapping[str, Any]) -> str | None:
    """The name of one that a pass would leave out."""
    given = {
        name for name, value in inputs.items() if not isinstance(value, Cache) and (isinstance(value, Tensor) or value)
    }
    return min(given - {*_FOR_THE_DECODER, *_IMPLIED}, default=None)


@dataclass(frozen=True)
class _Pass:
    input_ids: Tensor
    options: dict[str, Tensor]  # the decoder's
    cache_name: str | None  # of the decoder's argument, if there is to be a cache
    reordered: list[Tensor]  # by beam search, since the last pass


class Decoding:
    """For one call of `generate`. Of a stage's replicas, the first takes part."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._loop_cache: Cache | None = None  # that of this rank's loop, which holds only a length
        self._pipeline = pipeline
        self._model = without_adapters(pipeline.model)
        self._config = self._model.config.get_text_config()
        placement = pipeline.settings.placement
        self._ranks = [placement.ranks(chunk)[0] for chunk in range(placement.chunks)]
        self._caches = defaultdict[int, dict[int, DynamicCache]](dict)  # by the rank that asks, and then by chunk
        self._reordered = list[Tensor]()
        self._cached_tokens = 0
        self._has_failed = False

    def is_next_pass(self, inputs: Mapping[str, Any]) -> bool:
        """Whether a call is the loop's own, and one that `forward` takes. A logits processor may make others."""
        _, cache = _find_cache(inputs)
        if self._loop_cache is not None:
            return cache is self._loop_cache
        is_first = type(cache) is DynamicCache and cache.get_seq_length() == 0 and inputs.get("logits_to_keep") == 1
        return is_first and not _find_unknown_input(inputs)

    def forward(self, input_ids: Tensor | None = None, **inputs: Any) -> CausalLMOutputWithPast:
        """In the place of the model's own. It gives the last position's logits."""
        if unknown := _find_unknown_input(inputs):
            raise FlashPipeError(f"generate on a cut model can't honour {unknown}. Give it token ids only.")
        assert input_ids is not None
        cache_name, cache = _find_cache(inputs)
        if cache_name or inputs.get("use_cache"):
            self._follow_cache(cache, input_ids)
        options = {name: inputs[name].cpu() for name in _FOR_THE_DECODER if inputs.get(name) is not None}
        own, self._reordered = _Pass(input_ids.cpu(), options, cache_name, self._reordered), []
        logits: Any = self._run_round(self._gather(own))
        return CausalLMOutputWithPast(
            logits=logits.to(input_ids.device), **{cache_name: inputs[cache_name]} if cache_name else {}
        )

    def serve(self) -> None:
        """Run the other ranks' passes until all have ended."""
        while not self._has_failed and (passes := self._gather(None)):
            self._run_round(passes)

    def _follow_cache(self, cache: Cache | None, input_ids: Tensor) -> None:
        if type(cache) is not DynamicCache or cache.get_seq_length() != self._cached_tokens:
            raise FlashPipeError(
                "generate on a cut model keeps a dynamic cache on each stage. Leave out cache_implementation, a cache "
                "of your own, guidance_scale and assisted decoding."
            )
        if self._loop_cache is None:
            self._loop_cache, reorder = cache, cache.reorder_cache
            vars(cache)["reorder_cache"] = lambda beams: self._reordered.append(beams.cpu()) or reorder(beams)  # type: ignore[func-returns-value]
        self._cached_tokens += input_ids.shape[1]
        _fill_up(cache, input_ids, self._cached_tokens)

    def _gather(self, own: _Pass | None) -> dict[int, _Pass]:
        with watched(self._pipeline.settings.timeout_seconds):
            passes = {rank: theirs for rank, theirs in enumerate(gather_objects(own)) if theirs}
        for ended in self._caches.keys() - passes.keys():
            del self._caches[ended]
        return passes

    def _run_round(self, passes: dict[int, _Pass]) -> Tensor | None:
        """Returns this rank's logits. An error leaves the next stage waiting, so it ends the run on every rank."""
        pipeline = self._pipeline
        autocast = StepOptions(autocast_dtype=pipeline.autocast_dtype).autocast(pipeline.device)
        with watched(pipeline.settings.timeout_seconds, fatal=True), torch.no_grad(), autocast:
            try:
                return self._deliver(passes, self._run_own_chunks(passes))
            except Exception as error:
                self._has_failed = True
                if isinstance(error, MISTAKES):
                    raise RuntimeError(f"A stage failed in generate: {type(error).__name__}: {error}") from error
                raise

    def _run_own_chunks(self, passes: dict[int, _Pass]) -> dict[int, Tensor]:
        """Returns the last own chunk's outputs, by the rank that asks."""
        rank, transport, outputs = own_rank(), self._pipeline.network.transport, dict[int, Tensor]()
        for number in (number for number, holder in enumerate(self._ranks) if holder == rank):
            chunk = cast(ModelChunk, self._pipeline.cut.chunks[number])
            for asker, step in passes.items():
                hidden = outputs.get(asker)
                if number and self._ranks[number - 1] != rank:
                    shape = (*step.input_ids.shape, self._config.hidden_size)
                    empty = torch.empty(shape, dtype=chunk.activation_dtype, device=self._pipeline.device)
                    hidden = transport.receive(empty, self._ranks[number - 1])()
                hidden = self._run_chunk(number, chunk, asker, step, hidden)
                if chunk.head is not None:
                    hidden = capped(chunk.head(hidden[:, -1]).float(), logit_cap(self._model))[:, None]
                elif self._ranks[number + 1] != rank:
                    transport.send(hidden, self._ranks[number + 1], in_flight=len(passes))
                outputs[asker] = hidden
        transport.finish()
        return outputs

    def _deliver(self, askers: Collection[int], outputs: dict[int, Tensor]) -> Tensor | None:
        """Bring each rank its logits from the last stage."""
        rank, last = own_rank(), self._ranks[-1]
        if rank == last:
            for asker in (asker for asker in askers if asker != rank):
                dist.send_object_list([outputs[asker].cpu()], asker, group=host_group())
            return outputs.get(rank)
        box: list[Any] = [None]
        if rank in askers:
            dist.recv_object_list(box, last, group=host_group())
        return box[0]

    def _run_chunk(self, number: int, chunk: ModelChunk, asker: int, step: _Pass, activation: Tensor | None) -> Tensor:
        input_ids, options = send_to_device((step.input_ids, step.options), chunk.device)
        if step.cache_name is None:
            return chunk.infer(input_ids, activation, use_cache=False, **options)
        if number not in self._caches[asker]:
            self._caches[asker][number] = DynamicCache(config=self._config)
        cache = self._caches[asker][number]
        for beams in step.reordered:
            cache.reorder_cache(cast(torch.LongTensor, beams))
        length = cache.get_seq_length() + input_ids.shape[1]
        output = chunk.infer(input_ids, activation, use_cache=True, **options, **{step.cache_name: cache})
        _fill_up(cache, input_ids, length)
        return output


def _fill_up(cache: Cache, input_ids: Tensor, length: int) -> None:
    """Masks and positions are sized by the first layer's cache, so other stages' layers get one value a token."""
    stand_in = torch.zeros(len(input_ids), 1, input_ids.shape[1], 1, device=input_ids.device)
    for index in range(max(1, len(cache.layers))):
        if cache.get_seq_length(index) < length:
            cache.update(stand_in, stand_in, index)
