"""transformers' `Trainer` on a pipeline."""

import contextlib
import copy
import functools
import inspect
import math
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate.utils import GradientAccumulationPlugin
from torch import nn
from torch.utils.data import DataLoader
from transformers import BitsAndBytesConfig, Trainer, TrainingArguments
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import has_length

from hf_flashpipe.checkpoints.atomic_folder import located
from hf_flashpipe.checkpoints.lock import holding
from hf_flashpipe.checkpoints.run_record import RunRecord
from hf_flashpipe.distributed import signals
from hf_flashpipe.distributed.errands import serve_errands
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.accelerate.accelerator import FlashPipeAccelerator
from hf_flashpipe.integrations.accelerate.script import ScriptAccelerator
from hf_flashpipe.integrations.setup import (
    load_stage,
    prepare_launch,
    sample_rows,
    sample_workload,
    step_workload,
    trainer_cutter,
)
from hf_flashpipe.integrations.trainer.losses import ComputesLosses
from hf_flashpipe.integrations.trainer.options import refuse_loading_options, refuse_unsupported_options
from hf_flashpipe.integrations.trainer.resuming import describe_base
from hf_flashpipe.integrations.trainer.termination import VoteToStop
from hf_flashpipe.integrations.trainer.timing import PauseProgressBar, TraceSteps, comparing_with_plan
from hf_flashpipe.integrations.trainer.untrained_tokens import UntrainedTokens
from hf_flashpipe.integrations.trainer.uploads import Uploads, check_hub, open_repository
from hf_flashpipe.kernels.loss import TokenLoss
from hf_flashpipe.models.head import overriding
from hf_flashpipe.models.transformers_private import use_one_gpu_per_process
from hf_flashpipe.models.weights.inheritance import save_tokenizer
from hf_flashpipe.paths import with_home
from hf_flashpipe.pipeline import saving
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.plugin import FlashPipePlugin

if TYPE_CHECKING:
    from peft import PeftConfig


class _Signalled(Exception):
    """Leaves an evaluation."""


class FlashPipeTrainer(ComputesLosses):
    """`Trainer`, for processes that are stages of one model. An option that it can't honour is refused by name.

    Args:
        model: a whole model, which is cut in place, or a folder or hub name, of which each rank reads its own part.
        args: as `Trainer`'s. `per_device_train_batch_size` is the rows that one pipeline takes per step.
        *positional: `Trainer`'s further arguments.
        flashpipe: the pipeline's settings; by default those in the file that FLASHPIPE_CONFIG names, if it is set.
            Recipes and subclasses pass on the cutter that they loaded the model with.
        peft_config: adapters to plan for and to add, to a model that is given by name.
        quantization_config: for 4-bit weights, in a model that is given by name.
        token_loss: in place of cross-entropy, a function from a chunk's logits and targets to each token's loss.
        **keywords: `Trainer`'s keywords.
    """

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str] | None = None,
        args: TrainingArguments | None = None,
        *positional: Any,
        flashpipe: FlashPipePlugin | Cutter | None = None,
        peft_config: "PeftConfig | None" = None,
        quantization_config: BitsAndBytesConfig | None = None,
        token_loss: TokenLoss | None = None,
        **keywords: Any,
    ) -> None:
        given = inspect.signature(Trainer).bind(model, args, *positional, **keywords).arguments
        args = args or TrainingArguments(output_dir="tmp_trainer")
        refuse_unsupported_options(args, given)
        if model is None:
            raise FlashPipeError("FlashPipeTrainer needs a model. Pass one, or its folder or hub name.")
        refuse_loading_options(model, peft_config=peft_config, quantization_config=quantization_config)
        if not isinstance(flashpipe, Cutter):
            flashpipe = trainer_cutter(
                prepare_launch(FlashPipePlugin.or_default(flashpipe), use_cpu=args.use_cpu), args
            )
        self.cutter = flashpipe
        self.flashpipe = flashpipe.settings.plugin
        if args.n_gpu > 1 or args.use_liger_kernel:
            args = copy.copy(args)
            args.use_liger_kernel = False  # the Trainer would apply it again, as to a whole model
            use_one_gpu_per_process(args)

        check_hub(args)
        rows = sample_rows(dataset := given.get("train_dataset"))
        texts = [row["input_ids"] for row in rows] or [
            pair["chosen_ids"] for pair in sample_rows(dataset, "chosen_ids")
        ]
        self.cutter.workload = self.cutter.workload or sample_workload(rows, args)
        staged = model
        if not isinstance(staged, nn.Module):
            staged = load_stage(self.cutter, staged, peft_config, args.seed, quantization_config=quantization_config)
        self.pipeline = self.cutter.prepare(staged)  # before the Trainer moves it to a device that it may not fit
        super().__init__(staged, args, *positional, **keywords)
        self._choose_token_loss(token_loss)
        self.neftune_noise_alpha = None  # the Trainer's hook would go by a micro-batch's length
        self._untrained = UntrainedTokens.find(staged, self.processing_class, texts)
        if self._untrained and (self.cutter.settings.as_ddp or not self._untrained.can_be_added):
            self._untrained.warn()  # a script must train what it would under DDP
            self._untrained = None
        self.add_callback(PauseProgressBar(self.callback_handler))
        # Without adapters a checkpoint replaces every weight, and scripts often load the model from it.
        self.record = RunRecord({"model": describe_base(staged)} if hasattr(staged, "peft_config") else {})
        if self.flashpipe.trace_steps:
            self.add_callback(TraceSteps(self.flashpipe.trace_steps, self.accelerator))

    def create_accelerator_and_postprocess(self) -> None:
        """The stock method resolves the options, but can only build a stock accelerator with them."""
        super().create_accelerator_and_postprocess()
        stock = self.accelerator
        self.accelerator = (ScriptAccelerator if self.cutter.settings.as_ddp else FlashPipeAccelerator)(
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

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """On SIGTERM or Ctrl-C it saves a checkpoint after the step, and exits."""
        caller_saves_next = signals.is_deferring()
        with signals.deferring(), watched(self.cutter.settings.timeout_seconds), holding(self._series.parent):
            checkpoint = self._series.latest() if resume_from_checkpoint is True else resume_from_checkpoint
            folder = located(Path(with_home(checkpoint))) if checkpoint else None
            self._train_untrained_tokens(folder)
            self._rehearse_saves()
            self._vote = VoteToStop(self.pipeline.runner.lag, self.args.device)
            self._before_training(folder)
            with (
                comparing_with_plan(self, self.pipeline),
                overriding(self.pipeline.cut, neftune_noise_alpha=self.args.neftune_noise_alpha or 0.0),
                # To save the model, logging callbacks build a Trainer on the first rank alone.
                overriding(sys.modules[Trainer.__module__], Trainer=Trainer),
            ):
                output = super().train(str(folder) if folder else None, *args, **kwargs)
                serve_errands()
                self.accelerator.drain()
            self._vote.close()
            if self.uploads:
                self.uploads.wait()
            self._rotate_checkpoints(is_last_chance=True)
            if signals.agreed() and not caller_saves_next:
                self._stop()
        return output

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader[Any]:
        with self.accelerator.sharing_batches(self.pipeline):
            return super().get_eval_dataloader(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader[Any]:
        with self.accelerator.sharing_batches(self.pipeline):
            return super().get_test_dataloader(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """The batches, and so the loss, are those of one process, whatever the replicas."""
        with self.accelerator.sharing_batches(self.pipeline), contextlib.suppress(_Signalled):
            output: Any = super().evaluation_loop(*args, **kwargs)
            if output.predictions is None:  # it has no loss if no row had a label
                output.metrics.setdefault(f"{kwargs.get('metric_key_prefix', 'eval')}_loss", math.nan)
            return output
        self._stop()

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        self._leave_on_a_signal()
        loader = self.accelerator.gradient_state.active_dataloader
        if (
            loader is not None
            and loader.end_of_dataloader
            and not has_length(loader)
            and not self.cutter.settings.as_ddp
        ):
            loader.remainder = find_batch_size(inputs) or -1  # or a stream's last batch would count as a full one
        return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)

    def _leave_on_a_signal(self) -> None:
        if self.is_in_train and signals.is_deferring() and signals.agreed():
            raise _Signalled  # an evaluation may take longer than the launcher waits

    def _train_untrained_tokens(self, checkpoint: Path | None) -> None:
        """Not in a run that began without them, nor behind an optimizer that the caller has built."""
        untrained = self._untrained
        self._untrained = None
        if untrained is None:
            return
        if self.optimizer is not None or (checkpoint and not untrained.were_trained_in(checkpoint, self.model)):
            untrained.warn()
            return
        untrained.train_in(self.model)
        self.cutter.prepare(self.model)

    def _before_training(self, checkpoint: Path | None) -> None:
        """For a subclass. The checkpoint's weights are not loaded yet."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """If only the first process calls it, the others take part once they reach `wait_for_everyone`, or exit."""
        folder = Path(with_home(output_dir or self._series.parent))
        pushes = self.args.push_to_hub and not _internal_call
        write = saving.write_model if folder == self._unpublished else saving.save_model
        if not (pushes and folder.resolve() == self._series.parent.resolve()):  # where the push saves
            write(self.model, folder, saving.Extras(self.save_tokenizer))
        if pushes:
            self.push_to_hub(commit_message="Model save")

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if self.is_world_process_zero():
            self.uploads = Uploads(open_repository(self.args, token, private), self.args)
            self.hub_model_id: Any = self.uploads.repository.name

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """The model is saved before the hub is asked for anything."""
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        if self.uploads is None:
            try:
                self.init_hf_repo(token, private)
            except FlashPipeError as error:
                raise FlashPipeError(f"The model is saved in {self.args.output_dir}. {error}") from error
        assert self.uploads is not None
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        tags = [card["tags"]] if isinstance(card.get("tags"), str) else card.get("tags") or []
        card["tags"] = list(dict.fromkeys([*tags, *(getattr(self.model, "model_tags", None) or ())]))
        self.create_model_card(**{"model_name": self.uploads.repository.name.rpartition("/")[2]} | card)
        return self.uploads.push_output(commit_message, blocking=blocking, token=token, revision=revision)

    def save_tokenizer(self, folder: Path) -> None:
        if (tokenizer := self.processing_class or getattr(self.data_collator, "tokenizer", None)) is not None:
            save_tokenizer(tokenizer, folder)

    def count_saved_bytes(self) -> int:
        """Collective. The least that the disk must take: the result, and one checkpoint if any is planned."""
        result = saving.count_bytes(self.model, only_trained=hasattr(self.model, "peft_config"))
        trained = self.pipeline.count_parameters(only_trainable=True)
        size = max(4, saving.count_bytes(self.model, only_trained=True) // max(1, trained))  # bf16 has float32 states
        states = round(step_workload(self.args, 1).optimizer_state.bytes_for(trained, copy_size=size))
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
