"""Checks a recipe's `training` section without building `TrainingArguments`, which would join the processes."""

import dataclasses
import enum
import typing
from collections.abc import Mapping
from typing import Annotated, Any

from transformers import TrainingArguments
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations

from hf_flashpipe.data.settings import DataSettings
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.limits import MAX_BATCH_ROWS, require_within
from hf_flashpipe.paths import with_home
from hf_flashpipe.validation import Amount, Count, Mistakes, Rate, Share, Size, one_of, valid_values

_BATCH_KEYS = ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")
_AMOUNTS = ("learning_rate", "weight_decay", "warmup_steps", "max_grad_norm", "adam_epsilon", "eval_delay")
_PATHS = ("output_dir", "resume_from_checkpoint", "accelerator_config")
_NARROWER = {
    **dict.fromkeys(_BATCH_KEYS, Count),
    **dict.fromkeys(_AMOUNTS, Amount),
    **dict.fromkeys(("adam_beta1", "adam_beta2", "label_smoothing_factor"), Share),
    "num_train_epochs": Rate,
    "seed": Size,
    "dataloader_num_workers": Size,
    "resume_from_checkpoint": str | bool | None,  # true means the latest
    "debug": str | list[str],
    "parallelism_config": Any,  # which is refused by name later
}
_FIELDS = {field.name: field for field in dataclasses.fields(TrainingArguments) if field.init}
KEYS = tuple(_FIELDS)


def read_training(section: Mapping[str, Any], mistakes: Mistakes, hints: Mapping[str, str]) -> dict[str, Any]:
    """The valid values."""
    kinds = {name: _NARROWER.get(name) or _kind_of(field) for name, field in _FIELDS.items()}
    meant = {key: _as_meant(key, value) for key, value in section.items()}
    training = valid_values(meant, kinds, "training", mistakes, hints)
    for key in _BATCH_KEYS:
        with mistakes.noted():
            require_within(MAX_BATCH_ROWS, training.get(key, 0), f"training.{key}")
    trackers = training.get("report_to") or []
    for name in [trackers] if isinstance(trackers, str) else trackers:
        with mistakes.noted():
            _require_tracker(name)
    if "push_to_hub" not in section:
        unused = [key for key in training if key.startswith("hub_")]
        mistakes.found += [f"training.{key} is set, but not training.push_to_hub. Set that too." for key in unused]
    return training


def check_against_data(training: Mapping[str, Any], data: DataSettings, mistakes: Mistakes) -> None:
    evaluates = training.get("eval_strategy", "no") != "no" or training.get("eval_on_start")
    has_epochs = training.get("max_steps", -1) <= 0 or "num_train_epochs" in training
    cases = {
        "training asks for evaluation, but data.eval is not set. Name the file to evaluate on.": (
            evaluates and not data.has_eval
        ),
        "data.streaming is set, so there are no epochs. Set training.max_steps in their place.": (
            data.streaming and has_epochs
        ),
        "A stream has one reader. Set training.dataloader_num_workers to 1, or leave it out.": (
            data.streaming and training.get("dataloader_num_workers", 0) > 1
        ),
        "A stream comes in its own order. Leave training.train_sampling_strategy out.": (
            data.streaming and training.get("train_sampling_strategy", "random") != "random"
        ),
    }
    mistakes.found += [message for message, applies in cases.items() if applies]


def _kind_of(field: dataclasses.Field[Any]) -> Any:
    for member in typing.get_args(field.type):
        if isinstance(member, type) and issubclass(member, enum.Enum):
            return Annotated[object, one_of(*(choice.value for choice in member))]
    if field.type is str and (choices := field.metadata.get("choices")):
        return Annotated[object, one_of(*choices)]
    return field.type


def _as_meant(key: str, value: object) -> object:
    """YAML reads `no` as false."""
    if key == "report_to" and value in (False, None, "no", [False], ["no"]):
        return "none"
    if key in _PATHS and isinstance(value, str):
        return with_home(value)
    return "no" if value is False and str(key).endswith("_strategy") else value


def _require_tracker(name: str) -> None:
    if name in ("none", "all"):
        return
    if name not in INTEGRATION_TO_CALLBACK:
        raise FlashPipeError(f"training.report_to has {name!r}. Use none, or: {', '.join(INTEGRATION_TO_CALLBACK)}.")
    if name not in get_available_reporting_integrations():
        raise FlashPipeError(f"training.report_to has {name}, which is not installed or set up. Do that, or use none.")
