"""FlashAttention in Triton and pipeline parallelism for HuggingFace models.

Importing the package registers `attn_implementation="flashpipe"`.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.attention import flash_attention
from hf_flashpipe.models.attention import register_attention

if TYPE_CHECKING:
    from hf_flashpipe.pipeline.plugin import FlashPipePlugin
    from hf_flashpipe.training.accelerator import FlashPipeAccelerator
    from hf_flashpipe.training.trainer import FlashPipeTrainer
    from hf_flashpipe.trl_trainers.dpo import FlashPipeDPOTrainer as FlashPipeDPOTrainer
    from hf_flashpipe.trl_trainers.sft import FlashPipeSFTTrainer as FlashPipeSFTTrainer

__all__ = ["FlashPipeAccelerator", "FlashPipeError", "FlashPipePlugin", "FlashPipeTrainer", "flash_attention"]

# Imported on first use, so that those who want only the attention don't load the training stack.
_TRAINING_MODULES = {
    "FlashPipeAccelerator": "training.accelerator",
    "FlashPipePlugin": "pipeline.plugin",
    "FlashPipeTrainer": "training.trainer",
    # Not in __all__, as TRL is optional.
    "FlashPipeDPOTrainer": "trl_trainers.dpo",
    "FlashPipeSFTTrainer": "trl_trainers.sft",
}


def __getattr__(name: str) -> Any:
    if name not in _TRAINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"hf_flashpipe.{_TRAINING_MODULES[name]}"), name)


register_attention()
if os.environ.get("FLASHPIPE_CONFIG"):
    from hf_flashpipe.training.accelerate_private import warn_of_stock_accelerators

    warn_of_stock_accelerators()
