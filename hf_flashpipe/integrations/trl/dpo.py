"""TRL's `DPOTrainer` on a pipeline."""

import inspect
import os
from typing import Any

from transformers import PreTrainedModel
from trl import DPOConfig, DPOTrainer

from hf_flashpipe.integrations.preference.trainer import PreferenceTrainer
from hf_flashpipe.integrations.trl.base import UnderTRL, short_name
from hf_flashpipe.models.objectives.preferences import DPO
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.validation import checked


class _UnderDPOTrainer(UnderTRL, PreferenceTrainer):
    pass


class FlashPipeDPOTrainer(DPOTrainer, _UnderDPOTrainer):
    """TRL prepares the data, and the pipeline computes the loss. An option that it can't honour is refused by name.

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
        self._refuse(
            ("sync_ref_model", args.sync_ref_model, "the reference stays as it starts"),
            ("f_divergence_type", args.f_divergence_type != "reverse_kl", "only reverse_kl is built"),
            ("ld_alpha", args.ld_alpha is not None, "a pipeline weighs an answer's tokens alike"),
            ("use_weighting", args.use_weighting, "a pipeline weighs all pairs alike"),
        )
        names = ("beta", "loss_type", "loss_weights", "label_smoothing", "discopop_tau")
        self.preference = checked(DPO, {name: getattr(args, name) for name in names}, "")
        self.precomputes_reference = args.precompute_ref_log_probs
        self.reference_batch_size = args.precompute_ref_batch_size
        has_adapters = given.get("peft_config") is not None or hasattr(model, "peft_config")
        # TRL would otherwise load a second copy.
        precomputes = args.precompute_ref_log_probs or not (has_adapters or ref_model is not None)
        self._build(super().__init__, given, flashpipe, rows_per_item=2, precompute_ref_log_probs=precomputes)

    def _precompute_ref_logps(self, dataset: Any, *_: Any, **__: Any) -> Any:
        """TRL's cache goes by the first rank's weights alone. Ours are computed in `train`, and kept in checkpoints."""
        return dataset

    compute_loss = PreferenceTrainer.compute_loss
    prediction_step = PreferenceTrainer.prediction_step
