"""A Trainer's checkpoints, whose state is spread over the ranks."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length

from hf_flashpipe.checkpoints.atomic_folder import publishing, verified, writing
from hf_flashpipe.checkpoints.new_settings import apply_new_settings, describe_optimizer
from hf_flashpipe.checkpoints.parameter_groups import settings_of
from hf_flashpipe.checkpoints.run_record import RunRecord, differences, require_consent
from hf_flashpipe.checkpoints.series import Series
from hf_flashpipe.checkpoints.state import TrainingState
from hf_flashpipe.checkpoints.tensor_store import StoredTensors, holds_tensors
from hf_flashpipe.distributed.meetings import stand_by
from hf_flashpipe.distributed.ranks import failing_together, own_rank
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.accelerate.private import stock_optimizer
from hf_flashpipe.integrations.setup import step_workload
from hf_flashpipe.integrations.trainer.resuming import adapter_changes, describe_base, training_settings
from hf_flashpipe.models.weights.uploading import files_in
from hf_flashpipe.models.weights.writing import saves_adapters
from hf_flashpipe.pipeline import saving

if TYPE_CHECKING:
    from hf_flashpipe.integrations.trainer.trainer import FlashPipeTrainer


class Checkpoints:
    """A checkpoint is an ordinary model folder, with the training state beside the weights. Methods are collective."""

    def __init__(self, trainer: "FlashPipeTrainer", sources: dict[str, dict[str, str]]) -> None:
        self._trainer = trainer
        self.record = RunRecord(sources)
        self.being_written: Path | None = None
        self.is_for_a_signal = False  # the next one must then be resumable, and is not uploaded
        self.saved_step = 0  # stopping at this step would lose nothing
        self.resumed_randomness: dict[str, Any] = {}
        self._batches_to_skip = 0  # in a stream, beyond those that the Trainer skips
        self._rows_at_step_0 = 0  # what earlier runs' other batch sizes add to this run's count of rows
        self._unproven_since: int | None = None  # the updates before the newest checkpoint, until a finite one follows

    @property
    def series(self) -> Series:
        return Series(Path(self._trainer.args.output_dir or "."))

    def note_base(self, stage: nn.Module) -> None:
        """Without adapters a checkpoint replaces every weight, and scripts often load the model from it."""
        if saves_adapters(stage) and "model" not in self.record.sources:
            self.record.sources["model"] = describe_base(stage)

    def rehearse(self, stage: nn.Module) -> None:
        """Try all of a save but the weights, before the first step."""
        trainer, folder = self._trainer, self.series.parent
        saving.rehearse_save(stage, folder, saving.Extras(trainer.save_tokenizer))
        try:
            saving.require_room(folder, self.count_saved_bytes(stage))
        except FlashPipeError as error:
            if trainer.args.save_strategy != "no":
                raise
            warnings.warn(str(error), stacklevel=1)  # the script may save elsewhere, or not at all

    def count_saved_bytes(self, stage: nn.Module) -> int:
        """The least that the disk must take: the result, and one checkpoint if any is planned."""
        args = self._trainer.args
        result = saving.count_bytes(stage, only_trained=saves_adapters(stage))
        trained = self._trainer.pipeline.count_parameters(only_trainable=True)
        size = max(4, saving.count_bytes(stage, only_trained=True) // max(1, trained))  # bf16 has float32 states
        states = round(step_workload(args, 1).optimizer_state.bytes_for(trained, copy_size=size))
        checkpoint = result if args.save_only_model else 2 * result + states
        return result + checkpoint * (args.save_strategy != "no")

    def save(self) -> Path:
        trainer, series = self._trainer, self.series
        args, state = trainer.args, trainer.state
        is_resumable = self.is_for_a_signal or not args.save_only_model
        stand_by()
        trainer.pipeline.drain()
        trainer.pipeline.require_equal_copies()
        trainer.store_flos()
        folder = series.parent / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(folder)
        rows_per_step = trainer.get_total_train_batch_size(args)
        with publishing(folder, series.next_sequence()) as partial:
            self.being_written = partial
            trainer.save_model(str(partial), _internal_call=True)
            model_files = files_in(partial) if trainer.uploads else []
            if is_resumable or args.load_best_model_at_end:
                with self._state(with_optimizer=is_resumable) as training_state:
                    training_state.save(partial, {"rows_per_step": rows_per_step} if is_resumable else {})
            with writing(folder):
                if args.should_save:
                    self._export_callbacks()
                    state.save_to_json(str(partial / TRAINER_STATE_NAME))
                    self.record.optimizer = describe_optimizer(stock_optimizer(trainer.optimizer), trainer.lr_scheduler)
                    self.record.rows = self._rows_at_step_0 + state.global_step * rows_per_step
                    self.record.save(partial)
                    trainer.losses.save(partial)
                    trainer._save_scaler(str(partial))
        if is_resumable:
            self.saved_step = state.global_step
        self._unproven_since = trainer.pipeline.runner.skipped.step
        if trainer.uploads and args.push_to_hub and not self.is_for_a_signal:
            trainer.uploads.push_checkpoint(folder, model_files, state.global_step)
        return folder

    def rotate(self, *, is_last_chance: bool = False) -> None:
        """The newest may hold weights that have just diverged, so older ones stay until it has led to a good update."""
        trainer = self._trainer
        skipped, best = trainer.pipeline.runner.skipped, trainer.state.best_model_checkpoint
        if self._unproven_since is None or skipped.in_a_row:
            return
        if is_last_chance or skipped.step > self._unproven_since:
            self._unproven_since = None
            if trainer.args.should_save:
                kept = ([Path(best)] if best else []) + (trainer.uploads.folders_in_use if trainer.uploads else [])
                self.series.rotate(trainer.args.save_total_limit, kept)

    def require_resumable(self, checkpoint: str) -> None:
        if not holds_tensors(verified(Path(checkpoint))):
            raise FlashPipeError(
                f"{checkpoint} was saved with save_only_model, so it can't be resumed. "
                "To start from its weights alone, give it as the model."
            )

    def load(self, folder: Path) -> None:
        """Load the weights, the optimizer and the scheduler, and say which settings have changed since."""
        trainer, optimizer = self._trainer, stock_optimizer(self._trainer.optimizer)
        with failing_together():
            earlier = RunRecord.load(folder)
            foreign = self.record.other_sources(earlier) | {"lora": adapter_changes(trainer.model, folder)}
            changes = require_consent(foreign, trainer.cutter.settings.resume_despite, folder)
        asked = list(map(settings_of, optimizer.param_groups))
        with self._state(with_optimizer=True, writes=True) as training_state:
            notes, self.resumed_randomness = training_state.load(folder)
        changes += apply_new_settings(optimizer, trainer.lr_scheduler, asked, earlier.optimizer, folder)
        changes += differences(earlier.settings, self.record.settings)
        self.record.changes = earlier.changes + [f"After step {trainer.state.global_step}, {one}." for one in changes]
        if changes and own_rank() == 0:
            warnings.warn(f"Since {folder}, {'; '.join(changes)}. The new values apply from here on.", stacklevel=1)
        if (before := notes["rows_per_step"]) != (now := trainer.get_total_train_batch_size(trainer.args)):
            warnings.warn(
                f"{folder} took {before} rows a step, and this run takes {now}. It goes on from the same place in "
                "the data, to within a batch. To keep the rows, change per_device_train_batch_size.",
                stacklevel=1,
            )

    def load_best_weights(self) -> None:
        stand_by()
        with self._state(with_optimizer=False, writes=True) as training_state:
            training_state.load_weights(verified(Path(self._trainer.state.best_model_checkpoint or "")))
        self.saved_step = self._trainer.state.global_step  # the weights no longer go with the optimizer's state

    def start_run(self) -> None:
        trainer, plugin = self._trainer, self._trainer.cutter.settings
        others = trainer.losses.settings() | {"flashpipe.dtype": plugin.dtype, "flashpipe.fp8": plugin.fp8}
        self.record = RunRecord(self.record.sources, training_settings(trainer.args, others))
        self.saved_step = trainer.state.global_step
        self._unproven_since = None
        self._rows_at_step_0 = 0
        trainer.pipeline.runner.skipped.step = trainer.state.global_step
        trainer.pipeline.runner.skipped.in_a_row = 0

    def place_in_data(self, checkpoint: Path, steps_per_epoch: int) -> tuple[int, int]:
        """Return the epoch to resume in, and the batches of it to skip, whatever batch size the checkpoint had."""
        trainer = self._trainer
        if not has_length(trainer.train_dataset):
            return 0, self._place_in_stream(checkpoint)
        epoch, step = divmod(int((trainer.state.epoch or 0) * steps_per_epoch + 1e-6), steps_per_epoch)
        return epoch, step * trainer.args.gradient_accumulation_steps

    def from_its_place(self, batches: Iterator[Any]) -> Iterator[Any]:
        count, self._batches_to_skip = self._batches_to_skip, 0
        return itertools.islice(batches, count, None) if count else batches

    def _place_in_stream(self, checkpoint: Path) -> int:
        """The batches for the Trainer to skip. With more than its steps had, it would start the stream again early."""
        step, args = self._trainer.state.global_step, self._trainer.args
        accumulation = args.gradient_accumulation_steps
        batch = self._trainer.get_total_train_batch_size(args) // accumulation
        if (rows := RunRecord.load(checkpoint).rows) is None:
            rows = step * StoredTensors(checkpoint).read_plain()["notes"]["rows_per_step"]
        skipped = min(step, rows // batch // accumulation) * accumulation
        self._batches_to_skip = rows // batch - skipped
        self._rows_at_step_0 = (rows // batch - step * accumulation) * batch
        return skipped

    @contextlib.contextmanager
    def _state(self, *, with_optimizer: bool, writes: bool = False) -> Iterator[TrainingState]:
        trainer = self._trainer
        optimizers = [stock_optimizer(trainer.optimizer)] if with_optimizer else []
        shared = {"scheduler 0": trainer.lr_scheduler} if with_optimizer else {}
        with trainer.accelerator.on_stages([trainer.model], optimizers, writes=writes) as (stages, own_optimizers):
            yield saving.state_of(stages, optimizers=own_optimizers, shared=shared)

    def _export_callbacks(self) -> None:
        trainer = self._trainer
        exported: Any = trainer.state.stateful_callbacks
        for callback in [*trainer.callback_handler.callbacks, trainer.control]:
            if isinstance(callback, ExportableState):
                name = type(callback).__name__
                if isinstance(exported.get(name), list):
                    exported[name].append(callback.state())
                else:
                    exported[name] = callback.state()
