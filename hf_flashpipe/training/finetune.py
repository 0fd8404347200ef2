"""Runs a recipe in each process of a launch."""

import argparse
import os
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from hf_flashpipe.data.corpus import Corpus, load_corpus
from hf_flashpipe.data.padding import pad_rows
from hf_flashpipe.data.preview import summarise
from hf_flashpipe.data.tokenizer import load_tokenizer
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.loading import Checkpoint
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.reports.model_card import write_model_card
from hf_flashpipe.training import results
from hf_flashpipe.training.cards import describe_run
from hf_flashpipe.training.metrics import MetricsWriter
from hf_flashpipe.training.pipeline import Pipeline
from hf_flashpipe.training.planning import fixed_plan
from hf_flashpipe.training.processes import launched_processes, prepare_launch
from hf_flashpipe.training.recipe import Recipe
from hf_flashpipe.training.stages import load_stage
from hf_flashpipe.training.trainer import FlashPipeTrainer
from hf_flashpipe.training.trainer_options import refuse_unsupported_options

_SECONDS_FOR_FIRST_RANK = 15


def finetune(recipe: Recipe) -> None:
    """Everything that can be checked is checked before a weight is read."""
    prepare_launch(recipe.flashpipe, use_cpu=recipe.training.get("use_cpu", False))
    args, folder = recipe.training_arguments(), Path(recipe.training["output_dir"])
    results.refuse_to_overwrite(folder, recipe)
    refuse_unsupported_options(args, {})
    config = Checkpoint(recipe.model).config
    fixed_plan(recipe.flashpipe, config.num_hidden_layers, launched_processes())
    if recipe.lora:
        recipe.lora.check(config)
    tokenizer = load_tokenizer(recipe.model)
    corpus = load_corpus(recipe.data, tokenizer, config.vocab_size)
    _make_folder(folder)
    if args.should_save:
        print(summarise(corpus), flush=True)

    trainer = FlashPipeTrainer(
        _load_model(recipe, args, corpus, tokenizer),
        args,
        data_collator=pad_rows,
        train_dataset=corpus.parts["train"].tokens,
        eval_dataset=corpus.parts["eval"].tokens if "eval" in corpus.parts else None,
        processing_class=tokenizer,
        flashpipe=recipe.flashpipe,
    )
    pipeline = Pipeline.of(trainer.model)
    assert pipeline is not None
    if args.should_save:
        results.remove_other_checkpoints(folder, recipe)
        trainer.add_callback(MetricsWriter(folder, lambda: pipeline.tokens_trained))
    trainer.train(args.resume_from_checkpoint)
    trainer.save_model(str(folder / results.MERGED_ADAPTER if recipe.kind == "merged" else folder))

    evaluated = [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]
    if "eval" in corpus.parts and trainer.state.global_step not in evaluated:
        trainer.evaluate()
    run = describe_run(recipe, corpus, trainer, pipeline)
    if recipe.kind == "merged":
        trainer.model = trainer.model.merge_and_unload()
        trainer.save_model()
    if args.should_save:
        if recipe.kind == "adapter":  # PEFT leaves it to the base model, which may not stop where the template does
            trainer.model.generation_config.save_pretrained(folder)
        results.remove_leftovers(folder, recipe, has_template=bool(tokenizer.chat_template))
        write_model_card(folder, run)
        print(f"Saved the {'adapter' if recipe.kind == 'adapter' else 'model'} to {folder}", flush=True)


def _load_model(recipe: Recipe, args: TrainingArguments, corpus: Corpus, tokenizer: Any) -> Any:
    rows, lora = corpus.parts["train"], recipe.lora
    lengths = rows.column("length")
    labelled_share = float(rows.column("trained").sum() / lengths.sum())
    workload = Workload(
        args.per_device_train_batch_size, round(float(lengths.mean())), labelled_share, int(lengths.max())
    )
    dtype = torch.bfloat16 if lora and args.bf16 else torch.float32
    model = load_stage(recipe.model, args, recipe.flashpipe, workload, lora.config() if lora else None, dtype=dtype)
    _stop_generating_at(model.generation_config, corpus.end_token_ids)
    if lora and args.process_index == 0:  # which holds the embedding
        warning = lora.untrained_tokens_warning(model, tokenizer, rows.special_tokens(tokenizer))
        if warning is not None:
            warnings.warn(warning, stacklevel=1)
    return model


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
