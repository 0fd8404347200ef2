"""`generate` on a script's model. If all ranks make a plain call, its passes run on the pipeline."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from transformers import Cache, GenerationConfig

from hf_flashpipe.distributed.meetings import Priority
from hf_flashpipe.models.families import Family, without_adapters
from hf_flashpipe.pipeline.decoding import decoding_on
from hf_flashpipe.pipeline.whole.calls import autocast_dtype_of, settle_for_a_call, whole_behind
from hf_flashpipe.pipeline.whole.model import WholeModel

_PLAIN_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")


def generate(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    whole = whole_behind(model)
    if whole is None or whole.decoding is not None:
        return stock(model, *args, **kwargs)
    arguments = dict(zip(list(inspect.signature(stock).parameters)[1:], args, strict=False)) | kwargs
    with _on_the_pipeline(whole) if _is_plain(model, arguments) else contextlib.nullcontext():
        return stock(model, *args, **kwargs)


@contextlib.contextmanager
def _on_the_pipeline(whole: WholeModel) -> Iterator[None]:
    """No rank leaves before all have ended, so none can change what the others' passes run on."""
    whole.has_asked_for_a_cut = True
    obstacle = "it has its own autocast" if autocast_dtype_of(whole) != whole.cutter.autocast_dtype() else None
    with whole.meeting("generate", Priority.OPTIONAL) as all_came:
        is_ready = all_came and settle_for_a_call(whole, {}, obstacle, trains=False) is None
    # A recurrent layer's state has no stand-in in the loop's cache.
    if not (is_ready and whole.pipeline and Family.of(without_adapters(whole.stage)).packs):
        yield
        return
    with decoding_on(whole.pipeline) as whole.decoding:
        try:
            yield
        finally:
            whole.decoding = None


def _is_plain(model: Any, arguments: Mapping[str, Any]) -> bool:
    """Only transformers' usual loops may see the cache, as its keys will be on the stages."""
    config = copy.deepcopy(arguments.get("generation_config") or GenerationConfig())
    config.update(**model.generation_config.to_dict(), defaults_only=True)
    config.update(**{name: value for name, value in arguments.items() if name in vars(config)})
    return (
        not any(module.training for module in model.modules())
        and config.get_generation_mode(arguments.get("assistant_model")) in _PLAIN_MODES
        and not any(isinstance(value, Cache) for value in arguments.values())
        and not (arguments.get("custom_generate") or config.return_dict_in_generate or config.prefill_chunk_size)
    )
