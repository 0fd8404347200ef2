"""What `flashpipe plan` takes from a recipe."""

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from transformers import TrainingArguments

from hf_flashpipe.commands.launch import default_processes
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.experts.four_bits import EXPERTS
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.models.weights.quantization import type_of
from hf_flashpipe.planner.optimizers import OPTIMIZERS
from hf_flashpipe.planner.plan import Plan
from hf_flashpipe.recipes.cards import quantization_fields
from hf_flashpipe.recipes.recipe import Recipe

ASSUMED_LENGTH = 2048


@dataclass(frozen=True)
class PlannedRecipe:
    recipe: Recipe
    lengths: dict[str, float]  # as flags
    rows: int | None  # in an epoch, if they could be counted

    @classmethod
    def read(cls, path: str, overrides: Sequence[str]) -> Self:
        """People plan before they have the data at hand, so that may be missing."""
        recipe = Recipe.from_file(path, overrides)
        pretrained = Pretrained(recipe.model, **recipe.loading_options())
        try:
            part = recipe.load_data(pretrained)[0].parts["train"]
        except FlashPipeError as error:
            length = recipe.data.max_length or ASSUMED_LENGTH
            print(f"This plan is for rows of {length:,} tokens, as the data can't be read: {error}", file=sys.stderr)
            return cls(recipe, {"max_length": length}, None)
        length, share, longest = part.typical_row(recipe.data)
        lengths = {"max_length": length, "labelled_share": share, "longest_row": longest}
        if part.has_pictures:
            tiles, tokens, documents = part.count_pictures()
            lengths |= {"pictures": tiles / documents, "picture_tokens": round(tokens / tiles)}
        return cls(recipe, lengths, None if recipe.data.streaming else len(part.tokens) * recipe.rows_per_item)

    def flags(self) -> list[str]:
        recipe, plugin, setting = self.recipe, self.recipe.flashpipe, self._setting
        if is_file := isinstance(plugin.partition, str | os.PathLike) and plugin.partition not in ("profile", "even"):
            print(f"This is a new plan, and not the one in {plugin.partition}.", file=sys.stderr)
        compiles, has_liger = setting("torch_compile"), recipe.training.get("use_liger_kernel", True)
        is_half = recipe.training.get("bf16", True) or plugin.dtype == "bfloat16"
        if plugin.fp8:
            print("This plan leaves out what fp8 would change.", file=sys.stderr)
        values = {
            "workers": default_processes(plugin),
            **self.lengths,
            "batch_size": setting("per_device_train_batch_size") * recipe.rows_per_item,
            "lora": recipe.lora and recipe.lora.config().r,
            "quantization": type_of(fields) if (fields := quantization_fields(recipe, bf16=True)) else None,
            "precision": "bf16" if is_half else "float32",
            "layer_kernels": "compiled" if compiles else "liger" if has_liger else "stock",
            "optim": setting("optim") if setting("optim") in OPTIMIZERS else None,
            "dtype": plugin.dtype,
            "slice_tokens": plugin.slice_tokens or "none",
            "tied_weight": recipe.tied_weight,
            "memory": plugin.device_memory,
            "replicas": plugin.replicas or "equal",
            "partition": None if is_file else plugin.partition,
            "recompute": "layer" if setting("gradient_checkpointing") else plugin.recompute,
            **{name: getattr(plugin, name) for name in ("num_stages", "num_microbatches", "schedule", "num_chunks")},
        }
        switches = {
            "vertical_sync": plugin.vertical_sync,
            "train_tower": recipe.train_tower and "pictures" in self.lengths,
            "whole_experts": isinstance(recipe.quantization, dict) and recipe.quantization.get(EXPERTS) is False,
            "trust_remote_code": recipe.trust_remote_code,
            "gradient_accumulation": setting("gradient_accumulation_steps") > 1,
            "no-shard_optimizer": not plugin.shard_optimizer,
        }
        given = [f"--{name}={value}" for name, value in values.items() if value is not None]
        return [recipe.model, *given, *(f"--{name}" for name, is_on in switches.items() if is_on)]

    def describe_run(self, plan: Plan) -> str:
        assert plan.workload is not None and plan.step_seconds is not None
        accumulation, steps = self._setting("gradient_accumulation_steps"), self._setting("max_steps")
        if steps <= 0 and self.rows is None:
            return "The time of the whole run needs the data, or training.max_steps."
        if steps > 0:
            batches = steps * accumulation
        else:
            per_epoch, epochs = (
                math.ceil((self.rows or 0) / (plan.workload.documents * plan.batches)),
                self._setting("num_train_epochs"),
            )
            steps, batches = math.ceil(epochs * math.ceil(per_epoch / accumulation)), epochs * per_epoch
        minutes = batches * plan.step_seconds / 60
        time = f"{minutes / 60:,.1f} hours" if minutes >= 100 else f"{minutes:.1f} minutes"
        others = "the reference model's passes, " * bool(self.recipe.objective) + "loading, evaluation and saves"
        return f"The whole run of {steps:,} updates would take about {time}, without {others}."

    def _setting(self, name: str) -> Any:
        """Building `TrainingArguments` would look for the run's GPUs here."""
        return self.recipe.training.get(name, TrainingArguments.__dataclass_fields__[name].default)
