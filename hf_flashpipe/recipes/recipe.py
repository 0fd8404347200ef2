"""A recipe: the model, data, plugin and Trainer settings of one run."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self, get_type_hints

import torch
from pydantic import Field
from transformers import TrainingArguments

from hf_flashpipe.data.corpus import Corpus, load_corpus
from hf_flashpipe.data.lengths import Context
from hf_flashpipe.data.pictures.processor import PictureProcessor
from hf_flashpipe.data.settings import DataSettings
from hf_flashpipe.data.tokenizer import TOKENIZER_CONFIG, load_tokenizer
from hf_flashpipe.distributed.gpus import cards_have_bfloat16
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.layer_kernels.liger import TESTED_TYPES, liger_can_run
from hf_flashpipe.models.objectives.preferences import DPO, KTO
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.models.weights.quantization import bitsandbytes_config
from hf_flashpipe.paths import with_home
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.pipeline.yaml_files import SWITCHES, as_mapping, parse_yaml, read_mapping
from hf_flashpipe.recipes import lora as lora_section
from hf_flashpipe.recipes import training_section
from hf_flashpipe.recipes.answers import Prompt
from hf_flashpipe.recipes.lora import LoraSettings
from hf_flashpipe.recipes.objective import read_objective
from hf_flashpipe.schedules.catalogue import DEFAULT_SCHEDULE, SCHEDULES
from hf_flashpipe.validation import Amount, Count, Mistakes, must_be, valid_values

_NEW_TOKENS = 64
_Section = Annotated[dict[Any, Any] | None, must_be("`key: value` pairs")]
_NameOrSection = Annotated[str | dict[Any, Any] | None, must_be("a name, or `key: value` pairs")]
_Text = Annotated[str, Field(min_length=1)]
_KINDS = {
    "model": str | None,
    "trust_remote_code": bool,
    "quantization": _NameOrSection,
    "router_aux_loss_coef": Annotated[Amount | None, must_be("a number, 0 or more")],
    **dict.fromkeys(("data", "lora", "flashpipe", "training"), _Section),
    "overwrite": bool,
    "objective": _NameOrSection,
    "train_tower": bool,
    "prompts": Annotated[
        list[_Text | dict[Any, Any]] | None, must_be("a list of texts, or of {text: ..., images: [...]}")
    ],
    "max_new_tokens": Count,
}
_DATA_KINDS = get_type_hints(DataSettings, include_extras=True)
_REQUIRED = {
    "model": "a hub name or a folder",
    "data.train": "the file or dataset to train on",
    "training.output_dir": "the folder for the result",
}
# What a key that stands in the wrong section, or comes from another program, is called here.
_HINTS = {
    **{key: f"training.{key}" for key in training_section.KEYS},
    **{key: f"data.{key}" for key in _DATA_KINDS if key != "seed"},
    **{field.name: f"flashpipe.{field.name}" for field in dataclasses.fields(FlashPipePlugin)},
    **{key: f"lora.{key}" for key in lora_section.KINDS},
    **{key: key for key in _KINDS},
    **dict.fromkeys(("lora_r", "lora_rank", "rank"), "lora.r"),
    **dict.fromkeys(("lora_target", "lora_target_modules"), "lora.target_modules"),
    **dict.fromkeys(("max_seq_length", "max_seq_len", "sequence_len", "cutoff_len"), "data.max_length"),
    **dict.fromkeys(("base_model", "model_name", "model_name_or_path"), "model"),
    **dict.fromkeys(("batch_size", "micro_batch_size"), "training.per_device_train_batch_size"),
    **dict.fromkeys(("epochs", "num_epochs"), "training.num_train_epochs"),
    "alpha": "lora.lora_alpha",
    "dropout": "lora.lora_dropout",
    "lr": "training.learning_rate",
    "warmup_ratio": "training.warmup_steps",
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    model: str
    data: DataSettings
    flashpipe: FlashPipePlugin
    training: dict[str, Any]  # building TrainingArguments joins the processes, so that waits until all is checked
    lora: LoraSettings | None
    content: dict[str, Any]  # as it was written
    overwrite: bool = False
    quantization: str | dict[str, Any] | None = None  # a type's name, or BitsAndBytesConfig's fields
    trust_remote_code: bool = False
    router_aux_loss_coef: float | None = None
    objective: DPO | KTO | None = None  # None is supervised fine-tuning
    disable_dropout: bool = True  # with an objective
    train_tower: bool = False  # and the projector, or their adapters
    prompts: Sequence[Prompt] = ()  # whose answers are shown
    max_new_tokens: int = _NEW_TOKENS

    @classmethod
    def from_file(cls, path: str, overrides: Sequence[str] = ()) -> Self:
        return cls.from_mapping(apply_overrides(read_mapping(path), overrides))

    @classmethod
    def from_mapping(cls, content: dict[str, Any]) -> Self:
        """Raises one error for all of its mistakes."""
        with Mistakes() as mistakes:
            given = valid_values(content, _KINDS, "", mistakes, _HINTS)
            given = {key: value for key, value in given.items() if value is not None}
            mistakes.found += _missing(content) + _without_use(content)
            training = training_section.read_training(given.pop("training", {}), mistakes, _HINTS)
            data = valid_values(given.pop("data", {}), _DATA_KINDS, "data", mistakes, _HINTS)
            with mistakes.noted():
                given["objective"], given["disable_dropout"] = read_objective(given.pop("objective", None))
            with mistakes.noted():
                given["data"] = _read_data(data, training, mistakes)
                if "objective" in given:
                    given["data"] = given["data"].for_objective(_name_of(given["objective"]))
            with mistakes.noted():
                given["flashpipe"] = _read_plugin(given.get("flashpipe"))
            with mistakes.noted():
                given["lora"] = LoraSettings.from_section(given["lora"], _HINTS) if "lora" in given else None
            with mistakes.noted():
                given["prompts"] = list(itertools.starmap(Prompt.read, enumerate(given.get("prompts", ()))))
            with mistakes.noted():
                if "quantization" in given:
                    bitsandbytes_config(given["quantization"], torch.float32)
        return cls(with_home(given.pop("model")), training=training, content=content, **given)

    def loading_options(self, bf16: bool = False) -> dict[str, Any]:
        """`from_pretrained`'s keywords."""
        dtype = getattr(torch, self.flashpipe.dtype or ("bfloat16" if self.lora and bf16 else "float32"))
        quantization = None if self.quantization is None else bitsandbytes_config(self.quantization, dtype)
        return {"dtype": dtype, "quantization_config": quantization, "trust_remote_code": self.trust_remote_code}

    def load_data(self, pretrained: Pretrained) -> tuple[Corpus, Any]:
        """And the tokenizer, for whose tokens `pretrained` is resized. An adapter may bring its own."""
        adapter = self.lora.adapter if self.lora else None
        owner = adapter.name if adapter and adapter.find(TOKENIZER_CONFIG) else self.model
        tokenizer = load_tokenizer(owner, self.trust_remote_code)
        if adapter:
            adapter.fitted_to(pretrained)
        processor = PictureProcessor.of(pretrained, owner, tokenizer, self.data.image_options)
        corpus = load_corpus(self.data, tokenizer, pretrained.vocabulary, Context.of(pretrained.config), processor)
        if self.train_tower and not corpus.parts["train"].has_pictures:
            raise FlashPipeError("train_tower is set, but the data shows this model no picture. Leave it out.")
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
            "hub_private_repo": True,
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


def _read_data(values: dict[str, Any], training: Mapping[str, Any], mistakes: Mistakes) -> DataSettings:
    values["train"] = values.get("train") or "unnamed"  # that is noted, and must not hide other mistakes
    training_section.check_against_data(training, data := DataSettings(**values), mistakes)
    return data


def _read_plugin(section: dict[str, Any] | None) -> FlashPipePlugin:
    return FlashPipePlugin.or_default(None) if section is None else FlashPipePlugin.from_section(section, _HINTS)


def _without_use(content: Mapping[str, Any]) -> list[str]:
    found = []
    if content.get("quantization") is not None and content.get("lora") is None:
        found.append("quantization is set, but quantized weights can't be trained. Add a lora section.")
    if "max_new_tokens" in content and not content.get("prompts"):
        found.append("max_new_tokens is set, but there are no prompts to answer. List some, or leave it out.")
    return found


def _missing(content: Mapping[str, Any]) -> list[str]:
    found = []
    for path, meaning in _REQUIRED.items():
        section, _, key = path.rpartition(".")
        values = content.get(section) or {} if section else content
        if isinstance(values, Mapping) and values.get(key) in (None, "", []):
            found.append(f"The recipe gives no text for {path}. Set it to {meaning}.")
    return found
