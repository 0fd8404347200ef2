"""A recipe: the model, data, plugin and Trainer settings of one run."""

import dataclasses
import types
import typing
from collections.abc import Sequence
from typing import Any, Self

import torch
from transformers import TrainingArguments

from hf_flashpipe.data.settings import DataSettings
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.liger import liger_can_run
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.pipeline.yaml_files import SWITCHES, as_mapping, parse_yaml, read_mapping
from hf_flashpipe.recipes.lora import LoraSettings
from hf_flashpipe.validation import checked, refuse_unknown_keys

_KEYS = ("model", "data", "lora", "flashpipe", "training", "overwrite")


@dataclasses.dataclass(frozen=True)
class Recipe:
    model: str
    data: DataSettings
    flashpipe: FlashPipePlugin
    training: dict[str, Any]  # building TrainingArguments joins the processes, so that waits until all is checked
    lora: LoraSettings | None
    overwrite: bool
    content: dict[str, Any]  # as it was written

    @classmethod
    def from_file(cls, path: str, overrides: Sequence[str] = ()) -> Self:
        return cls.from_mapping(apply_overrides(read_mapping(path), overrides))

    @classmethod
    def from_mapping(cls, content: dict[str, Any]) -> Self:
        refuse_unknown_keys(content, _KEYS)
        data = _checked_section(content, "data", DataSettings)
        training = _checked_section(content, "training", TrainingArguments)
        for key, value, meaning in (
            ("model", content.get("model"), "a hub name or a folder"),
            ("data.train", data.get("train"), "the file or dataset to train on"),
            ("training.output_dir", training.get("output_dir"), "the folder for the result"),
        ):
            if not value or not isinstance(value, str):
                raise FlashPipeError(f"The recipe gives no text for {key}. Set it to {meaning}.")
        settings = DataSettings(**data)
        if settings.eval is None and (training.get("eval_strategy", "no") != "no" or training.get("eval_on_start")):
            raise FlashPipeError(
                "training asks for evaluation, but data.eval is not set. Name the file to evaluate on."
            )
        section = content.get("flashpipe")
        plugin = FlashPipePlugin.or_default(None) if section is None else FlashPipePlugin.from_section(section)
        lora = None if content.get("lora") is None else LoraSettings.from_section(as_mapping(content["lora"], "lora"))
        overwrite = _checked_value("overwrite", content.get("overwrite", False), bool)
        return cls(content["model"], settings, plugin, training, lora, bool(overwrite), content)

    @property
    def kind(self) -> str:
        """What the result is: "full", "adapter" or "merged"."""
        return "full" if self.lora is None else "merged" if self.lora.merge else "adapter"

    def training_arguments(self) -> TrainingArguments:
        defaults = {
            "logging_steps": 1,
            "save_strategy": "steps" if "save_steps" in self.training else "no",
            "eval_strategy": "steps" if "eval_steps" in self.training and self.data.eval else "no",
            "eval_on_start": self.data.eval is not None and not self.training.get("resume_from_checkpoint"),
            "bf16": self.lora is not None,
            "use_cpu": not torch.cuda.is_available(),
            "dataloader_pin_memory": torch.cuda.is_available(),
            "use_cache": True,  # the Trainer writes this into the saved config
        }
        if not self.training.get("use_cpu", defaults["use_cpu"]):
            defaults["use_liger_kernel"] = liger_can_run(torch.device("cuda"))
        try:
            return TrainingArguments(**{**defaults, **self.training})
        except (ValueError, TypeError) as error:
            raise FlashPipeError(f"The recipe's training section is not valid: {error}") from error


def apply_overrides(content: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Each is like `training.max_steps=4`, with the value in YAML."""
    content = dict(content)
    for override in overrides:
        path, equals, text = override.partition("=")
        if not equals:
            raise FlashPipeError(f"{override!r} is not a setting. Write it as key=value, like training.max_steps=4.")
        *sections, key = path.split(".")
        target = content
        for section in sections:
            target[section] = as_mapping(target.get(section), section)
            target = target[section]
        target[key] = {} if path in SWITCHES and not text.strip() else parse_yaml(text, override)
    return content


def _checked_section(content: dict[str, Any], section: str, schema: type) -> dict[str, Any]:
    values = as_mapping(content.get(section), section)
    annotations: dict[str, object] = {field.name: field.type for field in dataclasses.fields(schema) if field.init}
    if "resume_from_checkpoint" in annotations:
        annotations["resume_from_checkpoint"] = str | bool | None  # true means the latest
    refuse_unknown_keys(values, annotations, section)
    return {key: _checked_value(f"{section}.{key}", value, annotations[key]) for key, value in values.items()}


def _checked_value(key: str, value: object, annotation: object) -> object:
    """Checks plain types only. Richer ones are left to the class that takes them."""
    allowed = typing.get_args(annotation) or (annotation,)
    if value is False and str in allowed and bool not in allowed:
        return "no"  # as in `eval_strategy: no`, which YAML reads as false
    if set(allowed) <= {bool, int, float, str, types.NoneType}:
        checked(annotation, value, key, strict=True)
    return value
