"""What we change in accelerate."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

from accelerate import Accelerator

from hf_flashpipe.patches.wrapping import wrap


def replace_accelerator_class(ours: type) -> None:
    for module in ("accelerate", "accelerate.accelerator", "transformers.trainer"):
        vars(importlib.import_module(module))["Accelerator"] = ours


@functools.cache
def warn_of_stock_accelerators() -> None:
    """FLASHPIPE_CONFIG means nothing to accelerate, so its user would get DDP without knowing."""

    def prepare_model(stock: Callable[..., Any], accelerator: Accelerator, *args: Any, **kwargs: Any) -> Any:
        if not type(accelerator).__module__.startswith("hf_flashpipe."):
            warnings.warn(
                "FLASHPIPE_CONFIG is set, but a stock Trainer or Accelerator doesn't read it, so every process holds "
                "the whole model. Start the script with `flashpipe launch`, or use FlashPipeTrainer in its place.",
                stacklevel=3,
            )
        return stock(accelerator, *args, **kwargs)

    wrap(Accelerator, "prepare_model", prepare_model)
