"""Turns a pretrained model's name, or a whole model, into this rank's stage: check, plan, cut, load."""

import copy
import os
import warnings
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_flashpipe.console import report, shows_progress
from hf_flashpipe.distributed import ranks
from hf_flashpipe.distributed.devices import memory_by_rank
from hf_flashpipe.distributed.gpus import refuse_unbuilt_gpu, use_expandable_segments
from hf_flashpipe.distributed.groups import wait_at_least
from hf_flashpipe.distributed.handles.requests import start_answering
from hf_flashpipe.distributed.network import Network
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.backends.choice import choose_backend
from hf_flashpipe.models.empty import use_attention
from hf_flashpipe.models.exactness.check import agree_on_family
from hf_flashpipe.models.families import Family, find_weight_shared_by_layers, without_adapters
from hf_flashpipe.models.layer_kernels.choice import LayerKernels
from hf_flashpipe.models.sequential.chunk import LossFunction, child_names
from hf_flashpipe.models.sequential.cutting import CutSequential, check_sequential
from hf_flashpipe.models.weights.adapters import adapted_for_planning, show_peft_whole_models
from hf_flashpipe.models.weights.inheritance import Inheritance
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.models.weights.quantization import require_trainable, warn_of_whole_experts
from hf_flashpipe.pipeline.language_model import CutLanguageModel
from hf_flashpipe.pipeline.layer_kernels import settle_layer_kernels
from hf_flashpipe.pipeline.pipeline import Pipeline, checkpointing_enabled, recompute_mode
from hf_flashpipe.pipeline.planning.batch_planner import BatchPlanner, LanguageModelPlanner
from hf_flashpipe.pipeline.planning.out_of_memory import explaining_out_of_memory
from hf_flashpipe.pipeline.planning.plans import fixed_plan, for_model, searched_plan
from hf_flashpipe.pipeline.profiling.model import ModelProfiler
from hf_flashpipe.pipeline.profiling.sequential import profile_sequential
from hf_flashpipe.pipeline.profiling.survey import survey, survey_file
from hf_flashpipe.pipeline.settings import Settings
from hf_flashpipe.pipeline.stage.methods import take_over_methods
from hf_flashpipe.pipeline.stage.saving import forget_unsaved, stay_for_the_first_rank
from hf_flashpipe.planner.plan import Plan
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.reports.plan_table import format_forecast, format_plan, format_settings
from hf_flashpipe.runtime.layers.fp8 import require_fp8, use_fp8
from hf_flashpipe.runtime.layers.quantized import is_quantized
from hf_flashpipe.runtime.layers.slow_bfloat16 import cpu_lacks_bfloat16

if TYPE_CHECKING:
    from peft import PeftConfig

_ASSUMED_WORKLOAD = {True: Workload(16, 256), False: Workload(32, 1024)}  # by whether the device is a CPU


@dataclass
class Cutter:
    """A run has one. Every method is collective."""

    settings: Settings
    device: torch.device
    mixed_precision: str
    gradient_checkpointing: bool = False
    compiling: Mapping[str, Any] | None = None  # `torch.compile`'s keywords, if the layers will be compiled
    liger: Mapping[str, bool] | None = None  # Liger's options, if it is to be used
    workload: Workload | None = None  # of the step to plan for, once the data is known
    batch_per_process: bool = False  # as for a script under `flashpipe launch`
    _first: "weakref.ref[Pipeline] | None" = field(
        default=None, init=False
    )  # the model that was last prepared to train

    def __post_init__(self) -> None:
        if self.mixed_precision not in ("no", "bf16", "fp16"):
            raise FlashPipeError(
                f"Mixed precision is {self.mixed_precision}, which a pipeline doesn't support. Use bf16, fp16 or none."
                + " For float8 products, also set flashpipe.fp8." * (self.mixed_precision == "fp8")
            )
        if self.device.type == "cpu":  # accelerate says cpu:0, and moving a tensor there copies it
            self.device = torch.device("cpu")
        if self.device.type == "cuda":
            use_expandable_segments()
            refuse_unbuilt_gpu(self.device)
        if self.settings.fp8:
            require_fp8(self.device, emulate=self.settings.fp8 == "emulate")
        wait_at_least(self.settings.timeout_seconds)
        start_answering()
        if not self.batch_per_process:
            stay_for_the_first_rank(self.settings.timeout_seconds)

    def load(self, name: str | os.PathLike[str], adapters: "PeftConfig | None" = None, /, **options: Any) -> Pipeline:
        """`options` are `from_pretrained`'s keywords. The plan allows for `adapters`, which the caller is to add."""
        with watched(self.settings.timeout_seconds):
            return self._load(Pretrained(name, **options), adapters)

    def load_pretrained(self, pretrained: Pretrained, adapters: "PeftConfig | None") -> Pipeline:
        with watched(self.settings.timeout_seconds):
            return self._load(pretrained, adapters)

    def prepare(self, model: nn.Module, *, is_second: bool = False) -> Pipeline:
        """Cut the model if it is still whole, and get it ready to run. A second model is one that isn't trained."""
        with watched(self.settings.timeout_seconds):
            pipeline = self._prepare(model, is_second)
        if not is_second:
            self._first = weakref.ref(pipeline)
        return pipeline

    def _load(self, pretrained: Pretrained, adapters: "PeftConfig | None") -> Pipeline:
        pretrained.dtype = self._weight_dtype or pretrained.dtype
        pretrained.agree_on_family()
        model = pretrained.empty_model(self.device)
        pipeline = self.cut(model, adapted_for_planning(pretrained, adapters) if adapters else model, self.workload)
        ranks.announce(f"loading the weights of {pretrained.name}")
        with ranks.failing_together(), explaining_out_of_memory("loading its weights", pipeline.expectation):
            pretrained.load_into(model, self.device, has_bar=ranks.own_rank() == 0 and shows_progress())
        read = set[str]().union(*ranks.gather_objects(pretrained.tensors_read))
        with ranks.failing_together():
            if ranks.own_rank() == 0:
                Inheritance.of(model).tensors = pretrained.unread_tensors(read)
        pipeline.sync_model_changes(self.autocast_dtype(), master_weights=False)  # the user may yet freeze some
        take_over_methods(model, pipeline)
        return pipeline

    def _prepare(self, model: nn.Module, is_second: bool) -> Pipeline:
        if not isinstance(model, nn.Sequential) and self.settings.placement.stages > 1:
            _refuse_shared_weights(model)
        pipeline = Pipeline.of(model)
        if pipeline is None and isinstance(model, nn.Sequential):
            pipeline = self.cut_sequential(model, nn.functional.cross_entropy, None)
        if pipeline is None:
            whole = without_adapters(model)
            if not isinstance(whole, PreTrainedModel):
                raise FlashPipeError(
                    f"The model is a {type(whole).__name__}. A pipeline takes a transformers model or an nn.Sequential."
                )
            devices = {parameter.device for parameter in whole.parameters()} - {torch.device("cpu")}
            if len(devices) > 1 or torch.device("meta") in devices:
                raise FlashPipeError("The model is spread over devices or has no weights. Load it without device_map.")
            accept(whole)
            self.cast_weights(whole)
            pipeline = self._cut_second(whole) if is_second else self.cut(whole, whole, self.workload)
        elif isinstance(pipeline.model, PreTrainedModel):  # a script's settings come after its model
            self._settle_layer_kernels(pipeline.model)
        if model is not pipeline.model:
            take_over_methods(pipeline.model, pipeline)
        take_over_methods(model, pipeline)
        pipeline.wrapped = model
        pipeline.sync_model_changes(self.autocast_dtype(), master_weights=self._has_master_weights)
        pipeline.make_replicas_equal()
        return pipeline

    def cut_sequential(self, model: nn.Sequential, loss_fn: LossFunction, example: Tensor | None) -> Pipeline:
        check_sequential(model)
        if self.settings.slice_tokens:
            raise FlashPipeError("flashpipe.slice_tokens is set, but an nn.Sequential has no documents. Leave it out.")
        self.cast_weights(model)
        self._use_fp8(model)
        children, settings = child_names(model), self.settings
        plan = fixed_plan(settings, len(children), lambda span: tuple(children[int(span.start) : int(span.stop)]))
        if settings.needs_a_profile and example is not None:
            cluster = survey(lambda: profile_sequential(model, example, self.device), self._memory, self.device)
            plan, settings = searched_plan(settings, cluster, None, warn=ranks.own_rank() == 0)
            settings = replace(settings, microbatches=plan.num_microbatches)
        elif settings.needs_a_profile:
            warnings.warn(
                "With no example input to profile, the nn.Sequential is cut evenly unless partition gives a list, "
                'and "auto" takes the simplest choice.',
                stacklevel=1,
            )
        if plan.recompute == "auto" and plan.stages[0].recomputed_layers is None:  # its memory is unknown
            plan = replace(plan, recompute="layer")
        cut = CutSequential(model, self._announce(plan, settings), loss_fn, self.device)
        return Pipeline(cut, BatchPlanner(plan, settings, self.device))

    def _cut_second(self, model: PreTrainedModel) -> Pipeline:
        """A reference is cut as the model that it is a copy of, so that each stage has the same weights of both."""
        first, family = self._first and self._first(), Family.of(model)
        if first and isinstance(first.model, PreTrainedModel) and Family.of(first.model) == family:
            return self.cut_again(model, first)
        return self.for_a_second_model(len(family.layers)).cut(model, model, self.workload)

    def for_a_second_model(self, layers: int) -> "Cutter":
        """A teacher or a reward model may have other layers than the one that the user's cut is meant for."""
        settings = self.settings
        is_for_it = isinstance(settings.partition, tuple) and sum(settings.partition) == layers
        if is_for_it or settings.partition in ("profile", "even"):
            return self
        other = copy.copy(self)
        other.settings = replace(settings, partition="even", plan_file=None)
        return other

    def cut_again(self, model: PreTrainedModel, earlier: Pipeline) -> Pipeline:
        """Cut another copy of a model where `earlier` was cut."""
        assert isinstance(earlier.batch_planner, LanguageModelPlanner)
        self._settle_layer_kernels(model)
        self._use_fp8(model.get_submodule(Family.of(model).layers[0].rpartition(".")[0]))
        batch_planner = earlier.batch_planner.for_model(model)  # while the model is still whole
        chunks = CutLanguageModel(model, _own_chunks(earlier.plan, earlier.settings), self.device)
        pipeline = Pipeline(chunks, batch_planner, batch_per_process=self.batch_per_process)
        pipeline.tokens_trained = earlier.tokens_trained
        pipeline.runner.skipped = earlier.runner.skipped
        return pipeline

    def cut(
        self, model: PreTrainedModel, as_trained: PreTrainedModel, known: Workload | None, *, profiles: bool = True
    ) -> Pipeline:
        """Plan for the `known` batch, and cut. `as_trained` is the model with the adapters that it will get."""
        forget_unsaved()  # so that a model which the user has dropped makes room
        show_peft_whole_models()
        if ranks.own_rank() == 0:
            warn_of_whole_experts(model)
        choose_backend("auto", self.device, torch.bfloat16)  # what stands in Triton's way is said before the wait
        self._settle_layer_kernels(model)  # before the profile, which copies these layers
        if as_trained is not model:
            LayerKernels.of(model).apply_to(as_trained, self.device)
            Family.of(model).attach_to(as_trained)
        asked, family = self.settings.recompute, Family.of(model)
        for whole in dict.fromkeys((model, as_trained)):
            self._use_fp8(whole.get_submodule(family.layers[0].rpartition(".")[0]))
        recompute = recompute_mode(asked, self.gradient_checkpointing or checkpointing_enabled(model))
        slice_tokens = None if family.slicing_fault else self.settings.slice_tokens
        settings = replace(self.settings, recompute=recompute, slice_tokens=slice_tokens)
        plan, cluster = fixed_plan(settings, len(family.layers), family.modules, bool(family.halves)), None
        cache = None
        # Where the data is known, even a dictated plan is timed, so that its step can be predicted.
        if profiles and (settings.needs_a_profile or (known and not settings.plan_file)):
            workload = known or _ASSUMED_WORKLOAD[self.device.type == "cpu"]
            if not family.predicts_tokens:
                workload = replace(workload, reads="hidden_states")
            if workload.reads:  # the callers run the head on every token
                workload = replace(workload, labelled_share=1.0)
            if self.batch_per_process and known:  # which is one process's batch
                documents = workload.documents * ranks.count_ranks() // settings.pipelines
                workload = replace(workload, documents=documents, rows_read=known.documents if workload.reads else 0)
            precision = self.autocast_dtype(), self._has_master_weights
            profiler = ModelProfiler(
                *(as_trained, workload, self.device, *precision, self.compiling),
                with_halves=ranks.count_ranks() > 1,
                splits_backward=settings.may_split_backward,
            )
            cache = survey_file(profiler.describe(), self.device)
            cluster = survey(profiler.measure, self._memory, self.device, cache, profiler.confirms)
            warn = known is not None and ranks.own_rank() == 0
            plan, settings = searched_plan(settings, cluster, workload, warn=warn)

        plan, settings = (
            for_model(plan, model.config.get_text_config(), settings.partition),
            replace(settings, recompute=asked),
        )
        batch_planner = LanguageModelPlanner(plan, settings, self.device, model, self._memory(settings), cluster)
        chunks = CutLanguageModel(model, self._announce(plan, settings, is_assumed=known is None), self.device)
        pipeline = Pipeline(chunks, batch_planner, batch_per_process=self.batch_per_process)
        pipeline.cached_profile = cache
        if ranks.own_rank() == 0 and (notes := family.notes()):
            report("\n".join(notes))
        return pipeline

    def _settle_layer_kernels(self, model: PreTrainedModel) -> None:
        mixed, compiles = self.mixed_precision != "no", self.compiling is not None
        settle_layer_kernels(model, self.device, self.liger, mixed=mixed, compiles=compiles)

    def _memory(self, settings: Settings | None = None) -> tuple[int, ...]:
        """By rank, once the placement is connected: NCCL's buffers lie outside torch's allocator."""
        Network((settings or self.settings).placement, self.device).ends()
        given = self.settings.device_memory
        return memory_by_rank(self.device) if given is None else (round(given),) * ranks.count_ranks()

    def _announce(self, plan: Plan, settings: Settings, is_assumed: bool = False) -> dict[int, tuple[str, ...]]:
        """Report the plan, and return the modules of this rank's chunks."""
        if ranks.own_rank() == 0:
            title = f"flashpipe plan: {format_settings(plan)}, on {self.device.type}"
            if workload := plan.workload:
                batches = "an assumed batch" if is_assumed and workload in _ASSUMED_WORKLOAD.values() else "batches"
                title += f", for {batches} of {workload.documents} x {workload.document_length:,} tokens"
            report("\n\n".join(filter(None, (f"{title}\n{format_plan(plan)}", format_forecast(plan)))))
        return _own_chunks(plan, settings)

    def _use_fp8(self, layers: nn.Module) -> None:
        if self.settings.fp8:
            use_fp8(layers, emulate=self.settings.fp8 == "emulate")

    def cast_weights(self, model: nn.Module) -> None:
        """Adapters keep their dtype, as do buffers, which hold the rotary frequencies."""
        if self._weight_dtype:
            for name, weight in model.named_parameters():
                if weight.is_floating_point() and not is_quantized(weight) and ".lora_" not in name:
                    weight.data = weight.data.to(self._weight_dtype)

    @property
    def _weight_dtype(self) -> torch.dtype | None:
        return getattr(torch, self.settings.dtype) if self.settings.dtype else None

    @property
    def _has_master_weights(self) -> bool:
        """A script's weights keep the dtype that it gave them."""
        return self.mixed_precision != "no" and not (self.batch_per_process or self.settings.dtype)

    def autocast_dtype(self) -> torch.dtype | None:
        if self.mixed_precision == "no":
            return None
        if self.mixed_precision == "fp16":  # on a CPU, accelerate has no loss scaler, and computes in float32
            return None if self.device.type == "cpu" else torch.float16
        if self.device.type == "cpu" and cpu_lacks_bfloat16():
            warnings.warn("This CPU is many times slower in bfloat16, so flashpipe computes in float32.", stacklevel=1)
            return None
        return torch.bfloat16


def accept(model: PreTrainedModel) -> None:
    """Collective. Check that a loaded model can be cut exactly, and switch it to the attention that it will use."""
    require_trainable(model)
    agree_on_family(type(model), model.config).attach_to(model)
    use_attention(model)


def _refuse_shared_weights(model: nn.Module) -> None:
    if shared := find_weight_shared_by_layers(model):
        raise FlashPipeError(
            f"{' and '.join(shared)} are one trained weight, which a cut would divide between stages. Give each layer "
            "its own, or use accelerate's own Accelerator under flashpipe launch."
        )


def _own_chunks(plan: Plan, settings: Settings) -> dict[int, tuple[str, ...]]:
    return {chunk: plan.stages[chunk].modules for chunk in settings.placement.chunks_of(ranks.own_rank())}
