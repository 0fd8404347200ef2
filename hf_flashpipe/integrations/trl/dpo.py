"""TRL's `DPOTrainer` on a pipeline."""

import inspect
import os
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from trl import DPOConfig, DPOTrainer

from hf_flashpipe.distributed.ranks import gather_objects
from hf_flashpipe.integrations.trainer.preference import Preference
from hf_flashpipe.integrations.trl.base import UnderTRL, building, short_name
from hf_flashpipe.models.head import overriding
from hf_flashpipe.models.objectives.preferences import DPO, DPO_LOSSES
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.validation import checked


class FlashPipeDPOTrainer(DPOTrainer, UnderTRL):
    """TRL prepares the data. The loss is the single pass's where that can compute it, and else TRL's own.

    Args:
        model: a whole model, which is cut in place, or a folder or hub name, of which each rank reads its own part.
        ref_model: another model to compare with, which is cut too. By default `model` serves, with no second copy.
        args: as `DPOTrainer`'s. `per_device_train_batch_size` is the pairs that one pipeline takes per step.
        *positional: `DPOTrainer`'s further arguments.
        flashpipe: the pipeline's settings; by default those in the file that FLASHPIPE_CONFIG names, if it is set.
        **keywords: `DPOTrainer`'s keywords, such as `peft_config`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | PreTrainedModel,
        ref_model: PreTrainedModel | None = None,
        args: DPOConfig | None = None,
        *positional: Any,
        flashpipe: FlashPipePlugin | None = None,
        **keywords: Any,
    ) -> None:
        args = args or DPOConfig(f"{short_name(model)}-DPO")
        given = inspect.signature(DPOTrainer).bind(model, ref_model, args, *positional, **keywords).arguments
        # An override may rely on any part of TRL's loss.
        is_overridden = type(self)._compute_loss is not FlashPipeDPOTrainer._compute_loss
        self._uses_trl_s_loss = is_overridden or given.get("compute_metrics") or not _fits_the_single_pass(args)
        self._uses_trl_s_loss = self._uses_trl_s_loss or _has_pictures(given.get("train_dataset"))
        if self._uses_trl_s_loss:
            with building(self, given, flashpipe, rows_per_item=2, reads="hidden_states"):
                super().__init__(**given)
            self.losses.needs_logits = True
            return
        names = ("beta", "loss_type", "loss_weights", "label_smoothing", "discopop_tau")
        loss = checked(DPO, {name: getattr(args, name) for name in names}, "")
        preference = Preference(loss, args.precompute_ref_log_probs, args.precompute_ref_batch_size)
        has_a_reference = given.get("peft_config") is not None or hasattr(model, "peft_config") or ref_model is not None
        for_trl = {"precompute_ref_log_probs": args.precompute_ref_log_probs or not has_a_reference}  # or it loads one
        with building(self, given, flashpipe, rows_per_item=2, for_trl=for_trl, preference=preference):
            super().__init__(**given)

    def _precompute_ref_logps(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """The single pass's are computed in `train`. TRL's cache would go by the first stage's weights alone."""
        if not self._uses_trl_s_loss:
            return dataset
        with overriding(self, _precompute_model_hash=gather_objects(self._precompute_model_hash)):
            return super()._precompute_ref_logps(dataset, *args, **kwargs)

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool) -> Any:
        if self._uses_trl_s_loss:
            return super()._compute_loss(model, inputs, return_outputs)
        loss, outputs = self.losses.compute(model, inputs, None)
        return (loss, outputs) if return_outputs else loss

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        return (DPOTrainer if self._uses_trl_s_loss else UnderTRL).prediction_step(self, *args, **kwargs)


def _has_pictures(dataset: Any) -> bool:
    """As TRL tells. The single pass stores a reference's values by a row's tokens, which don't show its pictures."""
    return dataset is not None and not {"image", "images"}.isdisjoint(next(iter(dataset), ()))


def _fits_the_single_pass(args: DPOConfig) -> bool:
    """Whether a pair's loss depends on its two summed log-probabilities alone, under a reference that stays."""
    losses = {args.loss_type} if isinstance(args.loss_type, str) else set(args.loss_type)
    is_plain = args.f_divergence_type == "reverse_kl" and args.ld_alpha is None and not args.use_weighting
    return is_plain and not args.sync_ref_model and losses <= set(DPO_LOSSES)
