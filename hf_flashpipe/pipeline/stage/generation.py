"""`generate` on a stage of our own classes."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any, cast

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import Cache, GenerationConfig

from hf_flashpipe.distributed.groups import host_group
from hf_flashpipe.distributed.meetings import ask_for_errand
from hf_flashpipe.distributed.ranks import gather_objects, own_rank
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import Family, without_adapters
from hf_flashpipe.models.head import overriding
from hf_flashpipe.pipeline.decoding.loop import MISTAKES, Decoding, decoding_on
from hf_flashpipe.pipeline.pipeline import Pipeline, evaluating


def generate(pipeline: Pipeline, *args: Any, **kwargs: Any) -> Any:
    """All ranks may call it, with the same prompts or each with its own, or the first alone."""
    ask_for_errand("generate", functools.partial(_follow, pipeline.name), pipeline.settings.timeout_seconds)
    return _answer(pipeline, (args, kwargs))


def _follow(pipeline: str) -> None:
    _answer(Pipeline.by_name[pipeline], None)


def _answer(pipeline: Pipeline, request: tuple[tuple[Any, ...], dict[str, Any]] | None) -> Any:
    """Ranks that ask the same get one answer, which the first of them works out."""
    with watched(pipeline.settings.timeout_seconds):
        pipeline.drain()
        own = None if request is None else repr(_describe(request))
        asked, adapters = zip(*gather_objects((own, _adapters_in_use(pipeline.model))), strict=True)
        if len(set(adapters) - {None}) > 1:
            raise FlashPipeError("The stages have different adapters switched on. Switch them on every process.")
        # In training mode, checkpointing would drop the cache.
        with evaluating(pipeline.model), decoding_on(Decoding(pipeline, pipeline.autocast_dtype)) as decoding:
            is_first = asked.index(own) == own_rank()
            answer = _run_loop(without_adapters(pipeline.model), decoding, *request) if request and is_first else None
        for description in dict.fromkeys(filter(None, asked)):
            if asked.count(description) > 1:
                box = [send_to_device(answer, "cpu")]
                dist.broadcast_object_list(box, asked.index(description), group=host_group())
                answer = box[0] if description == own else answer
    if isinstance(answer, Exception):
        raise answer
    return send_to_device(answer, pipeline.device)


def _run_loop(model: Any, decoding: Decoding, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A mistake is returned, so that it reaches all who have made it."""
    forward = functools.update_wrapper(functools.partial(decoding.forward), model.forward)
    if not Family.of(model).decodes_with_a_cache:  # so all tokens run again each time
        kwargs = kwargs | {"use_cache": False}
    try:
        kwargs = decoding.without_pictures(args[0] if args else kwargs.get("input_ids", kwargs.get("inputs")), kwargs)
        with overriding(model, forward=forward):
            result = type(model).generate(model, *args, **kwargs)
    except MISTAKES as error:
        return error
    if isinstance(result, Mapping):  # its cache holds no keys
        return cast(Any, type(result))(**{name: one for name, one in result.items() if not isinstance(one, Cache)})
    return result


def _describe(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _describe(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_describe, value))
    if isinstance(value, Tensor):
        return value.shape, zlib.crc32(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return value if isinstance(value, str | int | float | GenerationConfig | None) else type(value).__name__


def _adapters_in_use(model: nn.Module) -> str | None:
    layer = next((module for module in model.modules() if hasattr(module, "lora_A")), None)
    return layer and repr(layer.disable_adapters or layer.active_adapters)  # type: ignore[return-value]
