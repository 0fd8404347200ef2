"""A Trainer's losses and predictions, none of which may need a batch's logits whole."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.trainer.private import StageTrainer
from hf_flashpipe.kernels.loss import TokenLoss
from hf_flashpipe.models.batches import NO_LABEL, count_labels
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.head import overriding
from hf_flashpipe.models.objectives.predictions import PredictingObjective, Reduction
from hf_flashpipe.models.objectives.token_losses import from_loss_func, smoothed
from hf_flashpipe.models.objectives.tokens import TokenObjective


class ComputesLosses(StageTrainer):
    router_aux_loss_coef: float | None = None  # of the routers' balancing loss. None leaves that to the model's config
    token_loss: TokenLoss | None = None
    _measures = False  # entropy and accuracy
    _reduce_logits: Reduction | None = None

    def _choose_token_loss(self, given: TokenLoss | None, name: str = "token_loss") -> None:
        function, epsilon = self.compute_loss_func, self.args.label_smoothing_factor
        asked = {name: given, "compute_loss_func": function, "label_smoothing_factor": epsilon}
        if len(names := [name for name, value in asked.items() if value]) > 1:
            raise FlashPipeError(f"{' and '.join(names)} each replace the loss. Set only one.")
        if function:
            given = from_loss_func(function, without_adapters(self.model).config.get_text_config().vocab_size)
        self.token_loss = smoothed(epsilon) if epsilon else given

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Tensor | int | None]:
        """An update's batches, and the labelled tokens in them all: the loss of each is divided by that."""
        epoch_iterator = self._from_its_place(epoch_iterator)
        if self.pipeline.settings.as_ddp:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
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
        """Only for a script's own batches is the loss multiplied by the number of processes, to undo DDP's mean."""
        as_ddp, inputs = self.pipeline.settings.as_ddp, dict(inputs)
        count = num_items_in_batch if model.training or as_ddp else None
        scale = self.args.world_size if as_ddp and count is not None and self.args.average_tokens_across_devices else 1
        summed = self.current_gradient_accumulation_steps if model.training and count is not None else 1
        measures = self._measures and (self.pipeline.settings.schedule.flushes or not model.training)
        if self.token_loss or measures:
            objective = inputs.setdefault("objective", TokenObjective())
            objective.token_loss = self.token_loss
            objective.measures = measures
        outputs = model(**inputs | self._balancing_arguments(summed * scale), num_items_in_batch=count)
        loss = outputs.loss if scale == 1 else outputs.loss * scale
        return (loss, outputs) if return_outputs else loss

    def _balancing_arguments(self, times_counted: int) -> dict[str, Any]:
        """An update counts the routers' balancing loss once, however many batches' losses it sums."""
        model, coefficient = self.pipeline.model, self.router_aux_loss_coef
        config = model.config.get_text_config() if isinstance(model, PreTrainedModel) else None
        if coefficient is None and getattr(config, "output_router_logits", False):
            coefficient = getattr(config, "router_aux_loss_coef", None)
        if coefficient is None:
            return {}
        return {"output_router_logits": bool(coefficient), "router_aux_loss_coef": coefficient / times_counted}

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """The last stage applies `preprocess_logits_for_metrics` itself."""
        with overriding(self, _reduce_logits=self.preprocess_logits_for_metrics, preprocess_logits_for_metrics=None):
            return super().evaluation_loop(*args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        given, objective = inputs.get("labels"), None
        if not prediction_loss_only:
            labels = torch.full_like(inputs["input_ids"], NO_LABEL) if given is None else given
            objective = PredictingObjective(labels, self._reduce_logits)
            inputs = {**inputs, "labels": labels, "objective": objective}
        loss = super().prediction_step(model, inputs, True, ignore_keys)[0]
        if given is None or not (self.pipeline.settings.as_ddp or count_labels(inputs)):
            loss = None
        if objective is None:
            return loss, None, None
        if objective.predictions is None:
            raise FlashPipeError(
                "compute_loss left out some of its inputs, which predictions need. Call model(**inputs)."
            )
        return loss, self._prepare_input(objective.predictions), given
