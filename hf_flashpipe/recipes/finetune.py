"""Runs a recipe on this rank."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from transformers import GenerationConfig, PreTrainedModel, TrainingArguments

from hf_flashpipe.checkpoints.lock import holding
from hf_flashpipe.checkpoints.result_folder import saving_to, settle
from hf_flashpipe.console import report
from hf_flashpipe.data.corpus import Corpus
from hf_flashpipe.data.files.opening import open_sources
from hf_flashpipe.data.preview import summarise
from hf_flashpipe.distributed import signals
from hf_flashpipe.distributed.ranks import announce, failing_together
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.setup import load_stage, prepare_launch, step_workload, trainer_cutter
from hf_flashpipe.integrations.trainer.options import refuse_unsupported_options
from hf_flashpipe.integrations.trainer.preference import Preference
from hf_flashpipe.integrations.trainer.resuming import describe_base
from hf_flashpipe.integrations.trainer.trainer import FlashPipeTrainer
from hf_flashpipe.integrations.trainer.uploads import check_hub
from hf_flashpipe.models.objectives.preferences import KTO
from hf_flashpipe.models.shape import position_limit
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.models.weights.quantization import is_trainable, stored_settings
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.planning.plans import fixed_plan
from hf_flashpipe.recipes import output_folder
from hf_flashpipe.recipes.answers import ShowAnswers
from hf_flashpipe.recipes.cards import describe_stream
from hf_flashpipe.recipes.lora import LoraSettings
from hf_flashpipe.recipes.metrics import MetricsWriter
from hf_flashpipe.recipes.objective import WithMismatched, pad_judged, pad_pairs
from hf_flashpipe.recipes.padding import WithPictures, pad_rows
from hf_flashpipe.recipes.recipe import Recipe
from hf_flashpipe.recipes.result import Result
from hf_flashpipe.validation import Mistakes

if TYPE_CHECKING:
    from peft import PeftModel


def finetune(recipe: Recipe) -> None:
    plugin = replace(recipe.flashpipe, tied_weight=recipe.tied_weight)
    settings = prepare_launch(plugin, use_cpu=recipe.training.get("use_cpu", False))
    pretrained = Pretrained(recipe.model, **recipe.loading_options())
    args, folder = recipe.training_arguments(pretrained.config.model_type), Path(recipe.training["output_dir"])
    refuse_unsupported_options(args, {})
    cutter = trainer_cutter(settings, args)
    with watched(settings.timeout_seconds), holding(folder):
        with saving_to(folder):
            if args.should_save:
                settle(folder)
        with failing_together():
            output_folder.refuse_to_overwrite(folder, recipe)
            output_folder.require_checkpoint(folder, recipe)
        earlier = output_folder.EarlierCheckpoints(folder, recipe)
        trainer, corpus = _prepare(recipe, pretrained, cutter, args)
        if args.should_save:
            trainer.add_callback(earlier)
            trainer.add_callback(MetricsWriter(folder, lambda: trainer.pipeline.tokens_trained))
        positions = position_limit(pretrained.empty_model(quantized=False)) if recipe.prompts else None
        trainer.add_callback(
            shown := ShowAnswers(recipe.prompts, recipe.max_new_tokens, corpus, trainer.model, positions)
        )
        result = Result(recipe, corpus, trainer, folder, shown)
        result.rehearse()
        with signals.deferring():
            trainer.train(args.resume_from_checkpoint)
            result.save()
            if args.should_save:
                earlier.remove()
                for sentence in describe_stream(corpus, trainer):
                    report(sentence)
                report(f"Saved the {'adapter' if recipe.kind == 'adapter' else 'model'} to {folder}")
            signals.agreed()
    result.upload()


def _prepare(
    recipe: Recipe, pretrained: Pretrained, cutter: Cutter, args: TrainingArguments
) -> tuple[FlashPipeTrainer, Corpus]:
    """Everything that can be checked is checked before a weight is read."""
    with failing_together():
        if pretrained.is_offline:
            pretrained.require_weights()
    pretrained.agree_on_family()
    _check_against_model(recipe, pretrained, cutter)
    announce("reading the data")
    corpus, tokenizer = recipe.load_data(pretrained)
    lora = recipe.lora and recipe.lora.for_data(tokenizer.convert_tokens_to_ids(recipe.data.added_tokens), pretrained)
    if lora and corpus.has_pictures and not recipe.train_tower:
        lora = lora.beside(pretrained.family.picture_modules)
    longest = max(part.typical_row(recipe.data)[2] for part in corpus.parts.values())
    if longest > (limit := position_limit(pretrained.empty_model(quantized=False)) or longest):
        raise FlashPipeError(
            f"A row has {longest:,} tokens, but the model has learned {limit:,} positions. "
            f"Set data.max_length to {limit}."
        )
    if args.should_save:
        report(summarise(corpus))
        if recipe.objective and recipe.disable_dropout and lora and lora.config().lora_dropout:
            report("Dropout is off in preference tuning, LoRA's too. To keep it, set objective.disable_dropout=false.")
    with failing_together():
        pretrained.require_weights()
    check_hub(args)

    model = _load_model(recipe, lora, cutter, args, corpus)
    rows: dict[str, Any] = {name: part.tokens for name, part in corpus.parts.items()}
    collate: Any = pad_rows if recipe.objective is None else pad_pairs
    if isinstance(recipe.objective, KTO):
        rows = {name: WithMismatched(own, corpus.encoder.lengths.limit) for name, own in rows.items()}
        collate = pad_judged
    if corpus.encoder.processor and (corpus.has_pictures or recipe.data.streaming):
        args.remove_unused_columns = False  # which the pictures' would be
        collate = WithPictures(collate, corpus.encoder.processor)
    preference = None
    if recipe.objective is not None:
        precomputes = not (lora and lora.starts_as_the_base)
        preference = Preference(recipe.objective, precomputes, disables_dropout=recipe.disable_dropout)
    trainer = FlashPipeTrainer(
        model,
        args,
        collate,
        corpus.training_rows(warns=args.should_save) if recipe.data.streaming else rows["train"],
        rows.get("eval"),
        processing_class=tokenizer,
        flashpipe=cutter,
        preference=preference,
        router_aux_loss_coef=recipe.router_aux_loss_coef,
        sources={"model": describe_base(model), "data": corpus.identify()},
        sample=rows["train"],
    )
    return trainer, corpus


def _check_against_model(recipe: Recipe, pretrained: Pretrained, cutter: Cutter) -> None:
    """Before the long wait for the data, and all at once."""
    family = pretrained.family
    with Mistakes() as mistakes:
        with mistakes.noted():
            fixed_plan(cutter.settings, len(family.layers), family.modules, bool(family.halves))
        with mistakes.noted():
            if recipe.lora and not recipe.lora.adapter:
                recipe.lora.check(pretrained, recipe.train_tower)
        if not recipe.lora and is_trainable(stored_settings(pretrained.config)):
            mistakes.found.append(f"{recipe.model} is stored quantized, which can't be trained. Add a lora section.")
        if recipe.router_aux_loss_coef and not family.routers:
            mistakes.found.append(f"router_aux_loss_coef is set, but {recipe.model} reports no routers. Leave it out.")
        if mistakes.found:
            open_sources(recipe.data)  # a file that is missing is one more


def _load_model(
    recipe: Recipe, lora: LoraSettings | None, cutter: Cutter, args: TrainingArguments, corpus: Corpus
) -> "PreTrainedModel | PeftModel":
    part = corpus.parts["train"]
    workload = step_workload(args, *part.typical_row(recipe.data), recipe.rows_per_item)
    cutter.workload = workload.with_pictures(*part.count_pictures())
    options = recipe.loading_options(args.bf16) | {
        "vocabulary": corpus.encoder.vocabulary,
        "freeze_tower": not recipe.train_tower,
    }
    model = load_stage(cutter, recipe.model, lora.config() if lora else None, args.seed, **options)
    if lora and lora.adapter:
        with failing_together():
            lora.adapter.load_into(cast("PeftModel", model))
    if (generation := getattr(model, "generation_config", None)) is not None:
        _stop_generating_at(generation, corpus.end_token_ids)
    return model


def _stop_generating_at(generation: GenerationConfig, tokens: list[int]) -> None:
    """A base model doesn't know a borrowed template's end of turn."""
    known = generation.eos_token_id
    known = [known] if isinstance(known, int) else list(known or ())
    if not set(tokens) <= set(known):
        generation.eos_token_id = list(dict.fromkeys(known + tokens))
