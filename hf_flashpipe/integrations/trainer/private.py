"""The private parts of the Trainer's loop that we override."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.training_args import ParallelMode

from hf_flashpipe.console import report
from hf_flashpipe.distributed import signals
from hf_flashpipe.distributed.errands import serve_errands
from hf_flashpipe.distributed.ranks import count_ranks, gather_objects
from hf_flashpipe.integrations.trainer.checkpoints import SavesCheckpoints
from hf_flashpipe.integrations.trainer.termination import VoteToStop


class StageTrainer(SavesCheckpoints):
    """Leaves out what the Trainer does for copies of a model, and stops for a signal.

    A callback may save the model on the first rank alone, so `serve_errands` comes between callbacks and collectives.
    """

    _vote: VoteToStop
    _logging_alone = False
    current_flos: int

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """The Trainer counts a loss that is not finite as the mean since the last log, which at first is 0."""
        loss = super().training_step(*args, **kwargs)
        if hasattr(self, "_tr_loss"):
            self._tr_loss += torch.where(loss.isfinite() | (self._tr_loss != 0), 0, loss)
        return loss

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        control = self.control
        ranks_meet = self.pipeline.settings.schedule.flushes or control.should_evaluate or control.should_save
        if ranks_meet:
            serve_errands()
        # A run that has just made its last step may as well finish.
        stops = self._vote.is_carried(self.state.global_step) and not control.should_training_stop
        if stops:
            control.should_evaluate = control.should_save = False
        self._rotate_checkpoints()
        with contextlib.nullcontext() if ranks_meet or not control.should_log else self._alone():
            super()._maybe_log_save_evaluate(*args, **kwargs)
        if ranks_meet:
            serve_errands()
        if stops:
            self._stop()

    def _evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        serve_errands()
        return super()._evaluate(*args, **kwargs)

    def _stop(self) -> NoReturn:
        """Collective, once any rank has had a signal."""
        if self.state.global_step != self._saved_step:
            self._is_stopping = True  # an argument would not pass through a subclass's method
            self._save_checkpoint(self.model, None)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
            serve_errands()
        self._rotate_checkpoints(is_last_chance=True)
        self._vote.close()
        if self.args.should_save:
            saved = list(self._series.sequences()) if self._saved_step else []
            resume = f" Resume from {saved[-1].name} with resume_from_checkpoint=true." if saved else ""
            report(f"\nflashpipe: stopped by a signal after step {self.state.global_step}.{resume}")
        raise signals.exit_for(signals.agreed())

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """To log, it averages the loss over all ranks. They have the same already, and PipeDream would stall."""
        stock = type(self.args)
        self.args.__class__ = type(stock.__name__, (stock,), {"parallel_mode": ParallelMode.NOT_DISTRIBUTED})
        self._logging_alone = True
        try:
            yield
        finally:
            self.args.__class__ = stock
            self._logging_alone = False

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The stage is there already. On a CPU, moving it again would copy every weight."""

    def store_flos(self) -> None:
        """Each rank counts its pipeline's. The sum waits for the next save or the end, and allocates nothing."""
        if not self._logging_alone:
            ranks_per_pipeline = count_ranks() / self.accelerator.num_pipelines
            self.state.total_flos += sum(gather_objects(self.current_flos)) / ranks_per_pipeline
            self.current_flos = 0
