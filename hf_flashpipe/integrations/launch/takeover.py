"""Puts our classes and functions under the names that a script imports."""

import datetime
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from accelerate import PartialState
from torch import nn
from transformers import GenerationMixin, Seq2SeqTrainer, Trainer

from hf_flashpipe.distributed.watchdog import destroy_group_at_exit
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.accelerate.script import ScriptAccelerator
from hf_flashpipe.integrations.launch.loading import from_pretrained, load_weights
from hf_flashpipe.integrations.setup import prepare_launch
from hf_flashpipe.integrations.trainer.trainer import FlashPipeTrainer
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.patches import accelerate, peft, transformers, trl
from hf_flashpipe.patches.torch import (
    around_clipping,
    around_ddp,
    around_unscaling,
    keep_process_group,
    on_each_new_optimizer,
)
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.pipeline.whole.generation import generate
from hf_flashpipe.pipeline.whole.model import WholeModel
from hf_flashpipe.pipeline.whole.saving import save_pretrained
from hf_flashpipe.pipeline.whole.updates import clip_grad_norm_, take_over_optimizer, unscale_gradients
from hf_flashpipe.pipeline.whole.wrapper import PipelineParallel, is_for_a_pipeline, prepare

# The script can no longer set its own. Ranks that die or stop are the watchdog's to find.
_LONGEST_WAIT = datetime.timedelta(days=1)


class _Trainer(FlashPipeTrainer):
    def __new__(cls, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        """A model that doesn't generate, such as a classifier, has no single pass, and takes the stock Trainer."""
        if (
            cls is _Trainer
            and isinstance(model, nn.Module)
            and not isinstance(without_adapters(model), GenerationMixin)
        ):
            return Trainer(model, *args, **kwargs)
        return super().__new__(cls)


class _Seq2SeqTrainer(Seq2SeqTrainer, _Trainer):
    pass


def take_over(plugin: FlashPipePlugin) -> None:
    """Collective, and for the rest of the process."""
    settings = prepare_launch(plugin, use_cpu=False)
    if not settings.schedule.flushes:
        raise FlashPipeError(
            f"flashpipe.schedule is {settings.schedule.name}, which trains on stale weights, so the script would not "
            "mean what it does under DDP. Use 1f1b, or write the script for FlashPipeTrainer."
        )
    state = PartialState(cpu=not torch.cuda.is_available(), timeout=_LONGEST_WAIT)
    WholeModel.launch_cutter = Cutter(settings, state.device, "no", batch_per_process=True)

    transformers.around_loading(from_pretrained, load_weights)
    transformers.around_saving(save_pretrained)
    transformers.around_generation(generate)
    peft.around_saving(save_pretrained)
    on_each_new_optimizer(take_over_optimizer)
    around_clipping(clip_grad_norm_)
    around_unscaling(unscale_gradients)
    around_ddp(_wrap_for_a_pipeline)
    keep_process_group(destroy_group_at_exit)

    if importlib.util.find_spec("trl"):
        _replace_trl_trainers()  # first, as TRL's classes must be built on the stock Trainer
    transformers.replace_trainer_class("Trainer", _Trainer, "trainer")
    transformers.replace_trainer_class("Seq2SeqTrainer", _Seq2SeqTrainer, "trainer_seq2seq")
    accelerate.replace_accelerator_class(ScriptAccelerator)


def _replace_trl_trainers() -> None:
    from hf_flashpipe.integrations.trl.dpo import FlashPipeDPOTrainer
    from hf_flashpipe.integrations.trl.sft import FlashPipeSFTTrainer

    trl.replace_trainer_class("SFTTrainer", FlashPipeSFTTrainer, "sft_trainer")
    trl.replace_trainer_class("DPOTrainer", FlashPipeDPOTrainer, "dpo_trainer")


def _wrap_for_a_pipeline(
    stock: Callable[..., None], wrapper: Any, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    """DDP's other arguments say how to average gradients over copies of a model, which a pipeline doesn't have."""
    if not is_for_a_pipeline(module):
        stock(wrapper, module, *args, **kwargs)
        return
    prepare(module, WholeModel.launch_cutter, trains=True)
    wrapper.__class__ = PipelineParallel
    PipelineParallel.__init__(wrapper, module)
