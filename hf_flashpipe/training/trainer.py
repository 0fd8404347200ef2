"""transformers' `Trainer` on a pipeline."""

import contextlib
import copy
import functools
import inspect
import itertools
import math
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from accelerate.utils import GradientAccumulationPlugin
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import has_length

from hf_flashpipe.checkpoints.atomic_folder import located
from hf_flashpipe.checkpoints.lock import holding
from hf_flashpipe.checkpoints.run_record import RunRecord
from hf_flashpipe.distributed import signals
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.batches import count_labels
from hf_flashpipe.models.transformers_private import use_one_gpu_per_process
from hf_flashpipe.pipeline import saving
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.training.accelerator import FlashPipeAccelerator
from hf_flashpipe.training.resuming import describe_base
from hf_flashpipe.training.setup import optimizer_states, prepare_launch, sample_workload, trainer_cutter
from hf_flashpipe.training.termination import VoteToStop
from hf_flashpipe.training.timing import TraceSteps, comparing_with_plan
from hf_flashpipe.training.trainer_options import refuse_unsupported_options
from hf_flashpipe.training.trainer_private import StageTrainer


class _Signalled(Exception):
    """Leaves an evaluation."""


class FlashPipeTrainer(StageTrainer):
    """`Trainer`, for processes that are stages of one model. An option that it can't honour is refused by name.

    Args:
        model: a whole model, which is cut in place, or a folder or hub name, of which each rank reads its own part.
        args: as `Trainer`'s. `per_device_train_batch_size` is the rows that one pipeline takes per step.
        *positional: `Trainer`'s further arguments.
        flashpipe: the pipeline's settings; by default those in the file that FLASHPIPE_CONFIG names, if it is set.
            Recipes and subclasses pass on the cutter that they loaded the model with.
        **keywords: `Trainer`'s keywords.
    """

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str] | None = None,
        args: TrainingArguments | None = None,
        *positional: Any,
        flashpipe: FlashPipePlugin | Cutter | None = None,
        **keywords: Any,
    ) -> None:
        given = inspect.signature(Trainer).bind(model, args, *positional, **keywords).arguments
        args = args or TrainingArguments(output_dir="tmp_trainer")
        refuse_unsupported_options(args, given)
        if model is None:
            raise FlashPipeError("FlashPipeTrainer needs a model. Pass one, or its folder or hub name.")
        if not isinstance(flashpipe, Cutter):
            flashpipe = trainer_cutter(
                prepare_launch(FlashPipePlugin.or_default(flashpipe), use_cpu=args.use_cpu), args
            )
        self.cutter, self.flashpipe = flashpipe, flashpipe.settings.plugin
        if args.n_gpu > 1 or args.use_liger_kernel:
            args = copy.copy(args)
            args.use_liger_kernel = False  # the Trainer would apply it again, as to a whole model
            use_one_gpu_per_process(args)

        self.cutter.workload = self.cutter.workload or sample_workload(given.get("train_dataset"), args)
        staged = model if isinstance(model, nn.Module) else self.cutter.load(model).model
        self.pipeline = self.cutter.prepare(staged)  # before the Trainer moves it to a device that it may not fit
        super().__init__(staged, args, *positional, **keywords)
        # Without adapters a checkpoint replaces every weight, and scripts often load the model from it.
        self.record = RunRecord({"model": describe_base(staged)} if hasattr(staged, "peft_config") else {})
        if self.flashpipe.trace_steps:
            self.add_callback(TraceSteps(self.flashpipe.trace_steps, self.accelerator))

    def create_accelerator_and_postprocess(self) -> None:
        """The stock method resolves the options, but can only build a stock accelerator with them."""
        super().create_accelerator_and_postprocess()
        stock = self.accelerator
        self.accelerator = FlashPipeAccelerator(
            self.cutter,
            mixed_precision=stock.mixed_precision,
            dynamo_plugin=stock.state.dynamo_plugin,
            dataloader_config=stock.dataloader_config,
            gradient_accumulation_plugin=GradientAccumulationPlugin(**stock.gradient_state.plugin_kwargs),
        )
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return super().get_total_train_batch_size(args) // args.world_size * self.accelerator.num_pipelines

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], int]:
        """An update's batches, and the labelled tokens in them all: the loss of each is divided by that."""
        batches = list(itertools.islice(epoch_iterator, num_batches))
        labelled = sum(map(count_labels, batches))
        return batches, int(self.accelerator.reduce(torch.tensor(labelled)))

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """The stock method would multiply the loss by the number of processes, to undo DDP's mean."""
        outputs = model(**inputs, num_items_in_batch=num_items_in_batch if model.training else None)
        return (outputs.loss, outputs) if return_outputs else outputs.loss

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """On SIGTERM or Ctrl-C it saves a checkpoint after the step, and exits."""
        caller_saves_next = signals.is_deferring()
        with signals.deferring(), watched(self.cutter.settings.timeout_seconds), holding(self._series.parent):
            checkpoint = self._series.latest() if resume_from_checkpoint is True else resume_from_checkpoint
            self._rehearse_saves()
            self._vote = VoteToStop(self.pipeline.runner.lag, self.args.device)
            with comparing_with_plan(self, self.pipeline):
                output = super().train(str(located(Path(checkpoint))) if checkpoint else None, *args, **kwargs)
                saving.serve_saves()
                self.accelerator.drain()
            self._vote.close()
            self._rotate_checkpoints(is_last_chance=True)
            if signals.agreed() and not caller_saves_next:
                self._stop()
        return output

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader[Any]:
        with self.accelerator.sharing_batches(self.pipeline):
            return super().get_eval_dataloader(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """The batches, and so the loss, are those of one process, whatever the replicas."""
        with self.accelerator.sharing_batches(self.pipeline), contextlib.suppress(_Signalled):
            output: Any = super().evaluation_loop(*args, **kwargs)
            output.metrics.setdefault(f"{kwargs.get('metric_key_prefix', 'eval')}_loss", math.nan)  # no row had a label
            return output
        self._stop()

    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self.is_in_train and signals.is_deferring() and signals.agreed():
            raise _Signalled  # an evaluation may take longer than the launcher waits
        loader = self.accelerator.gradient_state.active_dataloader
        if loader is not None and loader.end_of_dataloader and not has_length(loader):
            loader.remainder = find_batch_size(inputs) or -1  # or a stream's last batch would count as a full one
        loss, *rest = super().prediction_step(model, inputs, *args, **kwargs)
        return loss if loss is None or count_labels(inputs) else None, *rest

    def predict(self, *_: Any, **__: Any) -> NoReturn:
        raise FlashPipeError("predict needs logits, which a pipeline never holds. Use evaluate, or load it whole.")

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """If only the first process calls it, the others take part once they reach `wait_for_everyone`, or exit."""
        folder = Path(output_dir or self.args.output_dir or ".")
        write = saving.write_model if folder == self._unpublished else saving.save_model
        write(self.model, folder, saving.Extras(self.save_tokenizer))

    def save_tokenizer(self, folder: Path) -> None:
        if (tokenizer := self.processing_class or getattr(self.data_collator, "tokenizer", None)) is not None:
            tokenizer.save_pretrained(folder)

    def count_saved_bytes(self) -> int:
        """Collective. The least that the disk must take: the result, and one checkpoint if any is planned."""
        result = saving.count_bytes(self.model, only_trained=hasattr(self.model, "peft_config"))
        states = optimizer_states(self.args) * saving.count_bytes(self.model, only_trained=True)
        checkpoint = result if self.args.save_only_model else 2 * result + states
        return result + checkpoint * (self.args.save_strategy != "no")

    def _rehearse_saves(self) -> None:
        folder = self._series.parent
        saving.rehearse_save(self.model, folder, saving.Extras(self.save_tokenizer))
        try:
            saving.require_room(folder, self.count_saved_bytes())
        except FlashPipeError as error:
            if self.args.save_strategy != "no":
                raise
            warnings.warn(str(error), stacklevel=1)  # the script may save elsewhere, or not at all
