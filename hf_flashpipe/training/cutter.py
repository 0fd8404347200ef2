"""Turns a checkpoint or a whole model into this rank's stage: check, plan, cut, load."""

import copy
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from accelerate.utils import DynamoBackend, TorchDynamoPlugin
from torch import Tensor, nn
from transformers import TrainingArguments

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.backends import choose_backend
from hf_flashpipe.models.adapters import add_adapters
from hf_flashpipe.models.attention import NAME
from hf_flashpipe.models.cutting import CutLanguageModel
from hf_flashpipe.models.families import check_architecture, check_config, without_adapters
from hf_flashpipe.models.liger import use_liger
from hf_flashpipe.models.loading import Checkpoint
from hf_flashpipe.models.profiling import ModelProfiler
from hf_flashpipe.planner.plan import Plan
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.reports.plan_table import format_forecast, format_plan, format_settings
from hf_flashpipe.runtime import ranks
from hf_flashpipe.runtime.devices import memory_by_rank
from hf_flashpipe.runtime.gpus import refuse_unbuilt_gpu, use_expandable_segments
from hf_flashpipe.runtime.groups import wait_at_least
from hf_flashpipe.runtime.network import Network
from hf_flashpipe.runtime.sequential import CutSequential, LossFunction, check_sequential, child_names
from hf_flashpipe.runtime.sequential_profile import profile_sequential
from hf_flashpipe.training.arrangement import Arrangement, arrange, job_for, needs_a_profile, stored_plan
from hf_flashpipe.training.out_of_memory import explaining_out_of_memory
from hf_flashpipe.training.pipeline import (
    Pipeline,
    checkpointing_enabled,
    recompute_mode,
    refuse_whole_model_methods,
)
from hf_flashpipe.training.planning import fixed_plan, for_model, searched_plan
from hf_flashpipe.training.plugin import FlashPipePlugin
from hf_flashpipe.training.survey import survey
from hf_flashpipe.training.tuning import LanguageModelTuner, Tuner

_ASSUMED_WORKLOAD = {True: Workload(16, 256), False: Workload(32, 1024)}  # by whether the device is a CPU
_OPTIMIZER_STATES = {"sgd": 0, "adafactor": 0, "adagrad": 1, "rmsprop": 1}  # all others are taken for AdamW


def compile_options(dynamo: TorchDynamoPlugin) -> dict[str, Any] | None:
    return None if dynamo.backend == DynamoBackend.NO else dynamo.to_kwargs()


@dataclass
class Cutter:
    """Every method is collective."""

    plugin: FlashPipePlugin
    device: torch.device
    mixed_precision: str
    workload: Workload | None = None
    gradient_checkpointing: bool = False
    compiling: Mapping[str, Any] | None = None  # `torch.compile`'s keywords, if the layers will be compiled
    liger: Mapping[str, bool] | None = None  # Liger's options, if it is to be used

    def __post_init__(self) -> None:
        if self.mixed_precision not in ("no", "bf16"):
            raise FlashPipeError(
                f"Mixed precision is {self.mixed_precision}, which a pipeline doesn't support. Use bf16 or none."
            )
        if self.device.type == "cpu":  # accelerate says cpu:0, and moving a tensor there copies it
            self.device = torch.device("cpu")
        if self.device.type == "cuda":
            use_expandable_segments()
            refuse_unbuilt_gpu(self.device)
        self.arrangement = arrange(self.plugin, ranks.count_ranks())
        wait_at_least(self.plugin.timeout_seconds)

    @classmethod
    def for_trainer(cls, plugin: FlashPipePlugin, args: TrainingArguments, workload: Workload | None) -> Self:
        if workload is not None:
            # Accumulated gradients are one more copy of the trainable weights.
            states = _OPTIMIZER_STATES.get(args.optim, 2) + (args.gradient_accumulation_steps > 1)
            workload = replace(workload, optimizer_states=states)
        compiling = compile_options(TorchDynamoPlugin(backend=args.torch_compile_backend, mode=args.torch_compile_mode))
        liger = (args.liger_kernel_config or {}) if args.use_liger_kernel else None
        checkpointing = bool(args.gradient_checkpointing)
        return cls(plugin, args.device, args.mixed_precision, workload, checkpointing, compiling, liger)

    def load(self, name: str | os.PathLike[str], peft_config: Any = None, /, **options: Any) -> Pipeline:
        """The plan allows for the adapters of `peft_config`, which the caller is to add."""
        checkpoint = Checkpoint(name, **options)
        model = checkpoint.empty_model()
        adapted = peft_config and add_adapters(checkpoint.empty_model(), copy.deepcopy(peft_config), seed=0)
        pipeline = self._cut(model, without_adapters(adapted) if peft_config else None)
        with ranks.failing_together(), explaining_out_of_memory("loading its weights", pipeline.expectation):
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
        elif self.liger is not None:
            use_liger(pipeline.model, self.liger)
        refuse_whole_model_methods(model)
        pipeline.settle(self._autocast_dtype(), master_weights=self.mixed_precision == "bf16")
        pipeline.make_replicas_equal()
        return pipeline

    def cut_sequential(self, model: nn.Sequential, loss_fn: LossFunction, example: Tensor | None) -> Pipeline:
        check_sequential(model)
        children, plugin, arrangement = child_names(model), self.plugin, self.arrangement

        def names(span: range, _: int) -> tuple[str, ...]:
            return tuple(children[span.start : span.stop])

        if needs_a_profile(plugin) and example is not None:
            fixed_plan(plugin, len(children), ranks.count_ranks(), names)
            cluster = survey(lambda: profile_sequential(model, example, self.device), None, self._memory, self.device)
            plan, arrangement = searched_plan(job_for(plugin, cluster, None), warn=ranks.own_rank() == 0)
            arrangement = replace(arrangement, microbatches=plan.num_microbatches or "auto")
        else:
            if needs_a_profile(plugin):
                warnings.warn(
                    "With no example input to profile, the nn.Sequential is cut evenly unless partition gives a list, "
                    'and "auto" takes the simplest choice.',
                    stacklevel=1,
                )
            plan = fixed_plan(plugin, len(children), ranks.count_ranks(), names)
            if plan.recompute == "auto" and plan.stages[0].recomputed_layers is None:  # its memory is unknown
                plan = replace(plan, recompute="layer")
        cut = CutSequential(model, self._announce(plan, arrangement), loss_fn, self.device)
        return Pipeline(cut, plugin, Tuner(plan, arrangement, self.device), self.device, lambda input, labels: None)

    def _cut(self, model: Any, as_trained: Any = None) -> Pipeline:
        """`as_trained` is the model with the adapters that it will get."""
        choose_backend("auto", self.device, torch.bfloat16)  # what stands in Triton's way is said before the wait
        if self.liger is not None:
            for whole in {model, as_trained or model}:
                use_liger(whole, self.liger)  # before the profile, which copies these layers
        checkpointing = self.gradient_checkpointing or checkpointing_enabled(model)
        plugin = replace(self.plugin, recompute=recompute_mode(self.plugin, checkpointing))
        layers, arrangement = model.config.num_hidden_layers, self.arrangement
        plan, cluster = fixed_plan(plugin, layers, ranks.count_ranks()), None
        # Where the data is known, even a dictated plan is timed, so that its step can be predicted.
        if needs_a_profile(plugin) or (self.workload and not stored_plan(plugin)):
            workload = self.workload or _ASSUMED_WORKLOAD[self.device.type == "cpu"]
            precision = self._autocast_dtype(), self.mixed_precision == "bf16"
            profiler = ModelProfiler(as_trained or model, workload, self.device, *precision, self.compiling)
            cluster = survey(profiler.measure, profiler.describe(), self._memory, self.device)
            warn = self.workload is not None and ranks.own_rank() == 0
            plan, arrangement = searched_plan(job_for(plugin, cluster, workload), warn=warn)

        plan, memory = for_model(plan, model.config, plugin.partition), self._memory(arrangement)
        tuner = LanguageModelTuner(plan, arrangement, self.device, model, memory, cluster, plugin.vertical_sync)
        cut = CutLanguageModel(model, self._announce(plan, arrangement), self.device)
        return Pipeline(cut, self.plugin, tuner, self.device, model.forward)

    def _memory(self, arrangement: Arrangement | None = None) -> tuple[int, ...]:
        """By rank, once the arrangement is connected: NCCL's buffers lie outside torch's allocator."""
        Network((arrangement or self.arrangement).layout, self.device).ends()
        given = self.plugin.device_memory
        return memory_by_rank(self.device) if given is None else (round(given),) * ranks.count_ranks()

    def _announce(self, plan: Plan, arrangement: Arrangement) -> dict[int, tuple[str, ...]]:
        """Print the plan, and return the modules of this rank's stages."""
        if ranks.own_rank() == 0:
            batch = ""
            if workload := plan.workload:
                assumed = (
                    "an assumed batch" if workload in _ASSUMED_WORKLOAD.values() and not self.workload else "batches"
                )
                batch = f", for {assumed} of {workload.documents} x {workload.document_length:,} tokens"
            table = f"flashpipe plan: {format_settings(plan)}, on {self.device.type}{batch}\n{format_plan(plan)}"
            print("\n\n".join(filter(None, (table, format_forecast(plan)))), flush=True)
        return {stage: plan.stages[stage].modules for stage in arrangement.layout.stages_of(ranks.own_rank())}

    def _autocast_dtype(self) -> torch.dtype | None:
        if self.mixed_precision == "no":
            return None
        if self.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2":
            warnings.warn("This CPU is many times slower in bfloat16, so flashpipe computes in float32.", stacklevel=1)
            return None
        return torch.bfloat16
