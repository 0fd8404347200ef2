"""transformers' `Trainer` on a pipeline."""

import contextlib
import copy
import functools
import inspect
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from accelerate.utils import GradientAccumulationPlugin
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import BitsAndBytesConfig, Trainer, TrainingArguments
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import has_length

from hf_flashpipe.checkpoints.atomic_folder import located
from hf_flashpipe.checkpoints.lock import holding
from hf_flashpipe.checkpoints.state import restore_random_state
from hf_flashpipe.console import report
from hf_flashpipe.distributed import signals
from hf_flashpipe.distributed.meetings import stand_by
from hf_flashpipe.distributed.ranks import count_ranks, gather_objects
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.accelerate.accelerator import FlashPipeAccelerator
from hf_flashpipe.integrations.accelerate.core import PipelineAccelerator
from hf_flashpipe.integrations.accelerate.script import ScriptAccelerator
from hf_flashpipe.integrations.setup import (
    collated_workload,
    load_stage,
    sample_rows,
    sample_workload,
    settings_for,
    trainer_cutter,
)
from hf_flashpipe.integrations.trainer.checkpoints import Checkpoints
from hf_flashpipe.integrations.trainer.losses import Losses
from hf_flashpipe.integrations.trainer.options import loading_options, refuse_unsupported_options
from hf_flashpipe.integrations.trainer.preference import Preference, PreferenceLosses
from hf_flashpipe.integrations.trainer.termination import VoteToStop
from hf_flashpipe.integrations.trainer.timing import PauseProgressBar, TraceSteps, comparing_with_plan
from hf_flashpipe.integrations.trainer.untrained_tokens import UntrainedTokens
from hf_flashpipe.integrations.trainer.uploads import Uploads, check_hub, open_repository
from hf_flashpipe.kernels.loss import TokenLoss
from hf_flashpipe.models.head import overriding
from hf_flashpipe.models.transformers_private import use_one_gpu_per_process
from hf_flashpipe.models.weights.inheritance import save_tokenizer
from hf_flashpipe.patches.transformers import not_distributed, stock_trainer_class
from hf_flashpipe.paths import with_home
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.pipeline.saving import Extras, write_model
from hf_flashpipe.pipeline.stage.saving import save_model
from hf_flashpipe.pipeline.whole.calls import NoStep
from hf_flashpipe.pipeline.whole.saving import note_saved, save_whole_model
from hf_flashpipe.pipeline.whole.wrapper import prepare, whole_model_of

if TYPE_CHECKING:
    from peft import PeftConfig


class _Signalled(Exception):
    """Leaves an evaluation."""


class FlashPipeTrainer(Trainer):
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
        preference: a preference loss to train with, in place of a loss on tokens.
        router_aux_loss_coef: the weight of the routers' balancing loss; by default as the model's config has it.
        sources: the name and checksum of the "model" and the "data", which a resumed run must match.
        sample: rows to plan with, if `train_dataset` is a stream.
        **keywords: `Trainer`'s keywords.

    The methods that start with an underscore override private ones of `Trainer`.
    """

    model: nn.Module
    accelerator: PipelineAccelerator
    uploads: Uploads | None = None  # on the first rank

    def __init__(
        self,
        model: nn.Module | str | os.PathLike[str] | None = None,
        args: TrainingArguments | None = None,
        *positional: Any,
        flashpipe: FlashPipePlugin | Cutter | None = None,
        peft_config: "PeftConfig | None" = None,
        quantization_config: BitsAndBytesConfig | None = None,
        token_loss: TokenLoss | None = None,
        preference: Preference | None = None,
        router_aux_loss_coef: float | None = None,
        sources: dict[str, dict[str, str]] | None = None,
        sample: Any = None,
        **keywords: Any,
    ) -> None:
        given = inspect.signature(Trainer).bind(model, args, *positional, **keywords).arguments
        args = args or TrainingArguments(output_dir="tmp_trainer")
        settings = (
            flashpipe.settings if isinstance(flashpipe, Cutter) else settings_for(flashpipe, use_cpu=args.use_cpu)
        )
        further = loading_options(model, peft_config=peft_config, quantization_config=quantization_config)
        refuse_unsupported_options(args, given, further, settings.schedule)
        if model is None:
            raise FlashPipeError("FlashPipeTrainer needs a model. Pass one, or its folder or hub name.")
        if not isinstance(flashpipe, Cutter):
            flashpipe = trainer_cutter(settings, args)
        self.cutter = flashpipe
        self.flashpipe = flashpipe.settings.plugin
        if args.n_gpu > 1 or args.use_liger_kernel:
            args = copy.copy(args)
            args.use_liger_kernel = False  # the Trainer would apply it again, as to a whole model
            use_one_gpu_per_process(args)

        check_hub(args)
        dataset = given.get("train_dataset") if sample is None else sample
        rows = sample_rows(dataset)
        self.cutter.workload = self.cutter.workload or sample_workload(rows, args)
        if not isinstance(model, nn.Module):
            model = load_stage(self.cutter, model, peft_config, args.seed, quantization_config=quantization_config)
        # Both come before the Trainer moves the model to a device that it may not fit.
        if self.cutter.batch_per_process:
            prepare(model, self.cutter, trains=False)
        else:
            self.cutter.prepare(model)
        super().__init__(model, args, *positional, **keywords)

        self.router_aux_loss_coef = router_aux_loss_coef
        self.losses = Losses(self) if preference is None else PreferenceLosses(self, preference)
        self.losses.choose_token_loss(token_loss)
        self.checkpoints = Checkpoints(self, sources or {})
        self.neftune_noise_alpha = None  # the Trainer's hook would go by a micro-batch's length
        self._sampled_texts: list[Any] | None = [row["input_ids"] for row in rows] or [
            pair["chosen_ids"] for pair in sample_rows(dataset, "chosen_ids")
        ]
        self._is_logging_alone = False
        self.add_callback(PauseProgressBar(self.callback_handler))
        if self.flashpipe.trace_steps:
            self.add_callback(TraceSteps(self.flashpipe.trace_steps, self.accelerator))

    @property
    def pipeline(self) -> Pipeline:
        return self.accelerator.pipeline_of(self.model)

    def create_accelerator_and_postprocess(self) -> None:
        """The stock method resolves the options, but can only build a stock accelerator with them."""
        super().create_accelerator_and_postprocess()
        stock = self.accelerator
        options = {
            "mixed_precision": stock.mixed_precision,
            "dynamo_plugin": stock.state.dynamo_plugin,
            "dataloader_config": stock.dataloader_config,
            "gradient_accumulation_plugin": GradientAccumulationPlugin(**stock.gradient_state.plugin_kwargs),
        }
        if self.cutter.batch_per_process:
            self.accelerator = ScriptAccelerator(cutter=self.cutter, **options)
        else:
            self.accelerator = FlashPipeAccelerator(self.cutter, **options)
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return super().get_total_train_batch_size(args) // args.world_size * self.accelerator.num_pipelines

    # Training

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """On SIGTERM or Ctrl-C it saves a checkpoint after the step, and exits."""
        caller_saves_next, series = signals.is_deferring(), self.checkpoints.series
        with signals.deferring(), watched(self.cutter.settings.timeout_seconds), holding(series.parent):
            checkpoint = series.latest() if resume_from_checkpoint is True else resume_from_checkpoint
            folder = located(Path(with_home(checkpoint))) if checkpoint else None
            self._get_ready(folder)
            with (
                comparing_with_plan(self),
                overriding(self.pipeline.cut, neftune_noise_alpha=self.args.neftune_noise_alpha or 0.0),
                stock_trainer_class(Trainer),
            ):
                output = super().train(str(folder) if folder else None, *args, **kwargs)
                stand_by()
                self.pipeline.drain()
            self._vote.close()
            if self.uploads:
                self.uploads.wait()
            self.checkpoints.rotate(is_last_chance=True)
            if signals.agreed() and not caller_saves_next:
                self._stop()
        return output

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        return self.losses.take_batches(self.checkpoints.from_its_place(epoch_iterator), num_batches, device)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        try:
            loss, outputs = self.losses.compute(model, inputs, num_items_in_batch)
        except NoStep:
            loss, outputs = self.losses.compute_from_logits(model, inputs, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        """The Trainer counts a loss that is not finite as the mean since the last log, which at first is 0."""
        loss = super().training_step(*args, **kwargs)
        if hasattr(self, "_tr_loss"):
            self._tr_loss += torch.where(loss.isfinite() | (self._tr_loss != 0), 0, loss)
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self.losses.add_metrics(logs)
        super().log(logs, start_time)

    def store_flos(self) -> None:
        """Each rank counts its pipeline's. The sum waits for the next save or the end, and allocates nothing."""
        if not self._is_logging_alone:
            ranks_per_pipeline = count_ranks() / self.accelerator.num_pipelines
            self.state.total_flos += sum(gather_objects(self.current_flos)) / ranks_per_pipeline
            self.current_flos: int = 0

    def _get_ready(self, checkpoint: Path | None) -> None:
        if self.cutter.batch_per_process and self.cutter.workload is None:
            self.cutter.workload = collated_workload(
                self.train_dataset, self.data_collator, self.args, getattr(self.model, "config", None)
            )
        self._vote = VoteToStop(self.pipeline.runner.lag, self.args.device)
        with self.accelerator.on_stages([self.model]) as ([stage], _):
            self.checkpoints.note_base(stage)
            texts, self._sampled_texts = self._sampled_texts, None
            if texts is not None and (untrained := UntrainedTokens.find(stage, self.processing_class, texts)):
                # A script must train what it would under DDP, and an optimizer that is built lacks the rows.
                may_add = not self.cutter.batch_per_process and self.optimizer is None
                if untrained.train_or_warn(stage, checkpoint, may_add=may_add):
                    self.cutter.prepare(stage)
            self.checkpoints.rehearse(stage)
        self.losses.start(checkpoint)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, resume_from_checkpoint: Any, trial: Any
    ) -> tuple[int, int]:
        place = super()._init_training_state(max_steps, steps_per_epoch, epochs, resume_from_checkpoint, trial)
        self.state.compute_steps(self.args, max_steps)  # it would save and log as often as the earlier run did
        self.checkpoints.start_run()
        if self.state.global_step >= max_steps:  # it would make one step more
            return epochs, 0
        if resume_from_checkpoint is None or self.args.ignore_data_skip:
            return place
        return self.checkpoints.place_in_data(Path(resume_from_checkpoint), steps_per_epoch)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """A stage is there already. On a CPU, moving it again would copy every weight."""
        if self.cutter.batch_per_process:
            super()._move_model_to_device(model, device)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """A callback may save the model on the first rank alone, so the others stand by before each collective."""
        control = self.control
        ranks_meet = self.cutter.settings.schedule.flushes or control.should_evaluate or control.should_save
        if ranks_meet:
            stand_by()
        # A run that has just made its last step may as well finish.
        stops = self._vote.is_carried(self.state.global_step) and not control.should_training_stop
        if stops:
            control.should_evaluate = control.should_save = False
        self.checkpoints.rotate()
        if ranks_meet or not control.should_log:
            super()._maybe_log_save_evaluate(*args, **kwargs)
        else:  # all ranks have the same loss already, and averaging it would stall a schedule that has no flush
            with not_distributed(self.args), overriding(self, _is_logging_alone=True):
                super()._maybe_log_save_evaluate(*args, **kwargs)
        if ranks_meet:
            stand_by()
        if stops:
            self._stop()

    def _stop(self) -> NoReturn:
        """Collective, once any rank has had a signal."""
        checkpoints = self.checkpoints
        if self.state.global_step != checkpoints.saved_step:
            checkpoints.is_for_a_signal = True  # an argument would not pass through a subclass's method
            self._save_checkpoint(self.model, None)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
            stand_by()
        checkpoints.rotate(is_last_chance=True)
        self._vote.close()
        if self.args.should_save:
            saved = list(checkpoints.series.sequences()) if checkpoints.saved_step else []
            resume = f" Resume from {saved[-1].name} with resume_from_checkpoint=true." if saved else ""
            report(f"\nflashpipe: stopped by a signal after step {self.state.global_step}.{resume}")
        raise signals.exit_for(signals.agreed())

    # Evaluation

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader[Any]:
        with self.accelerator.sharing_batches(self.model):
            return super().get_eval_dataloader(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader[Any]:
        with self.accelerator.sharing_batches(self.model):
            return super().get_test_dataloader(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """The last stage applies `preprocess_logits_for_metrics` itself, so that no logits are sent."""
        reduce = self.preprocess_logits_for_metrics
        if getattr(self.args, "predict_with_generate", False):  # whose predictions are tokens
            reduce = None
        with (
            self.accelerator.sharing_batches(self.model),
            overriding(self.losses, reduce_logits=reduce),
            overriding(self, **{"preprocess_logits_for_metrics": None} if reduce else {}),
            contextlib.suppress(_Signalled),
        ):
            output: Any = super().evaluation_loop(*args, **kwargs)
            if output.predictions is None:  # it has no loss if no row had a label
                output.metrics.setdefault(f"{kwargs.get('metric_key_prefix', 'eval')}_loss", math.nan)
            return output
        self._stop()

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        if self.is_in_train and signals.is_deferring() and signals.agreed():
            raise _Signalled  # an evaluation may take longer than the launcher waits
        loader = self.accelerator.gradient_state.active_dataloader
        ends_a_stream = loader is not None and loader.end_of_dataloader and not has_length(loader)
        if ends_a_stream and not self.cutter.batch_per_process:
            loader.remainder = find_batch_size(inputs) or -1  # or its last batch would count as a full one
        return self.losses.predict(model, inputs, prediction_loss_only, ignore_keys)

    def _evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        stand_by()
        return super()._evaluate(*args, **kwargs)

    # Checkpoints

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        folder = self.checkpoints.save()
        if self.cutter.batch_per_process:
            note_saved(whole_model_of(self.model), folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """The Trainer calls this first. The weights come later, with the optimizer."""
        self.checkpoints.require_resumable(resume_from_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self.checkpoints.load(Path(checkpoint or ""))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        restore_random_state(self.checkpoints.resumed_randomness)

    def _load_best_model(self) -> None:
        self.checkpoints.load_best_weights()

    # The result

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """All processes may call it, or the first alone."""
        output, extras = self.checkpoints.series.parent, Extras(self.save_tokenizer)
        folder = Path(with_home(output_dir or output))
        pushes = self.args.push_to_hub and not _internal_call
        if pushes and folder.resolve() == output.resolve():
            pass  # the push saves there
        elif self.cutter.batch_per_process and type(self)._save is not Trainer._save:  # a script's own way of saving
            super().save_model(str(folder), _internal_call=True)
        elif folder == self.checkpoints.being_written:
            with self.accelerator.on_stages([self.model]) as ([stage], _):
                write_model(stage, folder, extras)
        elif self.cutter.batch_per_process:
            save_whole_model(
                self.accelerator.unwrap_model(self.model, keep_torch_compile=False),
                folder,
                extras,
                writes=self.args.should_save,
            )
        else:
            save_model(self.model, folder, extras)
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
