"""A Trainer's losses and predictions: in the single pass where they can be, and else by the Trainer's own code."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel, Trainer

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.loss import TokenLoss
from hf_flashpipe.models.batches import NO_LABEL, count_labels
from hf_flashpipe.models.experts.balancing import COEFFICIENT
from hf_flashpipe.models.families import has_the_usual_loss, without_adapters
from hf_flashpipe.models.head import overriding
from hf_flashpipe.models.objectives.predictions import PredictingObjective, Reduction
from hf_flashpipe.models.objectives.token_losses import from_loss_func, smoothed
from hf_flashpipe.models.objectives.tokens import TokenObjective
from hf_flashpipe.pipeline.whole.calls import NoStep

if TYPE_CHECKING:
    from hf_flashpipe.integrations.trainer.trainer import FlashPipeTrainer

Count = Tensor | int | None  # of the labelled tokens in an update's batches, by which each batch's loss is divided


class Losses:
    """The mean of a loss over the labelled tokens."""

    def __init__(self, trainer: "FlashPipeTrainer") -> None:
        self._trainer = trainer
        self.token_loss: TokenLoss | None = None
        model = without_adapters(trainer.model)
        self.needs_logits = isinstance(model, PreTrainedModel) and not has_the_usual_loss(model)
        if self.needs_logits and not isinstance(model, GenerationMixin) and not trainer.cutter.batch_per_process:
            trainer.model_accepts_loss_kwargs = False  # a classifier takes num_items_in_batch, but ignores it
        self.reduce_logits: Reduction | None = None  # `preprocess_logits_for_metrics`, during an evaluation

    def choose_token_loss(self, given: TokenLoss | None, name: str = "token_loss") -> None:
        function, epsilon = self._trainer.compute_loss_func, self._trainer.args.label_smoothing_factor
        asked = {name: given, "compute_loss_func": function, "label_smoothing_factor": epsilon}
        if len(names := [name for name, value in asked.items() if value]) > 1:
            raise FlashPipeError(f"{' and '.join(names)} each replace the loss. Set only one.")
        if given and self.needs_logits:
            raise FlashPipeError(
                f"{name} replaces a language model's usual loss, which this model lacks. Leave it out."
            )
        if function and not self.needs_logits:
            given = from_loss_func(function, without_adapters(self._trainer.model).config.get_text_config().vocab_size)
            self.needs_logits = given is None
        self.token_loss = smoothed(epsilon) if epsilon else given

    def take_batches(self, batches: Iterator[Any], count: int, device: torch.device) -> tuple[list[Any], Count]:
        if self._trainer.cutter.batch_per_process or self.needs_logits:
            return Trainer.get_batch_samples(self._trainer, batches, count, device)
        taken = list(itertools.islice(batches, count))
        return taken, int(self._trainer.accelerator.reduce(torch.tensor(sum(map(count_labels, taken)))))

    def compute(
        self, model: nn.Module, inputs: dict[str, Any], count: Count, *, measures: bool = False
    ) -> tuple[Tensor, Any]:
        """Return the loss and the model's outputs. With `measures`, those have each row's entropy and accuracy."""
        if self.needs_logits:
            raise NoStep("This loss needs whole logits.")
        trainer, inputs = self._trainer, dict(inputs)
        is_per_process = trainer.cutter.batch_per_process
        count = count if model.training or is_per_process else None
        # As in the stock Trainer, this undoes DDP's mean where the count is that of all processes.
        is_of_all = is_per_process and count is not None and trainer.args.average_tokens_across_devices
        scale = trainer.args.world_size if is_of_all else 1
        summed = trainer.current_gradient_accumulation_steps if model.training and count is not None else 1
        measures = measures and (trainer.cutter.settings.schedule.flushes or not model.training)
        if self.token_loss or measures:
            objective = inputs.setdefault("objective", TokenObjective())
            objective.token_loss = self.token_loss
            objective.measures = measures
        outputs = model(**inputs | self._balancing_arguments(summed * scale), num_items_in_batch=count)
        return outputs.loss if scale == 1 else outputs.loss * scale, outputs

    def compute_from_logits(self, model: nn.Module, inputs: dict[str, Any], count: Count) -> tuple[Tensor, Any]:
        """By the Trainer's own method, which must undo a mean over the pipelines, and not over the processes."""
        trainer, args = self._trainer, self._trainer.args
        with overriding(args, average_tokens_across_devices=False):
            loss, outputs = Trainer.compute_loss(trainer, model, without_objective(inputs), True, count)
        is_of_all = args.average_tokens_across_devices and (
            trainer.model_accepts_loss_kwargs or trainer.compute_loss_func
        )
        return loss * trainer.accelerator.num_pipelines if is_of_all and count is not None else loss, outputs

    def predict(self, model: nn.Module, inputs: dict[str, Any], loss_only: bool, ignore_keys: list[str] | None) -> Any:
        """Return the loss, the predictions and the labels of one batch, as `prediction_step` does."""
        trainer, labels = self._trainer, inputs.get("labels")
        if self.needs_logits or (trainer.cutter.batch_per_process and (labels is None or "input_ids" not in inputs)):
            return self._predict_from_logits(model, inputs, loss_only, ignore_keys)
        if loss_only:
            return self._evaluate(model, inputs), None, None
        targets = torch.full_like(inputs["input_ids"], NO_LABEL) if labels is None else labels
        objective = PredictingObjective(targets, self.reduce_logits)
        loss = self._evaluate(model, {**inputs, "labels": targets, "objective": objective})
        if objective.predictions is not None:
            return None if labels is None else loss, trainer._prepare_input(objective.predictions), labels
        return self._predict_from_logits(model, inputs, loss_only, ignore_keys)

    def start(self, checkpoint: Path | None) -> None:
        """Called before training, and before the checkpoint's weights are loaded."""

    def settings(self) -> dict[str, Any]:
        """What a resumed run compares with its checkpoint, beside the training arguments."""
        return {}

    def save(self, folder: Path) -> None:
        """On the first rank, write what else is needed to resume."""

    def add_metrics(self, logs: dict[str, float]) -> None:
        """Add what has been measured since the last log."""

    def _evaluate(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor | None:
        """The stock step would read all the outputs. Our own classes leave a batch with no label out of the mean."""
        trainer = self._trainer
        inputs = trainer._prepare_inputs(inputs)
        count = trainer._get_num_items_in_batch([inputs], trainer.args.device)
        has_a_loss = trainer.cutter.batch_per_process or count_labels(inputs)
        with torch.no_grad(), trainer.compute_loss_context_manager():
            loss, _ = trainer.compute_loss(model, dict(inputs), return_outputs=True, num_items_in_batch=count)
        return loss.detach().mean() if has_a_loss else None

    def _predict_from_logits(
        self, model: nn.Module, inputs: dict[str, Any], loss_only: bool, ignore_keys: list[str] | None
    ) -> Any:
        trainer = self._trainer
        loss, logits, labels = Trainer.prediction_step(trainer, model, inputs, loss_only, ignore_keys)
        if logits is not None and self.reduce_logits is not None:
            pad = trainer.accelerator.pad_across_processes
            logits = self.reduce_logits(pad(logits, 1, NO_LABEL), None if labels is None else pad(labels, 1, NO_LABEL))
        return loss, logits, labels

    def _balancing_arguments(self, times_counted: int) -> dict[str, Any]:
        """An update counts the routers' balancing loss once, however many batches' losses it sums."""
        model, coefficient = without_adapters(self._trainer.model), self._trainer.router_aux_loss_coef
        config = model.config.get_text_config() if isinstance(model, PreTrainedModel) else None
        if coefficient is None and getattr(config, "output_router_logits", False):
            coefficient = getattr(config, "router_aux_loss_coef", None)
        if coefficient is None:
            return {}
        return {"output_router_logits": bool(coefficient), COEFFICIENT: coefficient / times_counted}


def without_objective(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name != "objective"}
