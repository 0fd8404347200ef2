"""What TRL's trainers share: they are built on a stage, and their own loss is left unused."""

import copy
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import nn
from transformers import TrainingArguments

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.setup import prepare_launch, step_workload, trainer_cutter
from hf_flashpipe.integrations.trainer.options import refuse_loading_options, refuse_unsupported_options
from hf_flashpipe.integrations.trainer.trainer import FlashPipeTrainer
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.pipeline.plugin import FlashPipePlugin


class UnderTRL(FlashPipeTrainer):
    """What a trainer of TRL's calls as its parent, once the model has its adapters and the data is tokenised."""

    def __init__(self, model: nn.Module, **keywords: Any) -> None:
        super().__init__(model, flashpipe=self.cutter, **keywords)
        self._pipeline_forward = self.pipeline.model.forward

    def _build(
        self,
        init: Callable[..., None],
        given: dict[str, Any],
        plugin: FlashPipePlugin | None,
        *,
        rows_per_item: int = 1,
        loads_whole: bool = False,
        **for_trl: Any,
    ) -> None:
        """`given` are the arguments of `init`. `for_trl` are settings that it alone is to see."""
        model, args = given["model"], given["args"]
        checkpointing = args.gradient_checkpointing_kwargs or {}
        self._refuse(
            ("activation_offloading", getattr(args, "activation_offloading", False), "use flashpipe.recompute instead"),
            ("gradient_checkpointing_kwargs['selective']", checkpointing.get("selective"), "use flashpipe.recompute"),
            ("peft_config", getattr(given.get("peft_config"), "is_prompt_learning", False), "it adds virtual tokens"),
        )
        refuse_unsupported_options(args, given)
        refuse_loading_options(model, quantization_config=given.get("quantization_config"))
        self.cutter = trainer_cutter(prepare_launch(FlashPipePlugin.or_default(plugin), use_cpu=args.use_cpu), args)
        if (length := getattr(args, "max_length", None)) and (rows_per_item > 1 or not isinstance(model, nn.Module)):
            self.cutter.workload = step_workload(args, length, rows_per_item=rows_per_item)  # before it is tokenised
        if not isinstance(model, nn.Module):
            given["model"] = os.fspath(model) if loads_whole else self._load_own_part(os.fspath(model), args, given)
            for_trl |= {} if loads_whole else {"model_init_kwargs": None}  # or TRL would warn that they are ignored
        if changed := {name: vars(args).get(name) for name, value in for_trl.items() if vars(args).get(name) != value}:
            given["args"] = copy.copy(args)
            vars(given["args"]).update(for_trl)
        init(**given)
        vars(self.args).update(changed)
        # TRL has wrapped it for a loss of its own, and that wrapper drops router_aux_loss_coef.
        vars(self.pipeline.model)["forward"] = self._pipeline_forward

    def _load_own_part(self, name: str, args: TrainingArguments, given: dict[str, Any]) -> nn.Module:
        loading = dict(vars(args).get("model_init_kwargs") or {})
        quantization = given.pop("quantization_config", None)
        if quantization is not None and loading.setdefault("quantization_config", quantization) is not quantization:
            raise FlashPipeError("quantization_config is in model_init_kwargs too. Give it once.")
        if getattr(args, "trust_remote_code", False):
            loading.setdefault("trust_remote_code", True)
        return without_adapters(self.cutter.load(name, given.get("peft_config"), **loading).model)

    def _refuse(self, *cases: Iterable[Any]) -> None:
        """Each is a setting's name, whether it is in use, and why it can't be."""
        for name, in_use, reason in cases:
            if in_use:
                raise FlashPipeError(
                    f"{name} is set, but {type(self).__name__} can't honour it: {reason}. Leave it out."
                )


def short_name(model: Any) -> str:
    return Path(model.config.name_or_path if hasattr(model, "config") else model).name
