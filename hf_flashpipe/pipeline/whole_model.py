"""A model's methods that would silently act on one stage alone. Each is made to cover all, or is refused."""

import contextlib
import copy
import functools
import os
from collections import OrderedDict
from pathlib import Path
from typing import Any, NoReturn

from torch import nn

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.weights.resizing import resize_tables
from hf_flashpipe.pipeline.generation import generate
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.pushing import UPLOAD_OPTIONS, push_model, save_and_push
from hf_flashpipe.pipeline.saving import SHARD_SIZE, save_model

_COPY = "Load the model again, or copy it while it is whole, and prepare the copy too."
# What `save_pretrained` may be given without changing what it writes.
_HARMLESS = {"state_dict": None, "safe_serialization": True, "save_embedding_layers": "auto"}


def take_over_methods(model: nn.Module, pipeline: Pipeline) -> None:
    methods: dict[str, Any] = {"push_to_hub": functools.partial(push_model, model)}
    methods["save_pretrained"] = functools.partial(_save_pretrained, model)
    if model is pipeline.model:  # PEFT's wrapper passes these on
        methods["generate"] = functools.partial(generate, pipeline)
        methods["resize_token_embeddings"] = functools.partial(_resize_token_embeddings, pipeline)
    if pipeline.settings.as_ddp:
        methods["state_dict"] = functools.partial(_own_state, model)
    methods["disable_adapter"] = functools.partial(_disable_adapter, model)
    methods["num_parameters"] = pipeline.count_parameters
    vars(model).update({name: method for name, method in methods.items() if hasattr(model, name)})
    vars(model)["__deepcopy__"] = functools.partial(_refuse, "copy.deepcopy", _COPY)


def _refuse(method: str, fix: str, *_: Any, **__: Any) -> NoReturn:
    raise FlashPipeError(f"{method} can't work on a model cut into stages. {fix}")


def _disable_adapter(model: Any) -> contextlib.AbstractContextManager[None]:
    """PEFT raises on a stage that has no adapter."""
    has_adapters = any(hasattr(type(module), "adapter_layer_names") for module in model.modules())
    return type(model).disable_adapter(model) if has_adapters else contextlib.nullcontext()


class _OwnState(OrderedDict[str, Any]):
    """A script takes it for the whole model's."""

    def __reduce__(self) -> NoReturn:
        raise FlashPipeError("Each process has only its own part of the state dict. Save with model.save_pretrained.")

    def __deepcopy__(self, memo: dict[int, Any]) -> "_OwnState":
        return _OwnState(copy.deepcopy(dict(self), memo))


def _own_state(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    state = type(model).state_dict(model, *args, **kwargs)
    return state if args or kwargs.get("destination") is not None else _OwnState(state)


def _resize_token_embeddings(
    pipeline: Pipeline,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    mean_resizing: bool = True,
) -> nn.Module:
    """Collective."""
    model, multiple = without_adapters(pipeline.model), pad_to_multiple_of or 1
    before = model.config.get_text_config().vocab_size
    if (count := -(-(new_num_tokens or before) // multiple) * multiple) != before:
        resize_tables(model, count, mean_resizing)
        pipeline.sync_model_changes(pipeline.autocast_dtype, master_weights=False)
    return model.get_input_embeddings()


def _save_pretrained(
    model: nn.Module,
    save_directory: str | os.PathLike[str],
    *,
    max_shard_size: int | str = SHARD_SIZE,
    is_main_process: bool = True,
    save_function: object = None,
    push_to_hub: bool = False,
    **options: Any,
) -> None:
    """Every rank has a part to write, so the two arguments that keep the others from writing have no use."""
    if (given := options.get("state_dict")) is not None and given.keys() == model.state_dict().keys():
        del options["state_dict"]  # scripts pass the model's own
    upload = {name: options.pop(name) for name in UPLOAD_OPTIONS if name in options and push_to_hub}
    if unknown := [name for name, value in options.items() if value != _HARMLESS.get(name)]:
        raise FlashPipeError(f"A cut model's save_pretrained can't honour {', '.join(unknown)}. Leave that out.")
    if push_to_hub:
        save_and_push(model, Path(save_directory), max_shard_size, upload)
    else:
        save_model(model, Path(save_directory), max_shard_size=max_shard_size, method="save_pretrained")
