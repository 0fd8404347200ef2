"""transformers' `Trainer` on a pipeline."""

import functools
import inspect
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from accelerate.utils import GradientAccumulationPlugin
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from hf_flashpipe.distributed.ranks import failing_together
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.batches import count_labels
from hf_flashpipe.models.transformers_private import use_one_gpu_per_process
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.training.accelerator import FlashPipeAccelerator
from hf_flashpipe.training.setup import prepare_launch, sample_workload, trainer_cutter
from hf_flashpipe.training.termination import StopOnSigterm
from hf_flashpipe.training.timing import TraceSteps, comparing_with_plan
from hf_flashpipe.training.trainer_options import refuse_unsupported_options
from hf_flashpipe.training.trainer_private import StageTrainer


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
        use_one_gpu_per_process(args)

        self.cutter.workload = self.cutter.workload or sample_workload(given.get("train_dataset"), args)
        staged = model if isinstance(model, nn.Module) else self.cutter.load(model).model
        self.pipeline = self.cutter.prepare(staged)  # before the Trainer moves it to a device that it may not fit
        args.use_liger_kernel = False  # the Trainer would apply it again, as to a whole model
        super().__init__(staged, args, *positional, **keywords)
        self._termination = StopOnSigterm(self.pipeline.runner.lag)
        self.add_callback(self._termination)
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
        """On SIGTERM it saves a checkpoint after the step, and exits."""
        timeout = self.cutter.settings.timeout_seconds
        with watched(timeout), self._termination.listening(), comparing_with_plan(self, self.pipeline):
            output = super().train(resume_from_checkpoint, *args, **kwargs)
            self.accelerator.drain()
        return output

    def predict(self, *_: Any, **__: Any) -> NoReturn:
        raise FlashPipeError("predict needs logits, which a pipeline never holds. Use evaluate, or load it whole.")

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Call it on every process."""
        folder = Path(output_dir or self.args.output_dir or ".")
        self.accelerator.save_model(self.model, folder)
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        with failing_together():
            if self.args.should_save and tokenizer is not None:
                tokenizer.save_pretrained(folder)
