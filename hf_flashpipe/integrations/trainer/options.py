"""The Trainer's options that a pipeline can't honour."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel, TrainingArguments
from transformers.utils import is_bitsandbytes_available

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.exactness.check import find_family
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.layer_kernels.liger import check_liger
from hf_flashpipe.planner.optimizers import OPTIMIZERS
from hf_flashpipe.schedules.catalogue import Schedule

Case = tuple[str, object, str]  # a setting's name, whether it is in use, and why it can't be

_REASONS = {
    "it is another way to spread the model": ("deepspeed", "fsdp", "parallelism_config"),
    "it replaces the model, which is cut into stages": ("model_init",),
    "it would cast the weights, where mixed precision is enough": ("fp16_full_eval", "bf16_full_eval"),
    "the stages would not all act on it together": ("auto_find_batch_size",),
    "a pipeline always saves a checkpoint on SIGTERM": ("enable_jit_checkpoint",),
    "all stages save into one shared folder": ("save_on_each_node",),
}


def refuse_unsupported_options(
    args: TrainingArguments,
    trainer_arguments: Mapping[str, Any],
    further: Iterable[Case] = (),
    schedule: Schedule | None = None,
) -> None:
    """With all the causes in one message."""
    cases = [
        (name, trainer_arguments.get(name) or getattr(args, name, None), reason)
        for reason, names in _REASONS.items()
        for name in names
    ]
    rebalances = getattr(args, "train_sampling_strategy", None) == "batch_rebalance"
    updates_early = "lomo" in args.optim or "layerwise" in args.optim
    cases += [
        ("train_sampling_strategy", rebalances, "batch_rebalance gives each process other rows"),
        ("optim", updates_early, "this one updates weights during the backward, before the step's gradient is whole"),
        ("fp16", args.fp16 and schedule and not schedule.flushes, "one loss scale needs a schedule with a flush"),
        *further,
    ]
    causes = [f"{name} is set, but a pipeline can't honour it: {why}. Leave it out." for name, on, why in cases if on]
    if OPTIMIZERS.get(args.optim, OPTIMIZERS["adamw"]).embedding_bytes and not is_bitsandbytes_available():
        causes.append("This optim needs bitsandbytes. Run: pip install 'hf_flashpipe[quantization]'")
    for check in (_check_liger, _check_model):
        try:
            check(args, trainer_arguments)
        except FlashPipeError as error:
            causes.append(str(error))
    if causes:
        raise FlashPipeError("\n".join(causes))


def loading_options(model: object, **options: object) -> list[Case]:
    reason = "the model is already loaded, and not given by its folder or hub name"
    return [(name, value is not None and isinstance(model, nn.Module), reason) for name, value in options.items()]


def _check_liger(args: TrainingArguments, _: Mapping[str, Any]) -> None:
    if args.use_liger_kernel:
        check_liger(args.liger_kernel_config or {}, on_cpu=args.device.type == "cpu")


def _check_model(_: TrainingArguments, trainer_arguments: Mapping[str, Any]) -> None:
    model = without_adapters(trainer_arguments.get("model"))  # type: ignore[arg-type]
    if isinstance(model, PreTrainedModel) and "flashpipe_family" not in vars(model):
        find_family(type(model), model.config)
