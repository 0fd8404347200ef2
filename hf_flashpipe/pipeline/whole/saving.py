"""Saves a script's model from one process, and rescues it if the script fails after an update that was not saved."""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_flashpipe.distributed import signals
from hf_flashpipe.distributed.handles.requests import this_rank
from hf_flashpipe.distributed.meetings import Priority
from hf_flashpipe.distributed.ranks import acting_alone, count_ranks, failing_together, post, posted
from hf_flashpipe.distributed.watchdog import watchdog
from hf_flashpipe.models.experts.four_bits import as_loadable
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.handles.conversion import has_handles
from hf_flashpipe.models.head import overriding
from hf_flashpipe.models.weights.quantization import stored_settings
from hf_flashpipe.models.weights.writing import saves_adapters
from hf_flashpipe.pipeline.saving import NO_EXTRAS, SHARD_SIZE, Extras, replace_model, rescue
from hf_flashpipe.pipeline.whole.model import WholeModel
from hf_flashpipe.user_cache import digest

# With any other option, or another value of these, the stock method saves.
_USUAL_OPTIONS = {"safe_serialization": True, "save_embedding_layers": "auto"}


def save_pretrained(
    stock: Callable[..., Any], model: nn.Module, save_directory: Any, *args: Any, **options: Any
) -> Any:
    """The stock method works on handles too, but holds all the weights in memory, and overwrites files in place."""
    if not has_handles(model):
        return stock(model, save_directory, *args, **options)
    folder, rest = Path(save_directory), dict(options)
    state, size = rest.pop("state_dict", None), rest.pop("max_shard_size", SHARD_SIZE)
    # transformers writes on the first rank only, and PEFT wherever it is called.
    writes = rest.pop("is_main_process", True) and (this_rank() == 0 or not isinstance(model, PreTrainedModel))
    rest.pop("save_function", None)  # which both ignore
    is_quantized = not saves_adapters(model) and stored_settings(without_adapters(model).config)
    if not (args or is_quantized or any(value != _USUAL_OPTIONS.get(name) for name, value in rest.items())):
        return save_whole_model(model, folder, writes=writes, state=state, max_shard_size=size)
    if writes or args:
        loadable = as_loadable(model, model.state_dict()) if is_quantized else None
        with overriding(model, state_dict=lambda: loadable) if loadable else contextlib.nullcontext():
            stock(model, save_directory, *args, **options)
        note_saved(WholeModel.of(model), folder)
    return None


def save_whole_model(
    model: nn.Module,
    folder: Path,
    extras: Extras = NO_EXTRAS,
    *,
    writes: bool,
    state: Mapping[str, Tensor] | None = None,
    max_shard_size: int | str = SHARD_SIZE,
) -> None:
    """If all ranks call it for one folder, the first writes and the others wait. Otherwise each that `writes` does."""
    whole = WholeModel.of(model)
    write = functools.partial(_write, whole, model, folder, extras, max_shard_size, state)
    with signals.deferring():
        with whole.meeting(f"save {digest(os.fspath(folder))}", Priority.OPTIONAL) as all_came:
            if all_came:
                with failing_together():
                    if writes and this_rank() == 0:
                        write()
                return
        if writes:
            write()


def note_saved(whole: WholeModel, folder: Path) -> None:
    post(f"saved {whole.name}", json.dumps([whole.updates, str(folder.absolute())]))


def rescue_unsaved_models() -> list[str]:
    """After the script has failed on this rank. Returns a sentence for each model. One rank does it for all."""
    unsaved = [whole for whole in list(WholeModel.alive) if whole.updates and not _is_saved(whole)]
    if not unsaved:
        if count_ranks() > 1:
            watchdog().wait_for_rescue()
        return []
    with watchdog().rescuing() if count_ranks() > 1 else contextlib.nullcontext(True) as is_first:
        return list(map(_rescue, unsaved)) if is_first else []


def _write(
    whole: WholeModel,
    model: nn.Module,
    folder: Path,
    extras: Extras,
    max_shard_size: int | str,
    state: Mapping[str, Tensor] | None,
) -> None:
    def write_beside_weights(new: Path) -> None:
        if whole.pipeline is not None:
            whole.pipeline.batch_planner.save(new)
        extras.write(new)

    # Two processes that save alone to one folder would clear each other's new files away.
    lock = FileLock(Path(tempfile.gettempdir(), f"flashpipe-{digest((os.getuid(), str(folder.resolve())))}.lock"))
    with lock, acting_alone():
        replace_model(model, folder, Extras(write_beside_weights, extras.stale), max_shard_size, state)
        if hasattr(type(model), "create_or_update_model_card"):  # as PEFT's own method does
            model.create_or_update_model_card(folder)  # type: ignore[operator]
    note_saved(whole, folder)


def _is_saved(whole: WholeModel) -> bool:
    """A folder may have been temporary, as that of an upload is."""
    updates, folder = json.loads(posted(f"saved {whole.name}") or '[0, ""]')
    return bool(updates == whole.updates and Path(folder).exists())


def _rescue(whole: WholeModel) -> str:
    has_adapters = any(hasattr(type(module), "adapter_layer_names") for module in whole.base.modules())
    try:
        with acting_alone():
            place = rescue(whole.root if has_adapters else whole.base, Path("flashpipe"))
    except Exception as error:  # the script's own error must still be shown
        return f"The trained weights could not be rescued: {error}"
    if place is None:
        return "The trained weights could be written neither to the working folder nor to TMPDIR."
    return (
        f"The weights after update {whole.updates} were not saved, so they are kept in {place}, by rank {this_rank()}."
    )
