"""Saves a cut model as an ordinary folder, whether all ranks ask for it or the first alone."""

import atexit
import contextlib
import functools
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from hf_flashpipe.checkpoints.result_folder import replacing, saving_to, staging
from hf_flashpipe.checkpoints.state import TrainingState
from hf_flashpipe.distributed import signals
from hf_flashpipe.distributed.errands import HANDLERS, Errand, errands
from hf_flashpipe.distributed.ranks import count_ranks, failing_together, gather_objects, own_rank
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.weights.inheritance import Inheritance
from hf_flashpipe.models.weights.quantization import BASE_QUANTIZATION
from hf_flashpipe.models.weights.writing import adapter_tensors, weight_files, write_configs, write_weights
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.planner.advice import format_bytes
from hf_flashpipe.runtime.layers.quantized import dequantized_bytes

SHARD_SIZE = "5GB"


@dataclass(frozen=True)
class Extras:
    """What the first rank writes beside the weights, and what it removes with the earlier ones."""

    write: Callable[[Path], object] = lambda _: None
    stale: Collection[Path] = ()


_NO_EXTRAS = Extras()


def save_model(
    model: nn.Module,
    folder: Path,
    extras: Extras = _NO_EXTRAS,
    max_shard_size: int | str = SHARD_SIZE,
    method: str = "save_model",
) -> None:
    """The earlier model stays until this one is whole on the disk. If that fails, the weights go somewhere else."""
    pipeline, has_adapters = _pipeline_of(model), without_adapters(model) is not model
    errand = {"kind": "save", "method": method, "pipeline": pipeline.name, "has_adapters": has_adapters}
    errand |= {"folder": str(folder), "max_shard_size": max_shard_size}
    with signals.deferring(), watched(pipeline.settings.timeout_seconds):
        _save(errand if count_ranks() == 1 else errands().agree(errand), extras, model)


def write_model(
    model: nn.Module, folder: Path, extras: Extras = _NO_EXTRAS, max_shard_size: int | str = SHARD_SIZE
) -> None:
    """Collective. Into a folder that nobody reads yet."""
    pipeline = _pipeline_of(model)
    write_weights(model, folder, max_shard_size)
    _write_all_but_weights(pipeline, model, folder, extras)


def rehearse_save(model: nn.Module, folder: Path, extras: Extras) -> None:
    """Collective. Tries all of a save but the weights, while no work is at stake."""
    with staging(folder) as trial:
        _write_all_but_weights(_pipeline_of(model), model, trial, extras)


def require_room(folder: Path, needed_bytes: int) -> None:
    """Collective."""
    with failing_together():
        if own_rank() == 0 and (free := shutil.disk_usage(folder).free) < needed_bytes:
            raise FlashPipeError(
                f"The disk of {folder} has {format_bytes(free)} free, but the run's saves need at least "
                f"{format_bytes(needed_bytes)}. Make room, or choose another output_dir."
            )


def count_bytes(model: nn.Module, *, only_trained: bool) -> int:
    """Collective. Of the whole model's weights, with any 4-bit ones dequantized."""
    counted = {name: p for name, p in model.named_parameters() if p.requires_grad or not only_trained}
    own = {name: dequantized_bytes(parameter) for name, parameter in counted.items()}
    if not only_trained:
        own |= {name: tensor.nbytes for name, tensor in Inheritance.of(without_adapters(model)).tensors.items()}
    return sum({name: size for held in gather_objects(own) for name, size in held.items()}.values())


def state_of(models: Sequence[nn.Module], **parts: Any) -> TrainingState:
    """Collective. Beside adapters, the only frozen weights that are written are those that PEFT would save."""
    weights, written_here, optional = dict[str, Tensor](), set[Tensor](), set[str]()
    states_here, updated_elsewhere = set[Tensor](), set[Tensor]()
    for number, model in enumerate(models):
        pipeline, persistent = Pipeline.of(model), model.state_dict().keys()
        assert pipeline is not None
        pipeline.drain()
        own: dict[str, Tensor] = dict(model.named_parameters())
        frozen = {name for name, weight in own.items() if hasattr(model, "peft_config") and not weight.requires_grad}
        own |= {name: buffer for name, buffer in model.named_buffers() if name in persistent}
        adapters = getattr(model, "peft_config", ())
        resized = {tensor.data_ptr() for adapter in adapters for tensor in adapter_tensors(model, adapter).values()}
        kept = (tensor for name, tensor in own.items() if name not in frozen or tensor.data_ptr() in resized)
        written_here.update(pipeline.runner.counted_here(kept))
        states_here.update(pipeline.runner.states_written_here(own.values()))
        updated_elsewhere |= pipeline.runner.updated_elsewhere()
        weights |= {f"{number}/{name}": tensor for name, tensor in own.items()}
        optional |= {f"{number}/{name}" for name in frozen}
    return TrainingState(weights, written_here, states_here, updated_elsewhere, optional=optional, **parts)


@functools.cache
def serve_saves_at_exit(timeout_seconds: float) -> None:
    """Collective. A script may end with a save on the first rank alone."""

    def serve() -> None:
        if Pipeline.unsaved and count_ranks() > 1 and not hasattr(sys, "last_value"):  # set by an uncaught error
            with contextlib.suppress(FlashPipeError, SystemExit):  # the first rank reports them
                errands().meet(timeout_seconds)

    if count_ranks() > 1:
        errands()  # first, so that its watchdog leaves after us
        signals.start_listener()
        atexit.register(serve)


def _serve(errand: Errand) -> None:
    with signals.deferring():
        _save(errand, _NO_EXTRAS, None)


HANDLERS["save"] = _serve


def _save(errand: Errand, extras: Extras, model: nn.Module | None) -> None:
    with failing_together():
        if (pipeline := Pipeline.by_name.get(errand["pipeline"])) is not None and model is None:
            model = pipeline.wrapped if errand["has_adapters"] else pipeline.model
        if pipeline is None or model is None or (without_adapters(model) is not model) != errand["has_adapters"]:
            raise FlashPipeError(f"This rank doesn't have that model. Call {errand['method']} on every process.")
    folder = Path(errand["folder"])
    with watched(pipeline.settings.timeout_seconds):
        pipeline.drain()
        try:
            pipeline.require_equal_copies()
            stale = [*extras.stale, *([folder / BASE_QUANTIZATION] if errand["has_adapters"] else weight_files(folder))]
            with replacing(folder, stale) as new:
                write_model(model, new, extras, errand["max_shard_size"])
        except FlashPipeError as error:
            raise FlashPipeError(f"{error} {_rescue(model, folder)}") from error
        Pipeline.unsaved = None if Pipeline.unsaved is pipeline else Pipeline.unsaved
        signals.agreed()


def _rescue(model: nn.Module, folder: Path) -> str:
    """Collective. Says where the weights are."""
    for parent in (folder.absolute().parent, Path(tempfile.gettempdir())):
        made = None
        with contextlib.suppress(FlashPipeError):
            with saving_to(parent):
                made = tempfile.mkdtemp(prefix=f"{folder.name}-rescued-", dir=parent) if own_rank() == 0 else None
            place = Path(gather_objects(made)[0] or "")
            write_weights(model, place, SHARD_SIZE)
            with contextlib.suppress(FlashPipeError), saving_to(place):  # the weights are worth keeping without them
                if own_rank() == 0:
                    write_configs(model, place)
            return f"The weights are kept in {place}, on the first rank's machine."
        if made:
            shutil.rmtree(made, ignore_errors=True)
    return "The weights could be written neither beside that folder nor to TMPDIR, and are in memory only."


def _write_all_but_weights(pipeline: Pipeline, model: nn.Module, folder: Path, extras: Extras) -> None:
    with saving_to(folder.parent):
        if own_rank() == 0:
            write_configs(model, folder)
            pipeline.batch_planner.save(folder)
            extras.write(folder)


def _pipeline_of(model: nn.Module) -> Pipeline:
    if (pipeline := Pipeline.of(model)) is None:
        raise FlashPipeError("The model is not cut into stages. Use its own save_pretrained, or prepare it first.")
    if without_adapters(model) is model and hasattr(model, "peft_config"):
        raise FlashPipeError("The model has adapters but no PeftModel to save them. Add them with get_peft_model.")
    return pipeline
