"""Gathers what a recipe's model card tells."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from hf_flashpipe.data.corpus import Corpus
from hf_flashpipe.data.files.source import Source
from hf_flashpipe.data.preview import describe_share
from hf_flashpipe.data.stream import Stream
from hf_flashpipe.integrations.trainer.trainer import FlashPipeTrainer
from hf_flashpipe.models.experts.four_bits import EXPERTS, has_4_bit_experts
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.weights.classes import loader_of
from hf_flashpipe.models.weights.inheritance import Inheritance
from hf_flashpipe.models.weights.quantization import type_of
from hf_flashpipe.paths import with_home
from hf_flashpipe.recipes.answers import Answer
from hf_flashpipe.recipes.recipe import Recipe
from hf_flashpipe.reports.model_card import Run, as_code, as_text

# What concerns one launch rather than its result. So do the keys for the hub, among which is a secret.
_UNPUBLISHED = ("overwrite", "resume_from_checkpoint", "resume_despite", "push_to_hub")
_PATHS = (
    "model",
    "train",
    "eval",
    "chat_template",
    "partition",
    "output_dir",
    "path",
    "adapter",
    "images",
    "image_folder",
)


def describe_run(recipe: Recipe, corpus: Corpus, trainer: FlashPipeTrainer, answers: Sequence[Answer]) -> Run:
    args, pipeline = trainer.args, trainer.pipeline
    shares = [(label, share) for label, part in corpus.parts.items() for share in part.shares]
    data = [
        f"{'Trained' if label == 'train' else 'Evaluated'} on "
        f"{_published(share.source)}, " + describe_share(share, label, recipe.data)
        for label, share in shares
    ]
    data += describe_stream(corpus, trainer, _published)
    if corpus.template is not None:
        data.append(f"Chats are rendered with {as_text(corpus.template)}, which is saved with the tokenizer.")
    if corpus.has_plain_prompts:
        data.append(f"End each prompt with {as_code(repr(recipe.data.separator))}, as in training.")

    device = torch.cuda.get_device_name() if args.device.type == "cuda" else "CPU process"
    precision = "bf16 mixed" if pipeline.autocast_dtype else "float32 arithmetic"
    if pipeline.settings.dtype == "bfloat16" and not recipe.lora:
        precision = "bf16 weights, with stochastic rounding"
    elif recipe.loading_options(args.bf16)["dtype"] == torch.bfloat16:
        precision += ", with frozen weights and activations in bf16"
    if fp8 := pipeline.settings.fp8:
        precision += f", and {'emulated ' * (fp8 == 'emulate')}fp8 products in the layers"
    settings = {
        "trained weights": trained_weights(recipe),
        "steps": trainer.state.global_step,
        "rows per step": trainer.get_total_train_batch_size(args),
        "learning rate": f"{args.learning_rate:g}, {getattr(args.lr_scheduler_type, 'value', args.lr_scheduler_type)}",
        "weight decay": f"{args.weight_decay:g}",
        "optimizer": getattr(args.optim, "value", args.optim),
        "precision": precision,
        "schedule": pipeline.settings.schedule.name,
        "devices": f"{args.world_size} x {device}",
        "seed": args.seed,
    }
    if corpus.has_pictures:
        settings["vision tower and projector"] = "trained" if recipe.train_tower else "frozen"
    if recipe.objective:
        fields = vars(recipe.objective) | {"disable_dropout": recipe.disable_dropout}
        settings |= {f"{recipe.objective_name}: {name}": value for name, value in fields.items()}
    if recipe.router_aux_loss_coef is not None:
        settings["weight of the routers' balancing loss"] = f"{recipe.router_aux_loss_coef:g}"
    if args.load_best_model_at_end and trainer.state.best_model_checkpoint:
        settings["weights from"] = f"step {trainer.state.best_global_step}, the best by {args.metric_for_best_model}"
    plugin = recipe.flashpipe.to_section()  # which may have come from FLASHPIPE_CONFIG
    base = without_adapters(pipeline.model)
    is_local = Path(recipe.model).is_dir()
    return Run(
        base_model=_name(recipe.model) if is_local else recipe.model,
        is_on_hub=not is_local,
        kind=recipe.kind,
        data=data,
        settings=settings,
        plan=pipeline.plan,
        recipe=publishable(recipe.content | ({"flashpipe": plugin} if plugin else {})),
        command=f"flashpipe train recipe.yaml --num_processes {args.world_size} flashpipe.partition=plan.json",
        hub_datasets=list(dict.fromkeys(share.source.name for _, share in shares if share.source.is_on_hub)),
        log=trainer.state.log_history,
        changes=trainer.checkpoints.record.changes,
        quantization=quantization_fields(recipe, args.bf16),
        has_4_bit_experts=has_4_bit_experts(base.config),
        takes_pictures=corpus.has_pictures,
        loader=loader_of(type(base), base.config),
        vocabulary=base.config.get_text_config().vocab_size if Inheritance.of(base).was_resized else None,
        objective=recipe.objective_name,
        answers=[
            (one.prompt, one.step, one.text) for one in answers if one.step in (answers[0].step, answers[-1].step)
        ],
    )


def describe_stream(
    corpus: Corpus, trainer: FlashPipeTrainer, name: Callable[[Source], str] = lambda source: source.name
) -> list[str]:
    """The summary saw only its start."""
    if not isinstance(stream := trainer.train_dataset, Stream):
        return []
    shares = corpus.parts["train"].shares
    return [f"Of {name(share.source)}, {counts}" for share, counts in zip(shares, stream.describe(), strict=True)]


def trained_weights(recipe: Recipe) -> str:
    if recipe.lora is None:
        return "all"
    config = recipe.lora.config()
    quantization = quantization_fields(recipe, bf16=False)
    base = f", on weights in {type_of(quantization)}" if quantization else ""
    base += f", going on from {as_code(_name(recipe.lora.adapter.name))}" if recipe.lora.adapter else ""
    return f"LoRA of rank {config.r}, alpha {config.lora_alpha}{base}" + ", merged" * recipe.lora.merge


def quantization_fields(recipe: Recipe, bf16: bool) -> dict[str, Any]:
    """Those of `BitsAndBytesConfig` that give the base model as it was trained."""
    if (config := recipe.loading_options(bf16)["quantization_config"]) is None:
        return {}
    named = ("load_in_8bit",) if config.load_in_8bit else ("load_in_4bit", "bnb_4bit_quant_type")
    fields = {**config.to_diff_dict(), **{name: getattr(config, name) for name in named}}
    return {
        name: value
        for name, value in sorted(fields.items(), reverse=True)
        if not name.startswith("_") and name != EXPERTS
    }


def publishable(section: dict[str, Any]) -> dict[str, Any]:
    def cleaned(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return value if key == "template_keywords" else publishable(value)
        if isinstance(value, list):
            return [cleaned(key, item) for item in value]
        is_absolute = key in _PATHS and isinstance(value, str) and Path(with_home(value)).is_absolute()
        return _name(value) if is_absolute else value

    return {
        key: cleaned(key, value)
        for key, value in section.items()
        if key not in _UNPUBLISHED and not str(key).startswith("hub_")
    }


def _published(source: Source) -> str:
    return as_code(source.name if source.is_on_hub else _name(source.name))


def _name(path: str) -> str:
    return Path(with_home(path)).absolute().name
