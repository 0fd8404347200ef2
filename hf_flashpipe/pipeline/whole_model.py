"""A model's methods that would silently act on one stage alone. Each is made to cover all, or is refused."""

import functools
import os
from pathlib import Path
from typing import Any, NoReturn

from torch import nn

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.saving import SHARD_SIZE, save_model

_SAVE = "Call accelerator.save_model(model, folder) or trainer.save_model()"
_REFUSED = {
    "push_to_hub": f"{_SAVE}, and upload that folder.",
    "generate": f"{_SAVE}, and load that folder with from_pretrained.",
    "resize_token_embeddings": "Load the model whole, resize it, and then pass it to prepare.",
}
_COPY = "Load the model again, or copy it while it is whole, and prepare the copy too."
# What `save_pretrained` may be given without changing what it writes.
_HARMLESS = {"state_dict": None, "safe_serialization": True, "push_to_hub": False, "save_embedding_layers": "auto"}


def take_over_methods(model: nn.Module, pipeline: Pipeline) -> None:
    methods: dict[str, Any] = {name: functools.partial(_refuse, name, fix) for name, fix in _REFUSED.items()}
    methods["save_pretrained"] = functools.partial(_save_pretrained, model)
    methods["num_parameters"] = pipeline.count_parameters
    vars(model).update({name: method for name, method in methods.items() if hasattr(model, name)})
    vars(model)["__deepcopy__"] = functools.partial(_refuse, "copy.deepcopy", _COPY)


def _refuse(method: str, fix: str, *_: Any, **__: Any) -> NoReturn:
    raise FlashPipeError(f"{method} can't work on a model cut into stages. {fix}")


def _save_pretrained(
    model: nn.Module,
    save_directory: str | os.PathLike[str],
    *,
    max_shard_size: int | str = SHARD_SIZE,
    is_main_process: bool = True,
    save_function: object = None,
    **options: Any,
) -> None:
    """Every rank has a part to write, so the two arguments that keep the others from writing have no use."""
    if unknown := [name for name, value in options.items() if value != _HARMLESS.get(name)]:
        raise FlashPipeError(f"A cut model's save_pretrained can't honour {', '.join(unknown)}. Leave that out.")
    save_model(model, Path(save_directory), max_shard_size=max_shard_size, method="save_pretrained")
