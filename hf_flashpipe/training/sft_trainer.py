"""TRL's `SFTTrainer` on a pipeline."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.training.plugin import FlashPipePlugin
from hf_flashpipe.training.stages import join_processes, load_stage
from hf_flashpipe.training.trainer import FlashPipeTrainer
from hf_flashpipe.training.trainer_options import refuse_unsupported_options

try:
    from trl import SFTConfig, SFTTrainer
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("FlashPipeSFTTrainer needs TRL. Install it with: pip install trl", name="trl") from error

_FROM_LOGITS = ("mean_token_accuracy", "entropy")


class _UnderSFTTrainer(FlashPipeTrainer):
    """What `SFTTrainer` calls as its parent, once the model has its adapters and the data is tokenised."""

    def __init__(self, model: Any, **keywords: Any) -> None:
        super().__init__(model, flashpipe=self.flashpipe, **keywords)


class FlashPipeSFTTrainer(SFTTrainer, _UnderSFTTrainer):
    """Takes `SFTTrainer`'s arguments, and `flashpipe`, the plugin.

    TRL prepares the data and the pipeline computes the loss. Given the model's name, each rank reads its own part.
    """

    def __init__(
        self,
        model: Any,
        args: Any = None,
        *positional: Any,
        flashpipe: FlashPipePlugin | None = None,
        **keywords: Any,
    ) -> None:
        self.flashpipe = FlashPipePlugin.or_default(flashpipe)
        given = inspect.signature(SFTTrainer).bind(model, args, *positional, **keywords).arguments
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else model.config.name_or_path
        args = given["args"] = args or SFTConfig(f"{Path(name).name}-SFT")
        refuse_unsupported_options(args, given)
        _refuse_unsupported_sft_options(args, given)
        join_processes(args, self.flashpipe)

        options = getattr(args, "model_init_kwargs", None)
        if isinstance(model, nn.Module):
            super().__init__(**given)
        elif _may_add_tokens(args):
            super().__init__(**given | {"model": name})  # TRL loads it whole, to resize the embedding
        else:
            length = getattr(args, "max_length", None)  # the data is not tokenised yet
            workload = Workload(args.per_device_train_batch_size, length) if length else None
            stage = load_stage(name, args, self.flashpipe, workload, given.pop("peft_config", None), **options or {})
            args.model_init_kwargs = None  # or TRL would warn that they are ignored
            super().__init__(**given | {"model": stage})
            args.model_init_kwargs = options

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """TRL's own reads per-token results, which only the last stage has."""
        inputs = {name: value for name, value in inputs.items() if name != "seq_idx"}  # it repeats cu_seq_lens_q
        return FlashPipeTrainer.compute_loss(self, model, inputs, return_outputs, num_items_in_batch)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        return FlashPipeTrainer.prediction_step(self, *args, **kwargs)


def _may_add_tokens(args: Any) -> bool:
    """A template that is cloned from another model brings its tokens along."""
    path = getattr(args, "chat_template_path", None)
    return path is not None and not path.endswith((".jinja", ".j2"))


def _refuse_unsupported_sft_options(args: Any, given: Mapping[str, Any]) -> None:
    peft_config, checkpointing = given.get("peft_config"), getattr(args, "gradient_checkpointing_kwargs", None) or {}
    for name, in_use, reason in (
        ("loss_type", getattr(args, "loss_type", "nll") == "dft", "a pipeline computes plain cross-entropy"),
        ("activation_offloading", getattr(args, "activation_offloading", False), "use flashpipe.recompute instead"),
        (
            "gradient_checkpointing_kwargs['selective']",
            checkpointing.get("selective"),
            "use flashpipe.recompute instead",
        ),
        ("quantization_config", given.get("quantization_config"), "a pipeline takes unquantized weights"),
        ("peft_config", getattr(peft_config, "is_prompt_learning", False), "a pipeline can't add virtual tokens"),
        ("metric_for_best_model", (args.metric_for_best_model or "").endswith(_FROM_LOGITS), "it needs the logits"),
    ):
        if in_use:
            raise FlashPipeError(f"{name} is set, but FlashPipeSFTTrainer can't honour it: {reason}. Leave it out.")
