"""Runs a recipe on this rank."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from hf_flashpipe.checkpoints.lock import holding
from hf_flashpipe.checkpoints.result_folder import saving_to, settle
from hf_flashpipe.data.corpus import Corpus, load_corpus
from hf_flashpipe.data.preview import summarise
from hf_flashpipe.data.tokenizer import load_tokenizer
from hf_flashpipe.distributed import signals
from hf_flashpipe.distributed.ranks import failing_together
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.models.families import Family, without_adapters
from hf_flashpipe.models.loading import Pretrained
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.planning import fixed_plan
from hf_flashpipe.recipes import results
from hf_flashpipe.recipes.metrics import MetricsWriter
from hf_flashpipe.recipes.padding import pad_rows
from hf_flashpipe.recipes.recipe import Recipe
from hf_flashpipe.recipes.saving import Result
from hf_flashpipe.reports.console import report
from hf_flashpipe.training.resuming import describe_base
from hf_flashpipe.training.setup import load_stage, prepare_launch, step_workload, trainer_cutter
from hf_flashpipe.training.trainer import FlashPipeTrainer
from hf_flashpipe.training.trainer_options import refuse_unsupported_options

if TYPE_CHECKING:
    from peft import PeftModel


def finetune(recipe: Recipe) -> None:
    settings = prepare_launch(recipe.flashpipe, use_cpu=recipe.training.get("use_cpu", False))
    args, folder = recipe.training_arguments(), Path(recipe.training["output_dir"])
    refuse_unsupported_options(args, {})
    cutter = trainer_cutter(settings, args)
    with watched(settings.timeout_seconds), holding(folder):
        with saving_to(folder):
            if args.should_save:
                settle(folder)
        with failing_together():
            results.refuse_to_overwrite(folder, recipe)
            results.require_checkpoint(folder, recipe)
        earlier = results.EarlierCheckpoints(folder, recipe)
        trainer, corpus = _prepare(recipe, cutter, args)
        if args.should_save:
            trainer.add_callback(earlier)
            trainer.add_callback(MetricsWriter(folder, lambda: trainer.pipeline.tokens_trained))
        result = Result(recipe, corpus, trainer, folder)
        result.rehearse()
        with signals.deferring():
            trainer.train(args.resume_from_checkpoint)
            result.save()
            if args.should_save:
                earlier.remove()
                report(f"Saved the {'adapter' if recipe.kind == 'adapter' else 'model'} to {folder}")
            signals.agreed()


def _prepare(recipe: Recipe, cutter: Cutter, args: TrainingArguments) -> tuple[FlashPipeTrainer, Corpus]:
    """Everything that can be checked is checked before a weight is read."""
    config = Pretrained(recipe.model).config
    fixed_plan(cutter.settings, config.num_hidden_layers, Family.of(config).modules)
    if recipe.lora:
        recipe.lora.check(config)
    tokenizer = load_tokenizer(recipe.model)
    corpus = load_corpus(recipe.data, tokenizer, config.vocab_size)
    if args.should_save:
        report(summarise(corpus))

    model, rows = _load_model(recipe, cutter, args, corpus, tokenizer), corpus.parts["train"]
    trainer = FlashPipeTrainer(
        model,
        args,
        data_collator=pad_rows,
        train_dataset=rows.tokens,
        eval_dataset=corpus.parts["eval"].tokens if "eval" in corpus.parts else None,
        processing_class=tokenizer,
        flashpipe=cutter,
    )
    trainer.record.sources["model"] = describe_base(model)
    trainer.record.sources["data"] = {"name": Path(rows.name).name, "checksum": rows.checksum()}
    return trainer, corpus


def _load_model(
    recipe: Recipe, cutter: Cutter, args: TrainingArguments, corpus: Corpus, tokenizer: PreTrainedTokenizerBase
) -> "PreTrainedModel | PeftModel":
    rows, lora = corpus.parts["train"], recipe.lora
    lengths = rows.column("length")
    labelled_share = float(rows.column("trained").sum() / lengths.sum())
    cutter.workload = step_workload(args, round(float(lengths.mean())), labelled_share, int(lengths.max()))
    dtype = torch.bfloat16 if lora and args.bf16 else torch.float32
    model = load_stage(cutter, recipe.model, lora.config() if lora else None, args.seed, dtype=dtype)
    _stop_generating_at(model.generation_config, corpus.end_token_ids)
    if lora and args.process_index == 0:  # which holds the embedding
        warning = lora.untrained_tokens_warning(without_adapters(model), tokenizer, rows.special_tokens(tokenizer))
        if warning is not None:
            warnings.warn(warning, stacklevel=1)
    return model


def _stop_generating_at(generation: GenerationConfig, tokens: list[int]) -> None:
    """A base model doesn't know a borrowed template's end of turn."""
    known = generation.eos_token_id
    known = [known] if isinstance(known, int) else list(known or ())
    if not set(tokens) <= set(known):
        generation.eos_token_id = list(dict.fromkeys(known + tokens))
