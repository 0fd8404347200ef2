"""accelerate's `save_state` and `load_state`. The stock ones would keep the first stage only."""

import os
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from hf_flashpipe.checkpoints.atomic_folder import MANIFEST, publishing, verified
from hf_flashpipe.checkpoints.series import Series
from hf_flashpipe.checkpoints.state import TrainingState, restore_random_state
from hf_flashpipe.checkpoints.tensor_store import holds_tensors
from hf_flashpipe.distributed import signals
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.accelerate.private import has_state_hooks, recall, stock_optimizer
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.saving import state_of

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

        with signals.deferring(), watched(self.cutter.settings.timeout_seconds):
            state = self._training_state()
            for pipeline in filter(None, map(Pipeline.of, recall(self, "models"))):
                pipeline.require_equal_copies()
            series = self._named_checkpoints()
            with publishing(folder / _STATE, series.next_sequence() if series else 0) as partial:
                state.save(partial, {"step": self.step, "pipelines": self.num_pipelines})
            project.iteration += 1
            if series and self.is_main_process:
                series.rotate(project.total_limit)
            signals.agreed()
        return folder

    def load_state(self, input_dir: str | os.PathLike[str] | None = None, **options: Any) -> None:
        """Collective. The stages, replicas and schedule may differ from those that saved it."""
        self._refuse("load_state", options)
        if input_dir is None:
            if not ((series := self._named_checkpoints()) and series.sequences()):
                raise FlashPipeError("load_state was given no folder, and found no automatically named one. Give one.")
            input_dir = series.latest()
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
        own = numbered("loader", loaders)
        return state_of(recall(self, "models"), optimizers=optimizers, shared=shared, per_rank=own)

    def _named_checkpoints(self) -> Series | None:
        if not self.project_configuration.automatic_checkpoint_naming:
            return None
        return Series(Path(self.project_dir, "checkpoints"), "checkpoint_", _STATE)

    def _refuse(self, method: str, options: dict[str, Any], **honoured: Any) -> None:
        if unknown := [name for name, value in options.items() if value != honoured.get(name)]:
            raise FlashPipeError(f"A pipeline's {method} can't honour {', '.join(unknown)}. Leave that out.")
        if has_state_hooks(self):
            raise FlashPipeError(
                f"{method} can't run hooks, as no rank holds the whole model. Use register_for_checkpointing."
            )
        if not recall(self, "models"):
            raise FlashPipeError(f"{method} came before any model was prepared. Call prepare first.")
