"""A Trainer's checkpoints, whose state is spread over the ranks. These override private methods of the Trainer."""

import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length

from hf_flashpipe.checkpoints.atomic_folder import publishing, verified, writing
from hf_flashpipe.checkpoints.new_settings import apply_new_settings, describe_optimizer
from hf_flashpipe.checkpoints.parameter_groups import settings_of
from hf_flashpipe.checkpoints.run_record import RunRecord, differences, require_consent
from hf_flashpipe.checkpoints.series import Series
from hf_flashpipe.checkpoints.state import TrainingState, restore_random_state
from hf_flashpipe.checkpoints.tensor_store import StoredTensors, holds_tensors
from hf_flashpipe.distributed.errands import serve_errands
from hf_flashpipe.distributed.ranks import failing_together, own_rank
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.accelerate.private import stock_optimizer
from hf_flashpipe.integrations.trainer.resuming import adapter_changes, training_settings
from hf_flashpipe.integrations.trainer.uploads import Uploads
from hf_flashpipe.models.weights.uploading import files_in
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.saving import state_of


class SavesCheckpoints(Trainer):
    """A checkpoint is an ordinary model folder, with the training state beside the weights."""

    model: nn.Module
    pipeline: Pipeline
    record: RunRecord
    uploads: Uploads | None = None  # on the first rank
    _resumed_randomness: dict[str, Any]
    _unpublished: Path | None = None  # the checkpoint that is being written
    _is_stopping = False
    _batches_to_skip = 0  # in a stream, beyond those that the Trainer skips
    _rows_at_step_0 = 0  # what earlier runs' other batch sizes add to this run's count of rows
    _saved_step = 0  # stopping at this step would lose nothing
    _unproven_since: int | None = None  # the updates made before the newest checkpoint, until a finite one follows

    @property
    def _series(self) -> Series:
        return Series(Path(self.args.output_dir or "."))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        args, state, series, resumable = self.args, self.state, self._series, self._is_stopping
        serve_errands()
        self.pipeline.drain()
        self.pipeline.require_equal_copies()
        self.store_flos()
        folder = series.parent / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(folder)
        with publishing(folder, series.next_sequence()) as partial:
            self._unpublished = partial
            self.save_model(str(partial), _internal_call=True)
            model_files = files_in(partial) if self.uploads else []
            if resumable or not args.save_only_model:
                self._training_state().save(partial, {"rows_per_step": self.get_total_train_batch_size(args)})
            elif args.load_best_model_at_end:
                state_of([self.model]).save(partial, {})
            with writing(folder):
                if args.should_save:
                    self._export_callbacks()
                    state.save_to_json(str(partial / TRAINER_STATE_NAME))
                    self.record.optimizer = describe_optimizer(stock_optimizer(self.optimizer), self.lr_scheduler)
                    self.record.rows = self._rows_at_step_0 + state.global_step * self.get_total_train_batch_size(args)
                    self.record.save(partial)
                    self._save_beside_state(partial)
        self._saved_step = state.global_step if resumable or not args.save_only_model else self._saved_step
        self._unproven_since = self.pipeline.runner.skipped.step
        if self.uploads and args.push_to_hub and not self._is_stopping:
            self.uploads.push_checkpoint(folder, model_files, state.global_step)

    def _objective_settings(self) -> dict[str, Any]:
        """A subclass's, which a resumed run compares too."""
        return {}

    def _save_beside_state(self, folder: Path) -> None:
        """On the first rank: whatever else a subclass needs to resume."""

    def _rotate_checkpoints(self, *, is_last_chance: bool = False) -> None:
        """The newest may hold weights that have just diverged, so older ones stay until it has led to a good update."""
        skipped, best = self.pipeline.runner.skipped, self.state.best_model_checkpoint
        if self._unproven_since is None or skipped.in_a_row:
            return
        if is_last_chance or skipped.step > self._unproven_since:
            self._unproven_since = None
            if self.args.should_save:
                kept = ([Path(best)] if best else []) + (self.uploads.folders_in_use if self.uploads else [])
                self._series.rotate(self.args.save_total_limit, kept)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """The Trainer calls this first. The weights come later, with the optimizer."""
        if not holds_tensors(verified(Path(resume_from_checkpoint))):
            raise FlashPipeError(
                f"{resume_from_checkpoint} was saved with save_only_model, so it can't be resumed. "
                "To start from its weights alone, give it as the model."
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        folder, optimizer = Path(checkpoint or ""), stock_optimizer(self.optimizer)
        with failing_together():
            earlier = RunRecord.load(folder)
            foreign = self.record.other_sources(earlier) | {"lora": adapter_changes(self.model, folder)}
            changes = require_consent(foreign, self.pipeline.settings.resume_despite, folder)
        asked = list(map(settings_of, optimizer.param_groups))
        notes, self._resumed_randomness = self._training_state().load(folder)
        changes += apply_new_settings(optimizer, self.lr_scheduler, asked, earlier.optimizer, folder)
        changes += differences(earlier.settings, self.record.settings)
        self.record.changes = earlier.changes + [f"After step {self.state.global_step}, {one}." for one in changes]
        if changes and own_rank() == 0:
            warnings.warn(f"Since {folder}, {'; '.join(changes)}. The new values apply from here on.", stacklevel=1)
        if (before := notes["rows_per_step"]) != (now := self.get_total_train_batch_size(self.args)):
            warnings.warn(
                f"{checkpoint} took {before} rows a step, and this run takes {now}. It goes on from the same place in "
                "the data, to within a batch. To keep the rows, change per_device_train_batch_size.",
                stacklevel=1,
            )

    def _load_rng_state(self, checkpoint: str | None) -> None:
        restore_random_state(self._resumed_randomness)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, resume_from_checkpoint: Any, trial: Any
    ) -> tuple[int, int]:
        """The stock method finds the place in the data from the step, which holds only for the same batch size."""
        place = super()._init_training_state(max_steps, steps_per_epoch, epochs, resume_from_checkpoint, trial)
        self.state.compute_steps(self.args, max_steps)  # it would save and log as often as the earlier run did
        precision = {"flashpipe.dtype": self.pipeline.settings.dtype, "flashpipe.fp8": self.pipeline.settings.fp8}
        settings = training_settings(self.args, self._objective_settings() | precision)
        self.record = RunRecord(self.record.sources, settings)
        self._saved_step = self.state.global_step
        self._unproven_since = None
        self.pipeline.runner.skipped.step = self.state.global_step
        self.pipeline.runner.skipped.in_a_row = 0
        if self.state.global_step >= max_steps:  # it would make one step more
            return epochs, 0
        self._rows_at_step_0 = 0
        if resume_from_checkpoint is None or self.args.ignore_data_skip:
            return place
        if not has_length(self.train_dataset):
            return 0, self._place_in_stream(Path(resume_from_checkpoint))
        epoch, step = divmod(int((self.state.epoch or 0) * steps_per_epoch + 1e-6), steps_per_epoch)
        return epoch, step * self.args.gradient_accumulation_steps

    def _place_in_stream(self, checkpoint: Path) -> int:
        """The batches for the Trainer to skip. With more than its steps had, it would start the stream again early."""
        step, accumulation = self.state.global_step, self.args.gradient_accumulation_steps
        batch = self.get_total_train_batch_size(self.args) // accumulation
        if (rows := RunRecord.load(checkpoint).rows) is None:
            rows = step * StoredTensors(checkpoint).read_plain()["notes"]["rows_per_step"]
        skipped = min(step, rows // batch // accumulation) * accumulation
        self._batches_to_skip = rows // batch - skipped
        self._rows_at_step_0 = (rows // batch - step * accumulation) * batch
        return skipped

    def _from_its_place(self, batches: Iterator[Any]) -> Iterator[Any]:
        count = self._batches_to_skip
        self._batches_to_skip = 0
        return itertools.islice(batches, count, None) if count else batches

    def _load_best_model(self) -> None:
        serve_errands()
        state_of([self.model]).load_weights(verified(Path(self.state.best_model_checkpoint or "")))
        self._saved_step = self.state.global_step  # the weights no longer go with the optimizer's state

    def _training_state(self) -> TrainingState:
        shared = {"scheduler 0": self.lr_scheduler}
        return state_of([self.model], optimizers=[stock_optimizer(self.optimizer)], shared=shared)

    def _export_callbacks(self) -> None:
        exported: Any = self.state.stateful_callbacks
        for callback in [*self.callback_handler.callbacks, self.control]:
            if isinstance(callback, ExportableState):
                name = type(callback).__name__
                if isinstance(exported.get(name), list):
                    exported[name].append(callback.state())
                else:
                    exported[name] = callback.state()
