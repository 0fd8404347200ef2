"""Runs a recipe on this rank."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from hf_flashpipe.data.corpus import Corpus, load_corpus
from hf_flashpipe.data.preview import summarise
from hf_flashpipe.data.tokenizer import load_tokenizer
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import Family, without_adapters
from hf_flashpipe.models.loading import Pretrained
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.planning import fixed_plan
from hf_flashpipe.recipes import results
from hf_flashpipe.recipes.cards import describe_run
from hf_flashpipe.recipes.metrics import MetricsWriter
from hf_flashpipe.recipes.padding import pad_rows
from hf_flashpipe.recipes.recipe import Recipe
from hf_flashpipe.reports.console import report
from hf_flashpipe.reports.model_card import write_model_card
from hf_flashpipe.training.setup import load_stage, prepare_launch, step_workload, trainer_cutter
from hf_flashpipe.training.trainer import FlashPipeTrainer
from hf_flashpipe.training.trainer_options import refuse_unsupported_options

if TYPE_CHECKING:
    from peft import PeftModel


def finetune(recipe: Recipe) -> None:
    """Everything that can be checked is checked before a weight is read."""
    settings = prepare_launch(recipe.flashpipe, use_cpu=recipe.training.get("use_cpu", False))
    args, folder = recipe.training_arguments(), Path(recipe.training["output_dir"])
    results.refuse_to_overwrite(folder, recipe)
    refuse_unsupported_options(args, {})
    cutter, config = trainer_cutter(settings, args), Pretrained(recipe.model).config
    fixed_plan(settings, config.num_hidden_layers, Family.of(config).modules)
    if recipe.lora:
        recipe.lora.check(config)
    tokenizer = load_tokenizer(recipe.model)
    corpus = load_corpus(recipe.data, tokenizer, config.vocab_size)
    _make_folder(folder)
    if args.should_save:
        report(summarise(corpus))

    model = _load_model(recipe, cutter, args, corpus, tokenizer)
    trainer = FlashPipeTrainer(
        model,
        args,
        data_collator=pad_rows,
        train_dataset=corpus.parts["train"].tokens,
        eval_dataset=corpus.parts["eval"].tokens if "eval" in corpus.parts else None,
        processing_class=tokenizer,
        flashpipe=cutter,
    )
    if args.should_save:
        results.remove_other_checkpoints(folder, recipe)
        trainer.add_callback(MetricsWriter(folder, lambda: trainer.pipeline.tokens_trained))
    trainer.train(args.resume_from_checkpoint)
    trainer.save_model(str(folder / results.MERGED_ADAPTER if recipe.kind == "merged" else folder))

    evaluated = [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]
    if "eval" in corpus.parts and trainer.state.global_step not in evaluated:
        trainer.evaluate()
    run = describe_run(recipe, corpus, trainer)
    if recipe.kind == "merged":
        trainer.model = cast("PeftModel", model).merge_and_unload()
        trainer.save_model()
    if args.should_save:
        if recipe.kind == "adapter":  # PEFT leaves it to the base model, which may not stop where the template does
            model.generation_config.save_pretrained(folder)
        results.remove_leftovers(folder, recipe, has_template=bool(tokenizer.chat_template))
        write_model_card(folder, run)
        report(f"Saved the {'adapter' if recipe.kind == 'adapter' else 'model'} to {folder}")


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


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FlashPipeError(f"Can't create training.output_dir {folder}: {error.strerror}. Choose another.") from error
