"""accelerate's `save_state` and `load_state`. The stock ones would keep the first stage only."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate import Accelerator
from accelerate.utils import RNG_STATE_NAME

from hf_flashpipe.checkpoints.atomic_folder import MANIFEST, publishing, verified
from hf_flashpipe.checkpoints.series import Series
from hf_flashpipe.checkpoints.state import TrainingState, restore_random_state
from hf_flashpipe.checkpoints.tensor_store import holds_tensors
from hf_flashpipe.distributed import signals
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.accelerate.private import has_state_hooks, recall, stock_optimizer
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.saving import state_of

if TYPE_CHECKING:
    from hf_flashpipe.integrations.accelerate.core import PipelineAccelerator

Folder = str | os.PathLike[str] | None

# A folder of its own can be replaced at a stroke, whatever else the user keeps beside it.
_STATE = "flashpipe_state"


def save_state(accelerator: "PipelineAccelerator", output_dir: Folder, options: dict[str, Any]) -> Path:
    _refuse(accelerator, "save_state", options, safe_serialization=True)
    project = accelerator.project_configuration
    if project.automatic_checkpoint_naming:
        folder = Path(accelerator.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
        if (folder / _STATE).exists():
            raise FlashPipeError(f"{folder} already exists. Set project_configuration.iteration to a later number.")
    elif output_dir is None:
        raise FlashPipeError("save_state needs a folder, or automatic_checkpoint_naming in the project's config.")
    else:
        folder = Path(output_dir).expanduser()

    timeout = accelerator.cutter.settings.timeout_seconds
    with signals.deferring(), watched(timeout), _training_state(accelerator, writes=False) as state:
        series = _named_checkpoints(accelerator)
        with publishing(folder / _STATE, series.next_sequence() if series else 0) as partial:
            state.save(partial, {"step": accelerator.step, "pipelines": accelerator.num_pipelines})
        project.iteration += 1
        if series and accelerator.is_main_process:
            series.rotate(project.total_limit)
        signals.agreed()
    return folder


def load_state(accelerator: "PipelineAccelerator", input_dir: Folder, options: dict[str, Any]) -> None:
    _refuse(accelerator, "load_state", options)
    if input_dir is None:
        if not ((series := _named_checkpoints(accelerator)) and series.sequences()):
            raise FlashPipeError("load_state was given no folder, and found no automatically named one. Give one.")
        input_dir = series.latest()
    folder = Path(input_dir).expanduser()
    with watched(accelerator.cutter.settings.timeout_seconds):
        folder = verified(folder if (folder / MANIFEST).exists() or not folder.is_dir() else folder / _STATE)
        if not holds_tensors(folder):
            raise FlashPipeError(f"{folder} holds a model but no training state. Give it to load_model.")
        with _training_state(accelerator, writes=True) as state:
            notes, randomness = state.load(folder)
    if state.per_rank and notes["pipelines"] != accelerator.num_pipelines:
        raise FlashPipeError(
            f"{folder} holds the data position of {notes['pipelines']} pipeline(s), but this run has "
            f"{accelerator.num_pipelines}. Resume with as many equal replicas."
        )
    accelerator.step = notes.get("step", 0)
    restore_random_state(randomness)


def is_our_state(accelerator: "PipelineAccelerator", input_dir: Folder) -> bool:
    """Whether the folder's latest state is ours, and not one that accelerate's own method has saved."""
    if input_dir is None:
        return bool((series := _named_checkpoints(accelerator)) and series.sequences())
    folder = Path(input_dir).expanduser()
    stock, ours = folder / f"{RNG_STATE_NAME}_0.pkl", folder / _STATE / MANIFEST
    return not stock.exists() or (ours.exists() and ours.stat().st_mtime_ns > stock.stat().st_mtime_ns)


@contextlib.contextmanager
def _training_state(accelerator: "PipelineAccelerator", *, writes: bool) -> Iterator[TrainingState]:
    def numbered(kind: str, parts: list[Any]) -> dict[str, Any]:
        return {f"{kind} {number}": part for number, part in enumerate(parts)}

    loaders = recall(accelerator, "dataloaders") if accelerator.use_stateful_dataloader else []
    shared = numbered("scheduler", recall(accelerator, "schedulers")) | numbered(
        "object", recall(accelerator, "custom_objects")
    )
    if accelerator.scaler is not None:
        shared["loss scaler"] = accelerator.scaler
    optimizers = list(dict.fromkeys(map(stock_optimizer, recall(accelerator, "optimizers"))))
    own = numbered("loader", loaders)
    with accelerator.on_stages(recall(accelerator, "models"), optimizers, writes=writes) as (stages, own_optimizers):
        state = state_of(stages, optimizers=own_optimizers, shared=shared, per_rank=own)
        if not writes:
            for pipeline in filter(None, map(Pipeline.of, stages)):
                pipeline.require_equal_copies()
        yield state


def _named_checkpoints(accelerator: "PipelineAccelerator") -> Series | None:
    if not accelerator.project_configuration.automatic_checkpoint_naming:
        return None
    return Series(Path(accelerator.project_dir, "checkpoints"), "checkpoint_", _STATE)


def _refuse(accelerator: Accelerator, method: str, options: dict[str, Any], **honoured: Any) -> None:
    if unknown := [name for name, value in options.items() if value != honoured.get(name)]:
        raise FlashPipeError(f"A pipeline's {method} can't honour {', '.join(unknown)}. Leave that out.")
    if has_state_hooks(accelerator):
        raise FlashPipeError(
            f"{method} can't run hooks, as no rank holds the whole model. Use register_for_checkpointing."
        )
    if not recall(accelerator, "models"):
        raise FlashPipeError(f"{method} came before any model was prepared. Call prepare first.")
