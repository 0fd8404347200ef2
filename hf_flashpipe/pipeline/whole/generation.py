"""`generate` on a script's model. If all ranks make a plain call, its passes run on the pipeline."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, cast

from torch import Tensor
from transformers import Cache, GenerationConfig

from hf_flashpipe.distributed.meetings import Priority
from hf_flashpipe.distributed.ranks import gather_objects
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import Family, without_adapters
from hf_flashpipe.models.head import logits_of, overriding
from hf_flashpipe.models.pictures.pixels import PIXEL_ARGUMENTS
from hf_flashpipe.models.pictures.prompts import PromptPictures
from hf_flashpipe.pipeline.decoding.loop import Decoding, decoding_on
from hf_flashpipe.pipeline.language_model import CutLanguageModel
from hf_flashpipe.pipeline.whole.calls import autocast_dtype_of, whole_behind
from hf_flashpipe.pipeline.whole.meeting import ONLY_SOME, find_obstacle, settle_for_a_call
from hf_flashpipe.pipeline.whole.model import WholeModel

_PLAIN_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")


def generate(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """No rank leaves before all have ended, so none can change what the others' passes run on."""
    whole = whole_behind(model)
    if whole is None or whole.why_alone:
        return stock(model, *args, **kwargs)
    arguments = dict(zip(list(inspect.signature(stock).parameters)[1:], args, strict=False)) | kwargs
    with whole.meeting("generate", Priority.OPTIONAL) as all_came:
        obstacle = _settle(whole, arguments) if all_came else ONLY_SOME
    if obstacle:
        with overriding(whole, why_alone=obstacle):
            return stock(model, *args, **kwargs)
    with (
        decoding_on(_start_decoding(whole)) as decoding,
        overriding(whole, decoding=decoding, why_alone="it is no plain pass of generate"),
    ):
        return stock(model, *args, **decoding.without_pictures(_prompts(arguments), kwargs))


def _prompts(arguments: Mapping[str, Any]) -> Any:
    return arguments.get("input_ids", arguments.get("inputs"))


def _settle(whole: WholeModel, arguments: Mapping[str, Any]) -> str | None:
    """Collective. Returns what keeps any rank's passes from the stages."""
    prompts = {name: arguments.get(name) for name in PIXEL_ARGUMENTS} | {"input_ids": _prompts(arguments)}
    if obstacle := settle_for_a_call(whole, prompts, trains=False, reads="hidden_states"):
        return obstacle
    stage, own = without_adapters(whole.stage), None
    if not _is_plain(whole.base, arguments):
        own = "generate's options need the whole cache"
    elif not Family.of(stage).decodes_with_a_cache:
        own = "this model's cache can't be divided among stages"
    try:
        PromptPictures.take_from(stage, _prompts(arguments), dict(arguments))
    except FlashPipeError as error:
        own = f"a pipeline can't take it. {error}"
    if len(set(gather_objects(autocast_dtype_of(whole)))) > 1:
        own = "the processes differ in their autocast"
    return find_obstacle(
        whole, whole.base.get_submodule(Family.of(stage).backbone) if _has_own_head(whole) else whole.base, own
    )


def _has_own_head(whole: WholeModel) -> bool:
    """Whether the plan has each process run the head. Otherwise it has left the last stage the time for that."""
    return bool(whole.pipeline and whole.pipeline.plan.workload and whole.pipeline.plan.workload.reads)


def _start_decoding(whole: WholeModel) -> Decoding:
    assert whole.pipeline is not None
    if not _has_own_head(whole):
        return Decoding(whole.pipeline, autocast_dtype_of(whole))
    whole.head_copies.make(whole.head_weights().values(), whole.cutter.device)
    return Decoding(whole.pipeline, autocast_dtype_of(whole), functools.partial(_logits, whole))


def _logits(whole: WholeModel, hidden: Tensor) -> Tensor:
    assert whole.pipeline is not None
    dtype = cast(CutLanguageModel, whole.pipeline.cut).activation_dtype
    with overriding(whole, is_running_alone=True):
        return logits_of(whole.base, Family.of(without_adapters(whole.stage)), hidden.to(dtype))


def _is_plain(model: Any, arguments: Mapping[str, Any]) -> bool:
    """Only transformers' usual loops may see the cache, as its keys will be on the stages."""
    config = copy.deepcopy(arguments.get("generation_config") or GenerationConfig())
    config.update(**model.generation_config.to_dict(), defaults_only=True)
    config.update(**{name: value for name, value in arguments.items() if name in vars(config)})
    return (
        config.get_generation_mode(arguments.get("assistant_model")) in _PLAIN_MODES
        and not any(isinstance(value, Cache) for value in arguments.values())
        and not (arguments.get("custom_generate") or config.return_dict_in_generate or config.prefill_chunk_size)
    )
