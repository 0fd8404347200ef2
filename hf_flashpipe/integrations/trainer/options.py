"""The Trainer's options that a pipeline can't honour."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import TrainingArguments
from transformers.utils import is_bitsandbytes_available

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.layer_kernels.liger import check_liger
from hf_flashpipe.planner.optimizers import OPTIMIZERS

_REASONS = {
    "it is another way to spread the model": ("deepspeed", "fsdp", "parallelism_config"),
    "it replaces the model, which is cut into stages": ("model_init",),
    "bf16 mixed precision is the only change of precision supported": ("fp16", "fp16_full_eval", "bf16_full_eval"),
    "the stages would not all act on it together": ("auto_find_batch_size",),
    "a pipeline always saves a checkpoint on SIGTERM": ("enable_jit_checkpoint",),
    "all stages save into one shared folder": ("save_on_each_node",),
}


def refuse_unsupported_options(args: TrainingArguments, trainer_arguments: Mapping[str, Any]) -> None:
    if args.use_liger_kernel:
        check_liger(args.liger_kernel_config or {}, on_cpu=args.device.type == "cpu")
    if OPTIMIZERS.get(args.optim, OPTIMIZERS["adamw"]).embedding_bytes and not is_bitsandbytes_available():
        raise FlashPipeError("This optim needs bitsandbytes. Run: pip install 'hf_flashpipe[quantization]'")
    in_use = [
        (name, reason)
        for reason, names in _REASONS.items()
        for name in names
        if trainer_arguments.get(name) or getattr(args, name, None)
    ]
    if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        in_use.append(("train_sampling_strategy", "batch_rebalance gives each process other rows"))
    if "lomo" in args.optim or "layerwise" in args.optim:
        in_use.append(("optim", "this one updates weights during the backward, before the step's gradient is whole"))
    if in_use:
        name, reason = in_use[0]
        raise FlashPipeError(f"{name} is set, but FlashPipeTrainer can't honour it: {reason}. Leave it out.")


def refuse_loading_options(model: object, **options: object) -> None:
    for name, value in options.items():
        if value is not None and isinstance(model, nn.Module):
            raise FlashPipeError(
                f"{name} is set, but the model is already loaded. Pass its folder or hub name instead."
            )
