"""Turns a checkpoint or a whole model into this rank's stage: check, plan, cut, load."""

import os
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.attention import NAME
from hf_flashpipe.models.cutting import CutLanguageModel
from hf_flashpipe.models.families import check_architecture, check_config, without_adapters
from hf_flashpipe.models.loading import Checkpoint
from hf_flashpipe.planner.plan import Plan
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.reports.plan_table import format_plan
from hf_flashpipe.runtime import ranks
from hf_flashpipe.runtime.sequential import CutSequential, LossFunction, check_sequential, child_names
from hf_flashpipe.runtime.sequential_profile import profile_sequential
from hf_flashpipe.training.arrangement import arrange
from hf_flashpipe.training.pipeline import (
    Pipeline,
    checkpointing_enabled,
    recompute_mode,
    refuse_whole_model_methods,
)
from hf_flashpipe.training.planning import balanced_plan, fixed_plan, profiled_plan
from hf_flashpipe.training.plugin import FlashPipePlugin


@dataclass
class Cutter:
    """Every method is collective."""

    plugin: FlashPipePlugin
    device: torch.device
    mixed_precision: str
    workload: Workload | None = None
    gradient_checkpointing: bool = False

    def __post_init__(self) -> None:
        if self.mixed_precision not in ("no", "bf16"):
            raise FlashPipeError(
                f"Mixed precision is {self.mixed_precision}, which a pipeline doesn't support. Use bf16 or none."
            )
        self.arrangement = arrange(self.plugin, ranks.count_ranks())

    def load(self, name: str | os.PathLike[str], **options: Any) -> Pipeline:
        checkpoint = Checkpoint(name, **options)
        model = checkpoint.empty_model()
        pipeline = self._cut(model)
        with ranks.failing_together():
            checkpoint.load_into(model, self.device)
        pipeline.settle(self._autocast_dtype(), master_weights=False)  # the user may yet freeze some
        return pipeline

    def prepare(self, model: nn.Module) -> Pipeline:
        """Cut the model if it is still whole, and get it ready to run."""
        pipeline = Pipeline.of(model)
        if pipeline is None and isinstance(model, nn.Sequential):
            pipeline = self.cut_sequential(model, nn.functional.cross_entropy, None)
        if pipeline is None:
            whole = without_adapters(model)
            name = type(whole).__name__
            check_architecture("The model", getattr(getattr(whole, "config", None), "model_type", None), [name])
            check_config(whole.config)
            if len({parameter.device for parameter in whole.parameters()} - {torch.device("cpu")}) > 1 or any(
                parameter.is_meta for parameter in whole.parameters()
            ):
                raise FlashPipeError("The model is spread over devices or has no weights. Load it without device_map.")
            pipeline = self._cut(whole)
            whole.set_attn_implementation(NAME)
        refuse_whole_model_methods(model)
        pipeline.settle(self._autocast_dtype(), master_weights=self.mixed_precision == "bf16")
        pipeline.make_replicas_equal()
        return pipeline

    def cut_sequential(self, model: nn.Sequential, loss_fn: LossFunction, example: Tensor | None) -> Pipeline:
        check_sequential(model)
        children, plugin, layout = child_names(model), self.plugin, self.arrangement.layout
        recompute = recompute_mode(plugin, gradient_checkpointing=False)

        def names(span: range, _: int) -> tuple[str, ...]:
            return tuple(children[span.start : span.stop])

        if plugin.partition == "profile" and example is None:
            warnings.warn("With no example input to profile, the nn.Sequential is cut evenly.", stacklevel=1)
            plugin = replace(plugin, partition="even")
        plan = fixed_plan(plugin, len(children), layout.workers, names)
        if plan is None:
            assert example is not None
            plan = balanced_plan(profile_sequential(model, example, self.device), layout, recompute, names)
        cut = CutSequential(model, self._announce(plan, recompute), loss_fn, self.device)
        return Pipeline(cut, self.plugin, plan, self.arrangement, self.device, lambda input, labels: None)

    def _cut(self, model: Any) -> Pipeline:
        recompute = recompute_mode(self.plugin, self.gradient_checkpointing or checkpointing_enabled(model))
        plan = fixed_plan(self.plugin, model.config.num_hidden_layers, ranks.count_ranks()) or profiled_plan(
            self.arrangement,
            model.config,
            self.workload,
            recompute=recompute,
            dtype=model.dtype,
            autocast_dtype=self._autocast_dtype(),
            device=self.device,
        )
        cut = CutLanguageModel(model, self._announce(plan, recompute), self.device)
        return Pipeline(cut, self.plugin, plan, self.arrangement, self.device, model.forward)

    def _announce(self, plan: Plan, recompute: str) -> dict[int, tuple[str, ...]]:
        """Print the plan, and return the modules of this rank's stages."""
        if ranks.own_rank() == 0:
            settings = (
                f"schedule {self.arrangement.schedule.name}, micro-batches {self.plugin.num_microbatches}, "
                f"recompute {recompute}, on {self.device.type}"
            )
            print(f"flashpipe plan: {settings}\n{format_plan(plan)}", flush=True)
        return {stage: plan.stages[stage].modules for stage in self.arrangement.layout.stages_of(ranks.own_rank())}

    def _autocast_dtype(self) -> torch.dtype | None:
        if self.mixed_precision == "no":
            return None
        if self.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2":
            warnings.warn("This CPU is many times slower in bfloat16, so flashpipe computes in float32.", stacklevel=1)
            return None
        return torch.bfloat16
