"""A recipe: the model, data, plugin and Trainer settings of one run."""

import dataclasses
import types
import typing
from collections.abc import Sequence
from typing import Annotated, Any, Self

import torch
from pydantic import Field
from transformers import TrainingArguments

from hf_flashpipe.data.corpus import Corpus, load_corpus
from hf_flashpipe.data.settings import DataSettings
from hf_flashpipe.data.tokenizer import TOKENIZER_CONFIG, load_tokenizer
from hf_flashpipe.distributed.gpus import cards_have_bfloat16
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.limits import MAX_BATCH_ROWS, require_within
from hf_flashpipe.models.liger import TESTED_TYPES, liger_can_run
from hf_flashpipe.objectives.preferences import DPO, KTO
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.pipeline.yaml_files import SWITCHES, as_mapping, parse_yaml, read_mapping
from hf_flashpipe.recipes.lora import LoraSettings
from hf_flashpipe.recipes.objective import read_objective
from hf_flashpipe.schedules.catalogue import DEFAULT_SCHEDULE, SCHEDULES
from hf_flashpipe.validation import Amount, Count, checked, must_be, refuse_unknown_keys
from hf_flashpipe.weights.loading import Pretrained
from hf_flashpipe.weights.quantization import four_bit_config

_NEW_TOKENS = 64
_Prompts = Annotated[list[Annotated[str, Field(strict=True, min_length=1)]], must_be("a list of texts")]
_KEYS = (
    *("model", "trust_remote_code", "quantization", "router_aux_loss_coef"),
    *("data", "lora", "flashpipe", "training", "overwrite"),
    *("objective", "prompts", "max_new_tokens"),
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    model: str
    data: DataSettings
    flashpipe: FlashPipePlugin
    training: dict[str, Any]  # building TrainingArguments joins the processes, so that waits until all is checked
    lora: LoraSettings | None
    overwrite: bool
    content: dict[str, Any]  # as it was written
    quantization: str | dict[str, Any] | None = None  # a type's name, or BitsAndBytesConfig's fields
    trust_remote_code: bool = False
    router_aux_loss_coef: float | None = None
    objective: DPO | KTO | None = None  # None is supervised fine-tuning
    prompts: Sequence[str] = ()  # whose answers are shown
    max_new_tokens: int = _NEW_TOKENS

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
            ("data.train", data.get("train") and str(data["train"]), "the file or dataset to train on"),
            ("training.output_dir", training.get("output_dir"), "the folder for the result"),
        ):
            if not value or not isinstance(value, str):
                raise FlashPipeError(f"The recipe gives no text for {key}. Set it to {meaning}.")
        objective = read_objective(content.get("objective"))
        settings = DataSettings(**data).for_objective(_name_of(objective))
        if not settings.has_eval and (training.get("eval_strategy", "no") != "no" or training.get("eval_on_start")):
            raise FlashPipeError(
                "training asks for evaluation, but data.eval is not set. Name the file to evaluate on."
            )
        for key in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
            require_within(MAX_BATCH_ROWS, training.get(key) or 0, f"training.{key}")
        if settings.streaming:
            _check_for_a_stream(training)
        section = content.get("flashpipe")
        plugin = FlashPipePlugin.or_default(None) if section is None else FlashPipePlugin.from_section(section)
        lora = None if content.get("lora") is None else LoraSettings.from_section(as_mapping(content["lora"], "lora"))
        overwrite = _checked_value("overwrite", content.get("overwrite", False), bool)
        if (quantization := content.get("quantization")) is not None:
            quantization = quantization if isinstance(quantization, str) else as_mapping(quantization, "quantization")
            four_bit_config(quantization, torch.float32)
            if lora is None:
                raise FlashPipeError("quantization is set, but 4-bit weights can't be trained. Add a lora section.")
        trusts = checked(bool, content.get("trust_remote_code", False), "trust_remote_code", strict=True)
        coefficient = content.get("router_aux_loss_coef")
        coefficient = None if coefficient is None else checked(Amount, coefficient, "router_aux_loss_coef")
        of_the_model = quantization, trusts, coefficient
        prompts = checked(_Prompts, content.get("prompts") or [], "prompts")
        new_tokens = checked(Count, content.get("max_new_tokens", _NEW_TOKENS), "max_new_tokens")
        if "max_new_tokens" in content and not prompts:
            raise FlashPipeError(
                "max_new_tokens is set, but there are no prompts to answer. List some, or leave it out."
            )
        of_the_run = objective, prompts, new_tokens
        return cls(
            content["model"], settings, plugin, training, lora, bool(overwrite), content, *of_the_model, *of_the_run
        )

    def loading_options(self, bf16: bool = False) -> dict[str, Any]:
        """`from_pretrained`'s keywords."""
        dtype = getattr(torch, self.flashpipe.dtype or ("bfloat16" if self.lora and bf16 else "float32"))
        quantization = None if self.quantization is None else four_bit_config(self.quantization, dtype)
        return {"dtype": dtype, "quantization_config": quantization, "trust_remote_code": self.trust_remote_code}

    def load_data(self, pretrained: Pretrained) -> tuple[Corpus, Any]:
        """And the tokenizer, for whose tokens `pretrained` is resized. An adapter may bring its own."""
        adapter = self.lora.adapter if self.lora else None
        owner = adapter.name if adapter and adapter.has(TOKENIZER_CONFIG) else self.model
        tokenizer = load_tokenizer(owner, self.trust_remote_code)
        pretrained.resize(adapter.vocabulary(pretrained.family) if adapter else None)
        corpus = load_corpus(self.data, tokenizer, pretrained.vocabulary)
        if adapter and corpus.encoder.vocabulary > pretrained.vocabulary:
            raise FlashPipeError(
                f"data.added_tokens has tokens that {adapter.name} has no rows for. Merge it with `flashpipe merge`, "
                "and train a new adapter on that."
            )
        pretrained.resize(corpus.encoder.vocabulary)
        return corpus, tokenizer

    @property
    def tied_weight(self) -> str | None:
        """A recipe runs no code of the user's, which might look for the embedding's gradient on the first stage."""
        flushes = SCHEDULES.get(self.flashpipe.schedule, DEFAULT_SCHEDULE).flushes
        return self.flashpipe.tied_weight or ("last" if flushes else None)

    @property
    def objective_name(self) -> str:
        return _name_of(self.objective)

    @property
    def rows_per_item(self) -> int:
        return 2 if isinstance(self.objective, DPO) else 1

    @property
    def kind(self) -> str:
        """What the result is: "full", "adapter" or "merged"."""
        return "full" if self.lora is None else "merged" if self.lora.merge else "adapter"

    def training_arguments(self, model_type: str = TESTED_TYPES[0]) -> TrainingArguments:
        defaults = {
            "logging_steps": 1,
            "save_strategy": "steps" if "save_steps" in self.training else "no",
            "eval_strategy": "steps" if "eval_steps" in self.training and self.data.has_eval else "no",
            "eval_on_start": self.data.has_eval and not self.training.get("resume_from_checkpoint"),
            "bf16": self.lora is not None,
            "use_cpu": not torch.cuda.is_available(),
            "dataloader_pin_memory": torch.cuda.is_available(),
            "remove_unused_columns": self.objective is None,
            "use_cache": True,  # the Trainer writes this into the saved config
        }
        if not self.training.get("use_cpu", defaults["use_cpu"]):
            defaults["bf16"] = cards_have_bfloat16() and not self.training.get("fp16")
            defaults["use_liger_kernel"] = liger_can_run(torch.device("cuda")) and model_type in TESTED_TYPES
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


def _name_of(objective: DPO | KTO | None) -> str:
    return "sft" if objective is None else type(objective).__name__.lower()


def _check_for_a_stream(training: dict[str, Any]) -> None:
    if training.get("max_steps", -1) <= 0 or "num_train_epochs" in training:
        raise FlashPipeError("data.streaming is set, so there are no epochs. Set training.max_steps in their place.")
    if training.get("dataloader_num_workers", 0) > 1:
        raise FlashPipeError("A stream has one reader. Set training.dataloader_num_workers to 1, or leave it out.")
    if training.get("train_sampling_strategy", "random") != "random":
        raise FlashPipeError("A stream comes in its own order. Leave training.train_sampling_strategy out.")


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
