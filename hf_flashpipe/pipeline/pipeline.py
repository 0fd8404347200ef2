"""A model's chunks on this rank, and the step that runs them with those of all the other ranks."""

import contextlib
import uuid
import warnings
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from hf_flashpipe.distributed.network import Network
from hf_flashpipe.distributed.ranks import count_ranks, gather_objects
from hf_flashpipe.distributed.watchdog import count_step, watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels import host_waits
from hf_flashpipe.models.experts.casting import cast_experts
from hf_flashpipe.models.families import Family, decoder_of, without_adapters
from hf_flashpipe.pipeline.planning.batch_planner import BatchPlanner, Caller, MemoryUse
from hf_flashpipe.pipeline.planning.out_of_memory import Expectation, explain_steps, explaining_out_of_memory
from hf_flashpipe.runtime.batch import Batch, StepOptions
from hf_flashpipe.runtime.copies import require_equal_copies
from hf_flashpipe.runtime.cut_model import BatchSplitter, CutModel
from hf_flashpipe.runtime.layers.fused_lora import fuse_lora
from hf_flashpipe.runtime.layers.quantized import count_values, stored_bytes
from hf_flashpipe.runtime.layers.trained_rows import spare_table_copies
from hf_flashpipe.runtime.pipedream import PipeDreamRunner
from hf_flashpipe.runtime.runner import Runner
from hf_flashpipe.runtime.sharing import BatchPerPipeline, BatchPerProcess
from hf_flashpipe.runtime.updates import Updates


class _Size(NamedTuple):
    values: int
    is_trained: bool
    is_embedding: bool


class StepResult(NamedTuple):
    loss: Tensor
    aux_loss: Tensor | None = None  # the routers' balancing loss, which `loss` includes times its coefficient
    rows: Any = None  # `RowScores`, if the objective reports them


class Pipeline:
    """The core that both kinds of model run on: a stage of our own classes, and the whole model of a script."""

    by_name: ClassVar[weakref.WeakValueDictionary[str, "Pipeline"]] = weakref.WeakValueDictionary()

    def __init__(self, cut: CutModel, batch_planner: BatchPlanner, *, batch_per_process: bool = False) -> None:
        self.cut = cut
        self.model = cut.model
        self.batch_planner = batch_planner
        self.plan = batch_planner.plan
        self.settings = batch_planner.settings
        self.device = batch_planner.device
        self.network = Network(self.settings.placement, self.device)
        self.autocast_dtype: torch.dtype | None = None
        self.cached_profile: Path | None = None  # on the first rank
        self.tokens_trained = 0  # by all pipelines, padding aside
        self._modes_in_flight: dict[nn.Module, bool] = {}
        schedule = self.settings.schedule
        self.runner = (
            Runner(schedule, cut.chunks, self.network)
            if schedule.flushes
            else PipeDreamRunner(schedule, cut.chunks, self.network, self.settings.vertical_sync)
        )
        self.runner.updates = Updates(self.network, shards=self.settings.shards_optimizer)
        own = self.plan.stages[self.network.own_chunks[0]]
        self.expectation = Expectation(own.peak_bytes, own.device_bytes, self.plan.recompute)
        sharing = BatchPerProcess() if batch_per_process else BatchPerPipeline(self.network, self.settings.pipelines)
        self.splitter = BatchSplitter(
            self.network, sharing, batch_planner.count_microbatches, batch_planner.choose_slice_tokens
        )
        vars(self.model)["flashpipe_pipeline"] = self
        self.wrapped: nn.Module = self.model  # in its PeftModel, if it has one
        self.name = gather_objects(uuid.uuid4().hex)[0]
        self.by_name[self.name] = self
        self._sizes = dict[str, _Size]()
        self._held = dict[int, int]()  # the bytes of each weight on this rank, by its identity
        self.runner.skipped.limit = self.settings.max_skipped_updates

    @staticmethod
    def of(model: nn.Module) -> "Pipeline | None":
        return getattr(without_adapters(model), "flashpipe_pipeline", None)

    def sync_model_changes(self, autocast_dtype: torch.dtype | None, *, master_weights: bool) -> None:
        """Collective: agree on what the user may have changed since the cut, such as adapters and frozen weights."""
        self.drain()
        self.autocast_dtype = autocast_dtype
        if isinstance(self.model, PreTrainedModel):
            for name in Family.of(self.model).unused_modules:
                self.model.get_submodule(name).requires_grad_(False)
        with explaining_out_of_memory("placing its weights", self.expectation):
            for parameter in self.model.parameters():
                if master_weights and parameter.requires_grad:
                    parameter.data = parameter.data.float()
            self.model.to(self.device)
        self.cut.sync_model_changes()
        router = self.runner.executor.router
        router.take_over(self.model)
        fuse_lora(self.model, router.casts)
        spare_table_copies(self.model)
        cast_experts(self.model, router.casts)
        self.runner.tie(
            self.cut.tied_parameters, self.settings.syncs_tied_rows_sparsely and self.cut.can_sync_rows_sparsely
        )
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.model.named_parameters()}
        self.runner.updates.names = names
        self._held = {id(parameter): stored_bytes(parameter) for parameter in names}
        self.batch_planner.note_other_models(self._count_other_models_bytes())
        embeddings = {module.weight for module in self.model.modules() if isinstance(module, nn.Embedding)}
        own = {name: _Size(count_values(p), p.requires_grad, p in embeddings) for p, name in names.items()}
        self._sizes = {name: size for held in gather_objects(own) for name, size in held.items()}

    def count_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """Of the whole model, as it was when it was last prepared."""
        sizes = (size for size in self._sizes.values() if size.is_trained or not only_trainable)
        return sum(size.values for size in sizes if not (size.is_embedding and exclude_embeddings))

    def require_equal_copies(self) -> None:
        require_equal_copies({name: p for name, p in self.model.named_parameters() if p.requires_grad})

    def use(self, optimizer: Optimizer) -> None:
        """Register the step hooks on the optimizer."""
        self.runner.use(optimizer)
        explain_steps(optimizer, lambda: self.expectation)

    def compile_layers(self, **options: Any) -> None:
        router = self.runner.executor.router if self.settings.schedule.splits_backward else None
        for chunk in self.cut.chunks.values():
            chunk.compile_layers(router, **options)

    def make_replicas_equal(self) -> None:
        """Collective. Weights made from a config, and new adapters, differ from rank to rank."""
        self.network.copy_from_first_replica([*self.model.parameters(), *self.model.buffers()])

    def drain(self) -> None:
        """Collective. The batches in flight finish as they began, though the user may have called `eval` since."""
        self.require_other_stages()
        present = {module: module.training for module in self._modes_in_flight}
        _set_modes(self._modes_in_flight)
        try:
            with watched(self.settings.timeout_seconds, fatal=True), host_waits.forbidden():
                self.runner.drain()
        finally:
            _set_modes(present)
        self._modes_in_flight = {}

    def require_other_stages(self) -> None:
        """Without its group, a process takes itself for the only one, and its stage for the model."""
        if count_ranks() < self.settings.placement.stages:
            raise FlashPipeError(
                "The process group was destroyed, so this stage can't reach the others. Call destroy_process_group "
                "after the model's last use, or call accelerator.end_training() in its place."
            )

    def split(self, inputs: dict[str, Any]) -> Batch:
        """Collective. Begin a step, on the keywords of a call of the model."""
        count_step()
        return self.cut.split(inputs, self.splitter)

    def run(self, batch: Batch, autocast_dtype: torch.dtype | None) -> StepResult:
        """Collective. The single pass: with gradients if they are enabled."""
        if not (training := torch.is_grad_enabled()):
            self.drain()
        batch = replace(batch, options=self.choose_options(batch, autocast_dtype)[0])
        with self.running():
            loss = self.runner.train(batch) if training else self.runner.evaluate(batch)
            auxiliary = batch.auxiliary_loss.value if batch.auxiliary_loss else None
            has_flushed = self.settings.schedule.flushes or not training
            concluded = batch.conclude(loss, auxiliary) if batch.conclude and has_flushed else {}
        if training:
            if not self.settings.schedule.flushes:
                self._modes_in_flight = {module: module.training for module in self.model.modules()}
            self.tokens_trained += batch.tokens
        return StepResult(loss, auxiliary)._replace(**concluded)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around a schedule."""
        with (
            watched(self.settings.timeout_seconds, fatal=True),
            explaining_out_of_memory("in a step", self.expectation, in_a_pass=True),
            host_waits.forbidden(),
        ):
            yield

    def arithmetic(self) -> torch.dtype | None:
        """The dtype of the run's mixed precision, or else of the caller's autocast."""
        return self.autocast_dtype or active_autocast(self.device)

    def choose_options(
        self, batch: Batch, dtype: torch.dtype | None, caller: Caller | None = None
    ) -> tuple[StepOptions, MemoryUse]:
        mode = recompute_mode(self.settings.recompute, checkpointing_enabled(self.model))
        mode = self.plan.recompute if mode == "auto" and not caller else mode
        self.batch_planner.note_other_models(self._count_other_models_bytes())
        use = self.batch_planner.memory_use(batch, mode, dtype, caller)
        recomputes_all = all(use.recomputed[n].layers and not use.recomputed[n].selective for n in self.cut.chunks)
        self.expectation = Expectation(use.peak_bytes, use.device_bytes, mode, recomputes_all)
        return StepOptions(tuple(use.recomputed), use.recomputes_stages, use.keeps_casts, dtype, use.most_deferred), use

    def _count_other_models_bytes(self) -> int:
        """On this device, such as a reference's or a teacher's."""
        held = {key: size for other in list(self.by_name.values()) for key, size in other._held.items()}
        return sum(size for key, size in held.items() if key not in self._held)


def active_autocast(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    _set_modes(dict.fromkeys(modes, False))
    try:
        yield
    finally:
        _set_modes(modes)


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    for module, training in modes.items():
        module.training = training


def checkpointing_enabled(model: nn.Module) -> bool:
    return bool(isinstance(model, PreTrainedModel) and getattr(decoder_of(model), "gradient_checkpointing", False))


def recompute_mode(asked: str, gradient_checkpointing: bool) -> str:
    if gradient_checkpointing and asked in ("none", "selective", "stage"):
        warnings.warn(f'Gradient checkpointing is on, so flashpipe.recompute is "layer", not "{asked}".', stacklevel=1)
    return "layer" if gradient_checkpointing else asked


def as_keywords(names: Sequence[str], args: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    if len(args) > len(names):
        raise FlashPipeError(f"The model was given {len(args)} arguments, but takes {', '.join(names)}.")
    return dict(**dict(zip(names, args, strict=False)), **keywords)
