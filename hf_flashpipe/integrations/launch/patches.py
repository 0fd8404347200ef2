"""Puts our classes under the names that a script imports."""

import datetime
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NoReturn

import accelerate
import accelerate.data_loader
import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from torch.distributed import destroy_process_group

from hf_flashpipe.distributed.errands import serve_errands
from hf_flashpipe.distributed.watchdog import destroy_group_at_exit
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.accelerate.script import ScriptAccelerator
from hf_flashpipe.integrations.launch.loading import StageLoader
from hf_flashpipe.integrations.setup import prepare_launch
from hf_flashpipe.integrations.trainer.trainer import FlashPipeTrainer
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.plugin import FlashPipePlugin

# The script can no longer set its own. Ranks that die or stop are the watchdog's to find.
_LONGEST_WAIT = datetime.timedelta(days=1)


def take_over(plugin: FlashPipePlugin) -> None:
    """Collective, and for the rest of the process."""
    FlashPipePlugin.of_the_script = plugin
    settings = prepare_launch(plugin, use_cpu=False)
    if not settings.schedule.flushes:
        raise FlashPipeError(
            f"flashpipe.schedule is {settings.schedule.name}, which trains on stale weights, so the script would not "
            "mean what it does under DDP. Use 1f1b, or write the script for FlashPipeTrainer."
        )
    state = PartialState(cpu=not torch.cuda.is_available(), timeout=_LONGEST_WAIT)
    StageLoader(Cutter(settings, state.device, "no")).install()

    if importlib.util.find_spec("trl"):
        _replace_trl_trainers()  # first, as TRL's classes must be built on the stock Trainer
    importlib.import_module("transformers.trainer_seq2seq")  # the same
    _replace(FlashPipeTrainer, "Trainer", "transformers", "transformers.trainer")
    _replace(ScriptAccelerator, "Accelerator", "accelerate", "accelerate.accelerator")
    Accelerator.prepare_model = _refuse_stock_accelerator

    # Where the others wait for a first rank that may be saving alone.
    accelerate.data_loader.synchronize_rng_states = _after_errands(accelerate.data_loader.synchronize_rng_states)
    dist.barrier = _after_errands(dist.barrier)
    dist.destroy_process_group = _destroy_world_at_exit


def _replace_trl_trainers() -> None:
    from hf_flashpipe.integrations.trl.dpo import FlashPipeDPOTrainer
    from hf_flashpipe.integrations.trl.sft import FlashPipeSFTTrainer

    _replace(FlashPipeSFTTrainer, "SFTTrainer", "trl", "trl.trainer", "trl.trainer.sft_trainer")
    _replace(FlashPipeDPOTrainer, "DPOTrainer", "trl", "trl.trainer", "trl.trainer.dpo_trainer")


def _replace(ours: type, name: str, *modules: str) -> None:
    for module in modules:
        setattr(importlib.import_module(module), name, ours)


def _refuse_stock_accelerator(*_: Any, **__: Any) -> NoReturn:
    raise FlashPipeError(
        "This trainer prepares its model for DDP. On a pipeline, a script may use Trainer, SFTTrainer, DPOTrainer, "
        "its own subclasses of those, or Accelerator."
    )


def _destroy_world_at_exit(group: dist.ProcessGroup | None = None) -> None:
    if group in (None, dist.group.WORLD):
        destroy_group_at_exit()
    else:
        destroy_process_group(group)


def _after_errands(collective: Callable[..., Any]) -> Any:
    @functools.wraps(collective)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not any(
            isinstance(value, dist.ProcessGroup) and value is not dist.group.WORLD
            for value in (*args, *kwargs.values())
        ):
            serve_errands()
        return collective(*args, **kwargs)

    return run
