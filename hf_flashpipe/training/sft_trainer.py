"""TRL's `SFTTrainer` on a pipeline."""

import copy
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel, TrainingArguments

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.training.setup import load_stage, prepare_launch, step_workload, trainer_cutter
from hf_flashpipe.training.trainer import FlashPipeTrainer
from hf_flashpipe.training.trainer_options import refuse_unsupported_options

try:
    from trl import SFTConfig, SFTTrainer
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("FlashPipeSFTTrainer needs TRL. Install it with: pip install trl", name="trl") from error

_FROM_LOGITS = ("mean_token_accuracy", "entropy")


class _UnderSFTTrainer(FlashPipeTrainer):
    """What `SFTTrainer` calls as its parent, once the model has its adapters and the data is tokenised."""

    def __init__(self, model: nn.Module, **keywords: Any) -> None:
        super().__init__(model, flashpipe=self.cutter, **keywords)


class FlashPipeSFTTrainer(SFTTrainer, _UnderSFTTrainer):
    """TRL prepares the data, and the pipeline computes the loss. An option that it can't honour is refused by name.

    Args:
        model: a whole model, which is cut in place, or a folder or hub name, of which each rank reads its own part.
        args: as `SFTTrainer`'s. `per_device_train_batch_size` is the rows that one pipeline takes per step.
        *positional: `SFTTrainer`'s further arguments.
        flashpipe: the pipeline's settings; by default those in the file that FLASHPIPE_CONFIG names, if it is set.
        **keywords: `SFTTrainer`'s keywords, such as `peft_config`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | PreTrainedModel,
        args: TrainingArguments | None = None,
        *positional: Any,
        flashpipe: FlashPipePlugin | None = None,
        **keywords: Any,
    ) -> None:
        given = inspect.signature(SFTTrainer).bind(model, args, *positional, **keywords).arguments
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else str(model.config.name_or_path)
        args = given["args"] = args or SFTConfig(f"{Path(name).name}-SFT")
        refuse_unsupported_options(args, given)
        _refuse_unsupported_sft_options(args, given)
        self.cutter = trainer_cutter(prepare_launch(FlashPipePlugin.or_default(flashpipe), use_cpu=args.use_cpu), args)

        options = vars(args).get("model_init_kwargs")
        given["model"] = model if isinstance(model, nn.Module) else name
        if isinstance(model, nn.Module) or _may_add_tokens(args):  # TRL then loads it whole, to resize the embedding
            super().__init__(**given)
            return
        if length := getattr(args, "max_length", None):  # the data is not tokenised yet
            self.cutter.workload = step_workload(args, length)
        given["model"] = load_stage(self.cutter, name, given.pop("peft_config", None), args.seed, **options or {})
        if options is not None:
            given["args"] = copy.copy(args)
            vars(given["args"])["model_init_kwargs"] = None  # or TRL would warn that they are ignored
        super().__init__(**given)
        vars(self.args)["model_init_kwargs"] = options

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """TRL's own reads per-token results, which only the last stage has."""
        inputs = {name: value for name, value in inputs.items() if name != "seq_idx"}  # it repeats cu_seq_lens_q
        return FlashPipeTrainer.compute_loss(self, model, inputs, *args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        return FlashPipeTrainer.prediction_step(self, *args, **kwargs)


def _may_add_tokens(args: TrainingArguments) -> bool:
    """A template that is cloned from another model brings its tokens along."""
    path = getattr(args, "chat_template_path", None)
    return path is not None and not path.endswith((".jinja", ".j2"))


def _refuse_unsupported_sft_options(args: TrainingArguments, given: Mapping[str, Any]) -> None:
    peft_config, checkpointing = given.get("peft_config"), getattr(args, "gradient_checkpointing_kwargs", None) or {}
    for name, in_use, reason in (
        ("loss_type", getattr(args, "loss_type", "nll") == "dft", "a pipeline computes plain cross-entropy"),
        ("activation_offloading", getattr(args, "activation_offloading", False), "use flashpipe.recompute instead"),
        ("gradient_checkpointing_kwargs['selective']", checkpointing.get("selective"), "use flashpipe.recompute"),
        ("quantization_config", given.get("quantization_config"), "a pipeline takes unquantized weights"),
        ("peft_config", getattr(peft_config, "is_prompt_learning", False), "a pipeline can't add virtual tokens"),
        ("metric_for_best_model", (args.metric_for_best_model or "").endswith(_FROM_LOGITS), "it needs the logits"),
    ):
        if in_use:
            raise FlashPipeError(f"{name} is set, but FlashPipeSFTTrainer can't honour it: {reason}. Leave it out.")
