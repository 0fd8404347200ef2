"""The private parts of the Trainer that we override."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, has_length, rotate_checkpoints
from transformers.training_args import ParallelMode

from hf_flashpipe.checkpoints.atomic_folder import publishing, verified, writing
from hf_flashpipe.checkpoints.state import TrainingState, restore_random_state
from hf_flashpipe.checkpoints.tensor_store import holds_tensors
from hf_flashpipe.distributed.ranks import gather_objects
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.training.accelerate_private import stock_optimizer
from hf_flashpipe.training.accelerator_state import weights_to_keep
from hf_flashpipe.training.termination import StopOnSigterm


class StageTrainer(Trainer):
    """Leaves out what the Trainer does for copies of a model, and saves one whose state is spread over the ranks.

    A checkpoint is an ordinary model folder, with the training state beside the weights.
    """

    model: nn.Module
    pipeline: Pipeline
    _termination: StopOnSigterm
    _resumed_randomness: dict[str, Any]
    _logging_alone = False
    current_flos: int

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """To log, it averages the loss over all ranks. They have the same already, and PipeDream would stall."""
        flushes, control = self.pipeline.settings.schedule.flushes, self.control
        if flushes or not control.should_log or control.should_evaluate or control.should_save:
            return super()._maybe_log_save_evaluate(*args, **kwargs)
        stock = type(self.args)
        self.args.__class__ = type(stock.__name__, (stock,), {"parallel_mode": ParallelMode.NOT_DISTRIBUTED})
        self._logging_alone = True
        try:
            return super()._maybe_log_save_evaluate(*args, **kwargs)
        finally:
            self.args.__class__, self._logging_alone = stock, False

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The stage is there already. On a CPU, moving it again would copy every weight."""

    def store_flos(self) -> None:
        """Its sum over the ranks waits for the next save or the end. The stock sum would allocate on the card."""
        if not self._logging_alone:
            self.state.total_flos += sum(gather_objects(self.current_flos))
            self.current_flos = 0

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        args, state = self.args, self.state
        self.store_flos()
        folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(folder)
        with publishing(folder) as partial:
            self.save_model(str(partial), _internal_call=True)
            if not args.save_only_model or self._termination.stopping:
                self._training_state().save(partial, {"rows_per_step": self.get_total_train_batch_size(args)})
            elif args.load_best_model_at_end:
                TrainingState(*weights_to_keep([self.model])).save(partial, {})
            with writing(folder):
                if args.should_save:
                    self._export_callbacks()
                    state.save_to_json(str(partial / TRAINER_STATE_NAME))
        if args.should_save:
            rotate_checkpoints(str(folder.parent), args.save_total_limit, state.best_model_checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """The Trainer calls this first. The weights come later, with the optimizer."""
        if not holds_tensors(verified(Path(resume_from_checkpoint))):
            raise FlashPipeError(
                f"{resume_from_checkpoint} was saved with save_only_model, so it can't be resumed. "
                "To start from its weights alone, give it as the model."
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        assert checkpoint is not None
        notes, self._resumed_randomness = self._training_state().load(Path(checkpoint))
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
        if resume_from_checkpoint is None or self.args.ignore_data_skip or not has_length(self.train_dataset):
            return place
        epoch, step = divmod(int((self.state.epoch or 0) * steps_per_epoch + 1e-6), steps_per_epoch)
        return epoch, step * self.args.gradient_accumulation_steps

    def _load_best_model(self) -> None:
        folder = verified(Path(self.state.best_model_checkpoint or ""))
        TrainingState(*weights_to_keep([self.model])).load_weights(folder)

    def _training_state(self) -> TrainingState:
        optimizers, shared = [stock_optimizer(self.optimizer)], {"scheduler 0": self.lr_scheduler}
        return TrainingState(*weights_to_keep([self.model]), optimizers, shared)

    def _export_callbacks(self) -> None:
        exported: Any = self.state.stateful_callbacks
        for callback in [*self.callback_handler.callbacks, self.control]:
            if isinstance(callback, ExportableState):
                name = type(callback).__name__
                if isinstance(exported.get(name), list):
                    exported[name].append(callback.state())
                else:
                    exported[name] = callback.state()
