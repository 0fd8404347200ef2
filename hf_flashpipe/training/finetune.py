"""Runs a recipe in each process of a launch."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from hf_flashpipe.data.corpus import load_corpus
from hf_flashpipe.data.padding import pad_rows
from hf_flashpipe.data.preview import summarise
from hf_flashpipe.data.tokenizer import load_tokenizer
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.loading import Checkpoint
from hf_flashpipe.reports.model_card import write_model_card
from hf_flashpipe.training.metrics import MetricsWriter
from hf_flashpipe.training.pipeline import Pipeline
from hf_flashpipe.training.planning import fixed_plan
from hf_flashpipe.training.processes import launched_processes, prepare_launch
from hf_flashpipe.training.recipe import Recipe
from hf_flashpipe.training.trainer import FlashPipeTrainer

_SECONDS_FOR_FIRST_RANK = 30


def finetune(recipe: Recipe) -> None:
    """Everything that can be checked is checked before a weight is read."""
    prepare_launch(recipe.flashpipe, use_cpu=recipe.training.get("use_cpu", False))
    args, folder = recipe.training_arguments(), Path(recipe.training["output_dir"])
    config = Checkpoint(recipe.model).config
    fixed_plan(recipe.flashpipe, config.num_hidden_layers, launched_processes())
    tokenizer = load_tokenizer(recipe.model)
    corpus = load_corpus(recipe.data, tokenizer, config.vocab_size)
    tokens = {name: part.tokens for name, part in corpus.parts.items()}
    _make_folder(folder)
    if args.should_save:
        print(summarise(corpus), flush=True)

    trainer = FlashPipeTrainer(
        recipe.model,
        args,
        data_collator=pad_rows,
        train_dataset=tokens["train"],
        eval_dataset=tokens.get("eval"),
        processing_class=tokenizer,
        flashpipe=recipe.flashpipe,
    )
    _stop_generating_at(trainer.model.generation_config, corpus.end_token_ids)
    if args.should_save:
        metrics = MetricsWriter(folder)
        trainer.add_callback(metrics)
        trainer.model.register_forward_pre_hook(metrics.count_tokens, with_kwargs=True)
    trainer.train()
    trainer.save_model()

    evaluated = [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]
    if "eval" in tokens and trainer.state.global_step not in evaluated:
        trainer.evaluate()
    if args.should_save:
        _write_card(recipe, args, trainer, folder)
        print(f"Saved the model to {folder}", flush=True)


def _stop_generating_at(generation: Any, tokens: list[int]) -> None:
    """A base model doesn't know a borrowed template's end of turn."""
    known = generation.eos_token_id
    known = [known] if isinstance(known, int) else list(known or ())
    if not set(tokens) <= set(known):
        generation.eos_token_id = list(dict.fromkeys(known + tokens))


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FlashPipeError(f"Can't create training.output_dir {folder}: {error.strerror}. Choose another.") from error


def _write_card(recipe: Recipe, args: TrainingArguments, trainer: FlashPipeTrainer, folder: Path) -> None:
    data, pipeline = recipe.data, Pipeline.of(trainer.model)
    assert pipeline is not None
    device = torch.cuda.get_device_name() if args.device.type == "cuda" else "CPU process"
    settings = {
        "training data": Path(data.train).name,
        "held-out data": Path(data.eval).name if data.eval else "none",
        "longest row": f"{data.max_length} tokens",
        "steps": trainer.state.global_step,
        "rows per step": trainer.get_total_train_batch_size(args),
        "learning rate": args.learning_rate,
        "precision": "bf16 mixed" if pipeline.autocast_dtype else "float32",
        "devices": f"{args.world_size} x {device}",
    }
    log = trainer.state.log_history
    write_model_card(folder, base_model=recipe.model, settings=settings, plan=pipeline.plan, log=log)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Fine-tune a model from a recipe. Start it with accelerate launch.")
    parser.add_argument("recipe", help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for example training.max_steps=4")
    arguments = parser.parse_args(argv)
    try:
        finetune(Recipe.from_file(arguments.recipe, arguments.overrides))
    except FlashPipeError as error:
        if int(os.environ.get("LOCAL_RANK", "0")) > 0:
            # The first rank most likely has the same error. When it exits, the launcher ends us, so it is said once.
            time.sleep(_SECONDS_FOR_FIRST_RANK)
        print(f"flashpipe: error: {error}", file=sys.stderr, flush=True)
        return 1
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())
