"""transformers' `Trainer` on a pipeline."""

import functools
import inspect
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from accelerate.utils import GradientAccumulationPlugin
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.batches import NO_LABEL, count_labels
from hf_flashpipe.models.transformers_private import use_one_gpu_per_process
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.runtime.ranks import failing_together
from hf_flashpipe.runtime.watchdog import watched
from hf_flashpipe.training.accelerator import FlashPipeAccelerator
from hf_flashpipe.training.cutter import Cutter
from hf_flashpipe.training.outcome import comparing_with_plan
from hf_flashpipe.training.plugin import FlashPipePlugin
from hf_flashpipe.training.stages import join_processes
from hf_flashpipe.training.termination import StopOnSigterm
from hf_flashpipe.training.tracing import TraceSteps
from hf_flashpipe.training.trainer_checkpoints import SavesStages
from hf_flashpipe.training.trainer_options import refuse_unsupported_options
from hf_flashpipe.training.trainer_private import StageTrainer

_SAMPLED_ROWS = 64


class FlashPipeTrainer(SavesStages, StageTrainer):
    """Takes `Trainer`'s arguments, and `flashpipe`, the plugin.

    `model` is a whole model, which is cut in place, or a folder or hub name, of which each rank reads its own part.
    `per_device_train_batch_size` is the rows that the pipeline takes per step.
    """

    model: Any

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str] | None = None,
        args: TrainingArguments | None = None,
        *positional: Any,
        flashpipe: FlashPipePlugin | None = None,
        **keywords: Any,
    ) -> None:
        self.flashpipe = FlashPipePlugin.or_default(flashpipe)
        given = inspect.signature(Trainer).bind(model, args, *positional, **keywords).arguments
        args = args or TrainingArguments(output_dir="tmp_trainer")
        refuse_unsupported_options(args, given)
        if model is None:
            raise FlashPipeError("FlashPipeTrainer needs a model. Pass one, or its folder or hub name.")
        join_processes(args, self.flashpipe)
        use_one_gpu_per_process(args)

        workload = _sample_workload(given.get("train_dataset"), args.per_device_train_batch_size)
        cutter = Cutter.for_trainer(self.flashpipe, args, workload)
        staged = model if isinstance(model, nn.Module) else cutter.load(model).model
        pipeline = cutter.prepare(staged)  # before the Trainer moves it to the device, where the whole would not fit
        args.use_liger_kernel = False  # the Trainer would apply it again, as to a whole model
        super().__init__(staged, args, *positional, **keywords)
        self._flushes, self._termination = pipeline.runner.schedule.flushes, StopOnSigterm(pipeline.runner.lag)
        self.add_callback(self._termination)
        if self.flashpipe.trace_steps:
            self.add_callback(TraceSteps(self.flashpipe.trace_steps, self.accelerator))

    def create_accelerator_and_postprocess(self) -> None:
        """The stock method settles the options, but can only build a stock accelerator with them."""
        super().create_accelerator_and_postprocess()
        stock = self.accelerator
        self.accelerator = FlashPipeAccelerator(
            self.flashpipe,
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
        labelled = sum(count_labels(batch, self.model.config.vocab_size) for batch in batches)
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
        with watched(self.flashpipe.timeout_seconds), self._termination.listening(), comparing_with_plan(self):
            output = super().train(resume_from_checkpoint, *args, **kwargs)
            self.accelerator.drain()
        return output

    def predict(self, *_: Any, **__: Any) -> NoReturn:
        raise FlashPipeError(
            "predict needs logits, which a pipeline never holds. Use evaluate, or save and load whole."
        )

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Call it on every process."""
        folder = Path(output_dir or self.args.output_dir or ".")
        self.accelerator.save_model(self.model, folder)
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        with failing_together():
            if self.args.should_save and tokenizer is not None:
                tokenizer.save_pretrained(folder)


def _sample_workload(dataset: Any, rows_per_step: int) -> Workload | None:
    """From rows spread over the data, if it is already tokenised and can be indexed."""
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__") or not len(dataset):
        return None
    tokens = labelled = longest = 0
    indices = range(0, len(dataset), -(-len(dataset) // _SAMPLED_ROWS))
    for row in (dataset[index] for index in indices):
        if not isinstance(row, Mapping) or "input_ids" not in row:
            return None
        length = int(sum(row["attention_mask"])) if "attention_mask" in row else len(row["input_ids"])
        tokens, longest = tokens + length, max(longest, length)
        labelled += int((torch.as_tensor(row["labels"]) != NO_LABEL).sum()) if "labels" in row else length
    return Workload(rows_per_step, max(1, tokens // len(indices)), min(1.0, labelled / max(1, tokens)), longest)
