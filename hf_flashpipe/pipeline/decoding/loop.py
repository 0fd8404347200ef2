"""What transformers' loop calls in the place of the model's forward."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from hf_flashpipe.distributed.ranks import gather_objects
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.caches import fill_up, find_cache
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.pictures.prompts import PromptPictures
from hf_flashpipe.pipeline.decoding.conveyor import Conveyor
from hf_flashpipe.pipeline.decoding.requests import Request
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.runtime.batch import StepOptions

MISTAKES = (ValueError, TypeError, FlashPipeError)  # in a call, which the caller may catch

_FOR_THE_DECODER = ("attention_mask", "position_ids", "cache_position")
_IMPLIED = ("input_ids", "use_cache", "return_dict", "logits_to_keep")


@contextlib.contextmanager
def decoding_on(decoding: "Decoding") -> Iterator["Decoding"]:
    """Collective. A rank leaves once no rank needs another pass, even if its own loop has raised."""
    try:
        yield decoding
    except Exception:
        decoding.serve()
        raise
    decoding.serve()


class Decoding:
    """For one call of `generate`. With `head`, each rank computes its own logits, and else the last stage does."""

    def __init__(
        self, pipeline: Pipeline, autocast_dtype: torch.dtype | None, head: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self._pipeline = pipeline
        self._options = StepOptions(autocast_dtype=autocast_dtype)
        self._head = head
        self._conveyor = Conveyor(pipeline, runs_head=head is None)
        self._loop_cache: Cache | None = None  # that of this rank's loop, which holds only a length
        self._reordered = list[Any]()
        self._cached_tokens = 0
        self._has_failed = False
        self._pictures: PromptPictures | None = None

    def without_pictures(self, input_ids: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords for transformers' loop, which would run the tower on this rank. The passes take them along."""
        keywords = dict(keywords)
        self._pictures = PromptPictures.take_from(without_adapters(self._pipeline.model), input_ids, keywords)
        return keywords

    def is_next_pass(self, inputs: Mapping[str, Any]) -> bool:
        """Whether a call is the loop's own, and one that `forward` takes. A logits processor may make others."""
        _, cache = find_cache(inputs)
        if self._loop_cache is not None:
            return cache is self._loop_cache
        is_first = cache is None or (type(cache) is DynamicCache and cache.get_seq_length() == 0)
        is_plain = is_first and inputs.get("logits_to_keep") == 1 and not _find_unknown_input(inputs)
        return is_plain or self._pictures is not None  # which no other forward would get

    def forward(self, input_ids: Tensor | None = None, **inputs: Any) -> CausalLMOutputWithPast:
        """It gives the last position's logits."""
        if unknown := _find_unknown_input(inputs):
            raise FlashPipeError(
                f"generate on a cut model can't honour {unknown}. Give it token ids and pictures only."
            )
        assert input_ids is not None
        cache_name, cache = find_cache(inputs)
        pictures = self._pictures.shown_in(input_ids.shape, self._cached_tokens) if self._pictures else None
        if cache_name or inputs.get("use_cache"):
            self._follow_cache(cache, input_ids)
        options = {name: inputs[name].cpu().numpy() for name in _FOR_THE_DECODER if inputs.get(name) is not None}
        request = Request(input_ids.cpu().numpy(), options, cache_name, self._reordered, pictures)
        self._reordered = []
        logits: Any = self._submit(request)
        if self._head is not None:
            with self._options.autocast(self._pipeline.device):
                logits = self._head(logits).float()
        return CausalLMOutputWithPast(
            logits=logits.to(input_ids.device), **{cache_name: inputs[cache_name]} if cache_name else {}
        )

    def serve(self) -> None:
        """Run the other ranks' passes until all have ended."""
        if not self._has_failed:
            self._submit(None)
            with watched(self._pipeline.settings.timeout_seconds):
                gather_objects(None)

    def _follow_cache(self, cache: Cache | None, input_ids: Tensor) -> None:
        if type(cache) is not DynamicCache or cache.get_seq_length() != self._cached_tokens:
            raise FlashPipeError(
                "generate on a cut model keeps a dynamic cache on each stage. Leave out cache_implementation, a cache "
                "of your own, guidance_scale and assisted decoding."
            )
        if self._loop_cache is None:
            self._loop_cache, reorder = cache, cache.reorder_cache
            vars(cache)["reorder_cache"] = lambda beams: self._reordered.append(beams.cpu().numpy()) or reorder(beams)  # type: ignore[func-returns-value]
        self._cached_tokens += input_ids.shape[1]
        fill_up(cache, input_ids, self._cached_tokens)

    def _submit(self, request: Request | None) -> Tensor | None:
        """An error leaves the next stage waiting, so it ends the run on every rank."""
        autocast = self._options.autocast(self._pipeline.device)
        with watched(self._pipeline.settings.timeout_seconds, fatal=True), torch.no_grad(), autocast:
            try:
                return self._conveyor.submit(request)
            except Exception as error:
                self._has_failed = True
                if isinstance(error, MISTAKES):
                    raise RuntimeError(f"A stage failed in generate: {type(error).__name__}: {error}") from error
                raise


def _find_unknown_input(inputs: Mapping[str, Any]) -> str | None:
    """The name of one that a pass would leave out."""
    given = {
        name for name, value in inputs.items() if not isinstance(value, Cache) and (isinstance(value, Tensor) or value)
    }
    return min(given - {*_FOR_THE_DECODER, *_IMPLIED}, default=None)
