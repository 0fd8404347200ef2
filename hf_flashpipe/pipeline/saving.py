"""Writes a cut model as an ordinary folder, and names its training state for a checkpoint."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from hf_flashpipe.checkpoints.result_folder import replacing, saving_to, staging
from hf_flashpipe.checkpoints.state import TrainingState
from hf_flashpipe.distributed.ranks import failing_together, gather_objects, own_rank
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.weights.inheritance import Inheritance
from hf_flashpipe.models.weights.quantization import BASE_QUANTIZATION
from hf_flashpipe.models.weights.writing import (
    adapter_tensors,
    own_state,
    saves_adapters,
    weight_files,
    write_configs,
    write_weights,
)
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.planner.advice import format_bytes
from hf_flashpipe.runtime.layers.quantized import dequantized_bytes

SHARD_SIZE = "5GB"


@dataclass(frozen=True)
class Extras:
    """What the first rank writes beside the weights, and what it removes with the earlier ones."""

    write: Callable[[Path], object] = lambda _: None
    stale: Collection[Path] = ()


NO_EXTRAS = Extras()


def write_model(
    model: nn.Module,
    folder: Path,
    extras: Extras = NO_EXTRAS,
    max_shard_size: int | str = SHARD_SIZE,
    state: Mapping[str, Tensor] | None = None,
) -> None:
    """Collective. Write into a folder that nobody reads yet. `state` takes the place of the model's state dict."""
    write_weights(model, folder, max_shard_size, state)
    _write_all_but_weights(model, folder, extras)


def replace_model(
    model: nn.Module, folder: Path, extras: Extras, max_shard_size: int | str, state: Mapping[str, Tensor] | None = None
) -> None:
    """Collective. The folder's earlier model stays until this one is whole on the disk."""
    stale = [*extras.stale, *([folder / BASE_QUANTIZATION] if saves_adapters(model) else weight_files(folder))]
    with replacing(folder, stale) as new:
        write_model(model, new, extras, max_shard_size, state)


def rehearse_save(model: nn.Module, folder: Path, extras: Extras) -> None:
    """Collective. Try all of a save but the weights, while no work is at stake."""
    with staging(folder) as trial:
        _write_all_but_weights(model, trial, extras)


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
        pipeline, persistent = Pipeline.of(model), own_state(model).keys()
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


def rescue(model: nn.Module, folder: Path) -> Path | None:
    """Collective. Write the weights to a new folder beside `folder`, or else in TMPDIR, and return it."""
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
            return place
        if made:
            shutil.rmtree(made, ignore_errors=True)
    return None


def _write_all_but_weights(model: nn.Module, folder: Path, extras: Extras) -> None:
    with saving_to(folder.parent):
        if own_rank() == 0:
            write_configs(model, folder)
            if (pipeline := Pipeline.of(model)) is not None:
                pipeline.batch_planner.save(folder)
            extras.write(folder)
