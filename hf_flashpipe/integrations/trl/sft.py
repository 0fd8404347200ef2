"""TRL's `SFTTrainer` on a pipeline."""

import inspect
import os
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, TrainingArguments
from trl import SFTConfig, SFTTrainer

from hf_flashpipe.integrations.trainer.losses import without_objective
from hf_flashpipe.integrations.trainer.trainer import FlashPipeTrainer
from hf_flashpipe.integrations.trl.base import UnderTRL, building, short_name
from hf_flashpipe.models.objectives.token_losses import dynamic_fine_tuning
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.pipeline.whole.calls import NoStep


class FlashPipeSFTTrainer(SFTTrainer, UnderTRL):
    """TRL prepares the data, and the pipeline computes the loss. An option that it can't honour is refused by name.

    Args:
        model: a whole model, which is cut in place, or a folder or hub name, of which each rank reads its own part.
        args: as `SFTTrainer`'s. `per_device_train_batch_size` is the rows that one pipeline takes per step.
        *positional: `SFTTrainer`'s further arguments.
        flashpipe: the pipeline's settings; by default those in the file that FLASHPIPE_CONFIG names, if it is set.
        **keywords: `SFTTrainer`'s keywords, such as `peft_config`, and `FlashPipeTrainer`'s `token_loss`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | PreTrainedModel,
        args: TrainingArguments | None = None,
        *positional: Any,
        flashpipe: FlashPipePlugin | None = None,
        **keywords: Any,
    ) -> None:
        args = args or SFTConfig(f"{short_name(model)}-SFT")
        token_loss = keywords.pop("token_loss", None)
        given = inspect.signature(SFTTrainer).bind(model, args, *positional, **keywords).arguments
        is_dynamic = getattr(args, "loss_type", None) == "dft"
        unsupported = [("token_loss", token_loss and is_dynamic, 'loss_type is "dft"')]
        with building(self, given, flashpipe, loads_whole=_may_add_tokens(args), unsupported=unsupported):
            super().__init__(**given)
        if is_dynamic:
            self.losses.choose_token_loss(dynamic_fine_tuning, 'loss_type="dft"')
        elif token_loss:
            self.losses.choose_token_loss(token_loss)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """TRL's own reads per-token results, which only the last stage has."""
        batch = {name: value for name, value in inputs.items() if name != "seq_idx"}  # it repeats cu_seq_lens_q
        try:
            loss, outputs = self.losses.compute(
                model, batch, num_items_in_batch if model.training else None, measures=True
            )
        except NoStep:
            return super().compute_loss(model, without_objective(inputs), return_outputs, num_items_in_batch)
        self._note_metrics("train" if model.training else "eval", inputs, outputs)
        return (loss, outputs) if return_outputs else loss

    prediction_step = FlashPipeTrainer.prediction_step

    def _note_metrics(self, mode: str, inputs: dict[str, Any], outputs: Any) -> None:
        """Without a flush, a training step has no results of its own yet, and only its tokens are counted."""
        metrics, rows = self._metrics[mode], outputs.rows
        tokens = inputs["attention_mask"].sum() if "attention_mask" in inputs else inputs["input_ids"].numel()
        own = [float(tokens), *([] if rows is None else [rows.tokens.sum(), rows.entropy.sum(), rows.correct.sum()])]
        sums = self.accelerator.gather_for_metrics(torch.tensor([own], dtype=torch.float64, device=self.args.device))
        all_tokens, *measured = sums.sum(0).tolist()
        for name, total in zip(("entropy", "mean_token_accuracy"), measured[1:], strict=False):
            metrics[name].append(total / max(1, measured[0]))
        self._total_train_tokens += int(all_tokens) * (mode == "train")
        metrics["num_tokens"] = [self._total_train_tokens]
        if outputs.aux_loss is not None:
            metrics["aux_loss"].append(outputs.aux_loss.item())


def _may_add_tokens(args: TrainingArguments) -> bool:
    """A template that is cloned from another model brings its tokens along, and TRL then loads the model itself."""
    path = getattr(args, "chat_template_path", None)
    return path is not None and not path.endswith((".jinja", ".j2"))
