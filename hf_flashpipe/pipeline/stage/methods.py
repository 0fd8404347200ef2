"""Replaces the methods that would silently act on one stage alone. Each then covers all stages, or is refused."""

import contextlib
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

from hf_flashpipe.distributed.meetings import ask_for_errand
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.weights.resizing import resize_tables
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.saving import SHARD_SIZE
from hf_flashpipe.pipeline.stage.calls import StageCalls
from hf_flashpipe.pipeline.stage.generation import generate
from hf_flashpipe.pipeline.stage.optimizers import support_torch_on
from hf_flashpipe.pipeline.stage.pushing import UPLOAD_OPTIONS, push_model, save_and_push
from hf_flashpipe.pipeline.stage.saving import save_model
from hf_flashpipe.pipeline.stage.state_dict import complete_state_dict, state_to_save
from hf_flashpipe.runtime.cut_model import count_change, own_part_only

_CHANGE_WEIGHTS = ("merge_and_unload", "merge_adapter", "unmerge_adapter", "unload")  # methods of a PeftModel
_COPY = "Load the model again, or copy it while it is whole, and prepare the copy too."
# What `save_pretrained` may be given without changing what it writes.
_HARMLESS = {"safe_serialization": True, "save_embedding_layers": "auto"}


def take_over_methods(model: nn.Module, pipeline: Pipeline) -> None:
    """Collective. `model` is the stage, or the PeftModel around it."""
    methods: dict[str, Any] = {
        "push_to_hub": functools.partial(push_model, model),
        "save_pretrained": functools.partial(_save_pretrained, model),
        "disable_adapter": functools.partial(_disable_adapter, model),
        "num_parameters": pipeline.count_parameters,
    }
    if model is pipeline.model:  # PEFT's wrapper passes these on
        methods["generate"] = functools.partial(generate, pipeline)
        methods["resize_token_embeddings"] = functools.partial(_resize_token_embeddings, pipeline)
        methods["load_adapter"] = functools.partial(_load_adapter, model)
        StageCalls.of(pipeline)
        complete_state_dict(pipeline)
        support_torch_on(pipeline)
    else:
        methods |= {name: functools.partial(_change_every_stage, pipeline, model, name) for name in _CHANGE_WEIGHTS}
    vars(model).update({name: method for name, method in methods.items() if hasattr(model, name)})
    vars(model)["__deepcopy__"] = functools.partial(_refuse, "copy.deepcopy", _COPY)


def _load_adapter(model: Any, *args: Any, **kwargs: Any) -> Any:
    with own_part_only():
        return type(model).load_adapter(model, *args, **kwargs)


def _change_every_stage(pipeline: Pipeline, model: nn.Module, method: str, *args: Any, **kwargs: Any) -> Any:
    """All ranks may call it, or the first alone."""
    errand = functools.partial(_change_own_stage, pipeline.name, method, args, kwargs)
    with watched(pipeline.settings.timeout_seconds):
        return ask_for_errand(method, errand, pipeline.settings.timeout_seconds)()


def _change_own_stage(name: str, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    pipeline = Pipeline.by_name[name]
    pipeline.drain()
    with own_part_only():
        changed = getattr(pipeline.wrapped.base_model, method)(*args, **kwargs)
    count_change(pipeline.model)
    StageCalls.of(pipeline).note_update()
    return changed


def _refuse(method: str, fix: str, *_: Any, **__: Any) -> NoReturn:
    raise FlashPipeError(f"{method} can't work on a model cut into stages. {fix}")


def _disable_adapter(model: Any) -> contextlib.AbstractContextManager[None]:
    """PEFT raises on a stage that has no adapter."""
    has_adapters = any(hasattr(type(module), "adapter_layer_names") for module in model.modules())
    return type(model).disable_adapter(model) if has_adapters else contextlib.nullcontext()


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
    state_dict: Mapping[str, Tensor] | None = None,
    **options: Any,
) -> None:
    """Every rank has a part to write, so the two arguments that keep the others from writing have no use."""
    state = None if state_dict is None else state_to_save(model, state_dict)
    upload = {name: options.pop(name) for name in UPLOAD_OPTIONS if name in options and push_to_hub}
    if unknown := [name for name, value in options.items() if value != _HARMLESS.get(name)]:
        raise FlashPipeError(f"A cut model's save_pretrained can't honour {', '.join(unknown)}. Leave that out.")
    if push_to_hub:
        save_and_push(model, Path(save_directory), max_shard_size, upload, state)
    else:
        save_model(model, Path(save_directory), max_shard_size=max_shard_size, method="save_pretrained", state=state)
