"""accelerate's `save_state` and `load_state`. The stock ones would keep the first stage only."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn

from hf_flashpipe.checkpoints.atomic_folder import MANIFEST, publishing, verified
from hf_flashpipe.checkpoints.state import TrainingState, restore_random_state
from hf_flashpipe.checkpoints.tensor_store import holds_tensors
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.training.accelerate_private import has_state_hooks, recall, stock_optimizer

# A folder of its own can be replaced at a stroke, whatever else the user keeps beside it.
_STATE = "flashpipe_state"


class SavesState(Accelerator):
    cutter: Cutter
    num_pipelines: int
    step: int

    def save_state(self, output_dir: str | os.PathLike[str] | None = None, **options: Any) -> Path:
        """Weights, optimizers, schedulers, random state, stateful loaders and registered objects. Collective."""
        self._refuse("save_state", options, safe_serialization=True)
        project = self.project_configuration
        if project.automatic_checkpoint_naming:
            folder = Path(self.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
            if (folder / _STATE).exists():
                raise FlashPipeError(f"{folder} already exists. Set project_configuration.iteration to a later number.")
        elif output_dir is None:
            raise FlashPipeError("save_state needs a folder, or automatic_checkpoint_naming in the project's config.")
        else:
            folder = Path(output_dir).expanduser()

        with watched(self.cutter.settings.timeout_seconds), publishing(folder / _STATE) as partial:
            self._training_state().save(partial, {"step": self.step, "pipelines": self.num_pipelines})
        project.iteration += 1
        if project.automatic_checkpoint_naming and project.total_limit and self.is_main_process:
            for old in self._named_checkpoints()[: -project.total_limit]:
                shutil.rmtree(old)
        return folder

    def load_state(self, input_dir: str | os.PathLike[str] | None = None, **options: Any) -> None:
        """Collective. The stages, replicas and schedule may differ from those that saved it."""
        self._refuse("load_state", options)
        if input_dir is None:
            if not (self.project_configuration.automatic_checkpoint_naming and self._named_checkpoints()):
                raise FlashPipeError("load_state was given no folder, and found no automatically named one. Give one.")
            input_dir = self._named_checkpoints()[-1]
        folder = Path(input_dir).expanduser()
        with watched(self.cutter.settings.timeout_seconds):
            folder = verified(folder if (folder / MANIFEST).exists() or not folder.is_dir() else folder / _STATE)
            if not holds_tensors(folder):
                raise FlashPipeError(f"{folder} holds a model but no training state. Give it to load_model.")
            state = self._training_state()
            notes, randomness = state.load(folder)
        if state.per_rank and notes["pipelines"] != self.num_pipelines:
            raise FlashPipeError(
                f"{folder} holds the data position of {notes['pipelines']} pipeline(s), but this run has "
                f"{self.num_pipelines}. Resume with as many equal replicas."
            )
        self.step = notes.get("step", 0)
        restore_random_state(randomness)

    def _training_state(self) -> TrainingState:
        def numbered(kind: str, parts: list[Any]) -> dict[str, Any]:
            return {f"{kind} {number}": part for number, part in enumerate(parts)}

        loaders = recall(self, "dataloaders") if self.use_stateful_dataloader else []
        shared = numbered("scheduler", recall(self, "schedulers")) | numbered("object", recall(self, "custom_objects"))
        optimizers = list(dict.fromkeys(map(stock_optimizer, recall(self, "optimizers"))))
        return TrainingState(*weights_to_keep(recall(self, "models")), optimizers, shared, numbered("loader", loaders))

    def _named_checkpoints(self) -> list[Path]:
        whole = Path(self.project_dir, "checkpoints").glob(f"checkpoint_*/{_STATE}")
        return sorted((path.parent for path in whole), key=lambda path: int(path.name.rpartition("_")[2]))

    def _refuse(self, method: str, options: dict[str, Any], **honoured: Any) -> None:
        if unknown := [name for name, value in options.items() if value != honoured.get(name)]:
            raise FlashPipeError(f"A pipeline's {method} can't honour {', '.join(unknown)}. Leave that out.")
        if has_state_hooks(self):
            raise FlashPipeError(
                f"{method} can't run hooks, as no rank holds the whole model. Use register_for_checkpointing."
            )
        if not recall(self, "models"):
            raise FlashPipeError(f"{method} came before any model was prepared. Call prepare first.")


def weights_to_keep(models: Sequence[nn.Module]) -> tuple[dict[str, Tensor], set[Tensor]]:
    """Collective: this rank's by name, and those that it writes. Beside adapters, frozen ones are the base model's."""
    weights, written_here = dict[str, Tensor](), set[Tensor]()
    for number, model in enumerate(models):
        pipeline, adapted, persistent = Pipeline.of(model), hasattr(model, "peft_config"), model.state_dict().keys()
        assert pipeline is not None
        pipeline.drain()
        own: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p.requires_grad or not adapted}
        own |= {name: buffer for name, buffer in model.named_buffers() if name in persistent}
        weights |= {f"{number}/{name}": tensor for name, tensor in own.items()}
        written_here.update(pipeline.runner.counted_here(own.values()))
    return weights, written_here
