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
    from hf_flashpipe.integrations.accelerate.accelerator import FlashPipeAccelerator
    from hf_flashpipe.integrations.trainer.trainer import FlashPipeTrainer
    from hf_flashpipe.integrations.trl.dpo import FlashPipeDPOTrainer as FlashPipeDPOTrainer
    from hf_flashpipe.integrations.trl.sft import FlashPipeSFTTrainer as FlashPipeSFTTrainer
    from hf_flashpipe.pipeline.plugin import FlashPipePlugin

__all__ = ["FlashPipeAccelerator", "FlashPipeError", "FlashPipePlugin", "FlashPipeTrainer", "flash_attention"]

# Imported on first use, so that those who want only the attention don't load the training stack.
_TRAINING_MODULES = {
    "FlashPipeAccelerator": "integrations.accelerate.accelerator",
    "FlashPipePlugin": "pipeline.plugin",
    "FlashPipeTrainer": "integrations.trainer.trainer",
    # Not in __all__, as TRL is optional.
    "FlashPipeDPOTrainer": "integrations.trl.dpo",
    "FlashPipeSFTTrainer": "integrations.trl.sft",
}


def __getattr__(name: str) -> Any:
    if name not in _TRAINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if importlib.import_module("hf_flashpipe.integrations.setup").launch_cutter() is not None:
        raise FlashPipeError(
            f"{name} is one of flashpipe's own classes, which take a batch per pipeline. Start this script with "
            "accelerate launch, and not with flashpipe launch."
        )
    return getattr(importlib.import_module(f"hf_flashpipe.{_TRAINING_MODULES[name]}"), name)


register_attention()
if os.environ.get("FLASHPIPE_CONFIG"):
    from hf_flashpipe.patches.accelerate import warn_of_stock_accelerators

    warn_of_stock_accelerators()
