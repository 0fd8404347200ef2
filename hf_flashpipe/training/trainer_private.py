"""The private parts of the Trainer that we override."""

from typing import Any

from transformers import Trainer
from transformers.training_args import ParallelMode

from hf_flashpipe.runtime.ranks import gather_objects


class StageTrainer(Trainer):
    """Leaves out what the Trainer does for copies of a model, and a stage doesn't need."""

    _logging_alone = False
    _flushes: bool
    current_flos: int

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """To log, it averages the loss over all ranks. They have the same already, and PipeDream would stall."""
        if self._flushes or not self.control.should_log or self.control.should_evaluate or self.control.should_save:
            return super()._maybe_log_save_evaluate(*args, **kwargs)
        stock = type(self.args)
        self.args.__class__ = type(stock.__name__, (stock,), {"parallel_mode": ParallelMode.NOT_DISTRIBUTED})
        self._logging_alone = True
        try:
            return super()._maybe_log_save_evaluate(*args, **kwargs)
        finally:
            self.args.__class__, self._logging_alone = stock, False

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """The stage is there already. On a CPU, moving it again would copy every weight."""

    def store_flos(self) -> None:
        """Its sum over the ranks waits for the next save or the end. The stock sum would allocate on the card."""
        if not self._logging_alone:
            self.state.total_flos += sum(gather_objects(self.current_flos))
            self.current_flos = 0
