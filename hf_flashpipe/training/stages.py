"""Loads this rank's stage ahead of a Trainer, for those who must add adapters or choose a dtype first."""

import os
from typing import Any

from accelerate import PartialState
from transformers import TrainingArguments

from hf_flashpipe.models.adapters import add_adapters
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.training.cutter import Cutter
from hf_flashpipe.training.plugin import FlashPipePlugin
from hf_flashpipe.training.processes import prepare_launch


def join_processes(args: TrainingArguments, plugin: FlashPipePlugin) -> None:
    prepare_launch(plugin, use_cpu=args.use_cpu)
    PartialState(cpu=args.device.type == "cpu")  # `args` shares this state, which the line above may have reset


def load_stage(
    name: str | os.PathLike[str],
    args: TrainingArguments,
    plugin: FlashPipePlugin,
    workload: Workload | None,
    peft_config: Any = None,
    **options: Any,
) -> Any:
    """Collective. `options` are `from_pretrained`'s keywords."""
    model = Cutter.for_trainer(plugin, args, workload).load(name, peft_config, **options).model
    return model if peft_config is None else add_adapters(model, peft_config, args.seed)
