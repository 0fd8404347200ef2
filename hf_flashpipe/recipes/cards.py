"""Gathers what a recipe's model card tells."""

from pathlib import Path
from typing import Any

import torch

from hf_flashpipe.data.corpus import Corpus
from hf_flashpipe.data.preview import describe_sizes
from hf_flashpipe.recipes.recipe import Recipe
from hf_flashpipe.reports.model_card import Run, as_code, as_text
from hf_flashpipe.training.trainer import FlashPipeTrainer

# A secret, and what concerns one launch rather than its result.
_UNPUBLISHED = ("hub_token", "overwrite", "resume_from_checkpoint", "resume_despite")
_PATHS = ("model", "train", "eval", "chat_template", "partition", "output_dir")


def describe_run(recipe: Recipe, corpus: Corpus, trainer: FlashPipeTrainer) -> Run:
    args, pipeline = trainer.args, trainer.pipeline
    data = [
        f"{'Trained' if label == 'train' else 'Evaluated'} on "
        f"{as_code(part.name if part.is_on_hub else _name(part.name))}, as {part.format}: {describe_sizes(part)}"
        for label, part in corpus.parts.items()
    ]
    if corpus.template is not None:
        data.append(f"Chats are rendered with {as_text(corpus.template)}, which is saved with the tokenizer.")
    elif corpus.parts["train"].format == "prompt and completion":
        data.append(f"End each prompt with {as_code(repr(recipe.data.separator))}, as in training.")

    device = torch.cuda.get_device_name() if args.device.type == "cuda" else "CPU process"
    precision = "bf16 mixed" if pipeline.autocast_dtype else "float32 arithmetic"
    settings = {
        "trained weights": trained_weights(recipe),
        "steps": trainer.state.global_step,
        "rows per step": trainer.get_total_train_batch_size(args),
        "learning rate": f"{args.learning_rate:g}, {getattr(args.lr_scheduler_type, 'value', args.lr_scheduler_type)}",
        "weight decay": f"{args.weight_decay:g}",
        "optimizer": getattr(args.optim, "value", args.optim),
        "precision": precision + (", with frozen weights and activations in bf16" if recipe.lora and args.bf16 else ""),
        "schedule": pipeline.settings.schedule.name,
        "devices": f"{args.world_size} x {device}",
        "seed": args.seed,
    }
    if args.load_best_model_at_end and trainer.state.best_model_checkpoint:
        settings["weights from"] = f"step {trainer.state.best_global_step}, the best by {args.metric_for_best_model}"
    plugin = recipe.flashpipe.to_section()  # which may have come from FLASHPIPE_CONFIG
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
        hub_datasets=list(dict.fromkeys(part.name for part in corpus.parts.values() if part.is_on_hub)),
        log=trainer.state.log_history,
        changes=trainer.record.changes,
    )


def trained_weights(recipe: Recipe) -> str:
    if recipe.lora is None:
        return "all"
    config = recipe.lora.config()
    return f"LoRA of rank {config.r}, alpha {config.lora_alpha}" + ", merged" * recipe.lora.merge


def publishable(section: dict[str, Any]) -> dict[str, Any]:
    def cleaned(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return publishable(value)
        is_absolute = key in _PATHS and isinstance(value, str) and Path(value).expanduser().is_absolute()
        return _name(value) if is_absolute else value

    return {key: cleaned(key, value) for key, value in section.items() if key not in _UNPUBLISHED}


def _name(path: str) -> str:
    return Path(path).expanduser().absolute().name
