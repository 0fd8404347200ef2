"""Decides, batch by batch, what a plan leaves to the data: the micro-batches, and what is kept or recomputed."""

import functools
import itertools
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from hf_flashpipe.distributed.ranks import own_rank
from hf_flashpipe.models.experts.four_bits import has_4_bit_experts
from hf_flashpipe.models.families import Family
from hf_flashpipe.models.layer_kernels.choice import LayerKernels
from hf_flashpipe.models.shape import shape_of
from hf_flashpipe.models.weights.quantization import bytes_per_weight, stored_settings
from hf_flashpipe.pipeline.planning.plans import layer_counts
from hf_flashpipe.pipeline.settings import Settings
from hf_flashpipe.planner.advice import format_bytes
from hf_flashpipe.planner.costs import Recomputation
from hf_flashpipe.planner.cuts.partition import stretches
from hf_flashpipe.planner.estimate import Method, estimate_profile
from hf_flashpipe.planner.hardware import DEVICES, USABLE_SHARE, Cluster, Link
from hf_flashpipe.planner.job import Job, Option
from hf_flashpipe.planner.plan import OtherBatch, OtherSlices, Plan
from hf_flashpipe.planner.prediction import Predictor
from hf_flashpipe.planner.profile import Layer, Profile, Workload
from hf_flashpipe.planner.search import search
from hf_flashpipe.planner.slices import LEAST_SLICE_TOKENS, Chains
from hf_flashpipe.planner.stored import to_json
from hf_flashpipe.runtime.batch import Batch
from hf_flashpipe.runtime.layers.quantized import is_quantized, stored_bytes

_Sizes = tuple[tuple[str, int, int], ...]  # of each module on this rank: its name, its bytes and its trainable bytes


class Caller(NamedTuple):
    """Of a call that hands the backbone's outputs to each process."""

    reads: str  # as `Workload.reads`
    tokens: int  # on this process
    held_bytes: int  # by earlier calls whose backward may still come


class MemoryUse(NamedTuple):
    """How this rank runs a batch."""

    recomputed: list[Recomputation]  # by chunk, although only this rank's are sure to be right
    keeps_casts: bool
    peak_bytes: int | None  # predicted
    device_bytes: int | None
    most_deferred: int | None
    recomputes_stages: bool = False
    activation_bytes: int = 0
    fits: bool = True


class BatchPlanner:
    """Follows the plan as it stands."""

    def __init__(self, plan: Plan, settings: Settings, device: torch.device) -> None:
        self.plan, self.settings, self.device = plan, settings, device
        self._others_at_first: int | None = None
        self._taken_bytes = 0

    def note_other_models(self, size: int) -> None:
        """The bytes that they hold on this device. The plan knows only those that were there when it was made."""
        if self._others_at_first is None:
            self._others_at_first = size
        self._taken_bytes = max(0, size - self._others_at_first)

    def count_microbatches(self, documents: int, tokens: int | None) -> int:
        """For the batches of all pipelines together. Every rank gets the same answer."""
        return self.settings.count_microbatches(documents, tokens, on_cpu=self.device.type == "cpu")

    def choose_slice_tokens(self, lengths: Sequence[int]) -> int | None:
        """For the documents of all pipelines together. Every rank gets the same answer."""
        return None

    def memory_use(
        self, batch: Batch, mode: str, autocast_dtype: torch.dtype | None, caller: Caller | None = None
    ) -> MemoryUse:
        stages = self.plan.stages
        own = stages[self.settings.placement.chunks_of(own_rank())[0]]
        if mode == "auto":
            recomputed = [Recomputation(stage.recomputed_layers or 0, stage.selective_layers) for stage in stages]
        else:
            recomputed = [Recomputation.of_all(len(stage.modules), mode) for stage in stages]
        keeps_casts = bool(own.memory and own.memory.casts)
        whole_stages = mode == "stage" or (own.recomputes_stage and bool(batch.chains))
        return MemoryUse(recomputed, keeps_casts, own.peak_bytes, own.device_bytes, own.most_deferred, whole_stages)

    def save(self, folder: Path) -> None:
        self.plan.save(folder / "plan.json")


class LanguageModelPlanner(BatchPlanner):
    """Documents differ in length, and a model may be adapted or frozen after the cut, so no plan can know it all.

    `measured` is None for a model that was not timed.
    """

    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        device: torch.device,
        model: PreTrainedModel,
        memory: tuple[int, ...],
        measured: Cluster | None,
    ) -> None:
        super().__init__(plan, settings, device)
        self._model = model
        self._memory = memory
        self._measured = measured
        self._shape = shape_of(model)
        self._family = family = Family.of(model)
        self._counts = layer_counts(plan, len(family.layers), family.modules, bool(family.halves))
        self._others = {(one.more_documents, one.longer_documents): one.num_microbatches for one in plan.other_batches}
        self._slices = {(one.documents, one.longest_document): one.slice_tokens for one in plan.other_slices}
        if planned := plan.workload:
            self._slices[_size_class(planned.documents, planned.document_length)] = plan.slice_tokens
        self._cached_recomputation = functools.lru_cache(maxsize=1024)(self._recomputation)
        self._has_warned = False
        self._has_pictures = bool(plan.workload and plan.workload.pictures)

    def for_model(self, model: PreTrainedModel) -> "LanguageModelPlanner":
        """The same plan, for another copy of the model."""
        planner = LanguageModelPlanner(self.plan, self.settings, self.device, model, self._memory, self._measured)
        planner._others_at_first = self._others_at_first
        return planner

    def count_microbatches(self, documents: int, tokens: int | None) -> int:
        """A batch within a factor of √2 of the plan's gets the plan's count. Others are planned for, once a size."""
        planned = self.plan.workload
        follows_the_batch = self._others or (self._measured and not self.settings.microbatches)
        if not (follows_the_batch and planned and tokens):
            return super().count_microbatches(documents, tokens)
        more = round(math.log2(documents / self.plan.batches / planned.documents))
        longer = round(math.log2(tokens / documents / planned.document_length))
        if (more, longer) not in self._others:
            self._others[more, longer] = self._microbatches(more, longer)
        return min(documents, self._others[more, longer] * self.plan.batches)

    def choose_slice_tokens(self, lengths: Sequence[int]) -> int | None:
        """A batch is planned for as if all its tokens were in documents like its longest, once a size."""
        settings, plan, tokens, longest = self.settings, self.plan, sum(lengths), max(lengths)
        if Family.of(self._model).slicing_fault or not settings.schedule.flushes:
            return None
        if not settings.open_slices:
            return settings.slice_tokens
        on_cpu = self.device.type == "cpu"
        if plan.step_seconds is None:
            return plan.slice_tokens or settings.guess_slice_tokens(tokens, longest, on_cpu=on_cpu)
        size = _size_class(tokens / longest / plan.batches, longest)
        if size not in self._slices and self._measured and longest > LEAST_SLICE_TOKENS[on_cpu] / 2:
            job = self._job_for(self._measured, *size)
            self._slices[size] = search(job).predictor.job.slice_tokens
        return self._slices.get(size, plan.slice_tokens)

    def memory_use(
        self, batch: Batch, mode: str, autocast_dtype: torch.dtype | None, caller: Caller | None = None
    ) -> MemoryUse:
        planned = super().memory_use(batch, mode, autocast_dtype)
        if not torch.is_grad_enabled():
            return planned
        tokens = _rounded_up(max(microbatch.input_ids.numel() for microbatch in batch.microbatches))
        accumulates = any(parameter.grad is not None for parameter in self._model.parameters())
        workload = self._workload(len(batch.microbatches), tokens, accumulates)
        shown = [microbatch.pictures.count for microbatch in batch.microbatches if microbatch.pictures]
        workload = replace(workload, pictures=max(shown, default=0))
        if caller:
            workload = replace(workload, reads=caller.reads, rows_read=-(-caller.tokens // tokens))
        taken_bytes = self._taken_bytes + _rounded_up(caller.held_bytes if caller else 0)
        method = autocast_dtype, self._sizes(bool(workload.pictures)), taken_bytes, _chains_of(batch)
        needed = self._cached_recomputation(workload, mode, *method)
        if caller and not needed.fits and mode in ("auto", "layer"):
            needed = self._cached_recomputation(workload, "stage", *method)
        if not (needed.fits or (caller and caller.held_bytes)):  # which the caller may yet free
            self._warn_of_excess(needed, tokens, mode)
        # A plan file's counts are the user's word. Those of our own plan were for the longest document.
        if self._measured:
            return needed
        return needed._replace(
            recomputes_stages=needed.recomputes_stages or planned.recomputes_stages,
            recomputed=list(map(Recomputation.at_least, needed.recomputed, planned.recomputed)),
            most_deferred=min(
                (use.most_deferred for use in (needed, planned) if use.most_deferred is not None), default=None
            ),
        )

    def save(self, folder: Path) -> None:
        """With the counts that came from the profile, so that the file repeats the run."""
        counts = sorted(item for item in self._others.items() if item[1] != self.plan.num_microbatches)
        others = tuple(OtherBatch(*size, count) for size, count in counts)
        sizes = sorted(size for size, tokens in self._slices.items() if tokens != self.plan.slice_tokens)
        slices = tuple(OtherSlices(*size, self._slices[size]) for size in sizes)
        replace(self.plan, other_batches=others, other_slices=slices).save(folder / "plan.json")
        if self._measured:
            (folder / "profile.json").write_text(to_json(self._measured.profiles[0]), "utf-8")

    def _microbatches(self, more: int, longer: int) -> int:
        planned, count = self.plan.workload, self.plan.num_microbatches
        assert planned and count
        if not self._measured or not (more or longer):
            return count
        documents, length = (
            max(1, round(size)) for size in (planned.documents * 2**more, planned.document_length * 2**longer)
        )
        job = replace(self._job_for(self._measured, documents, length), slice_tokens=None, chooses_slices=False)
        return search(job).predictor.option.microbatches // self.plan.batches

    def _job_for(self, cluster: Cluster, documents: int, length: int) -> Job:
        """The plan's, for another batch."""
        planned = self.plan.workload
        assert planned
        rows_read = math.ceil(planned.rows_read * documents / planned.documents)
        workload = replace(
            planned, documents=documents, document_length=length, longest_document=0, rows_read=rows_read
        )
        return replace(self._job(cluster, workload), recompute=self.plan.recompute)

    def _recomputation(
        self,
        workload: Workload,
        mode: str,
        autocast: torch.dtype | None,
        sizes: _Sizes,
        taken_bytes: int,
        chains: Chains,
    ) -> MemoryUse:
        """Each of the workload's documents stands for a micro-batch."""
        placement, schedule = self.settings.placement, self.settings.schedule
        profiles = (self._profile(sizes, autocast, workload),) * placement.workers
        memory = tuple(max(1, size - taken_bytes) for size in self._memory)
        cluster = Cluster(profiles, memory, (Link(1.0),) * (placement.workers - 1))  # links have no say in memory
        schedule = schedule.in_two_passes if workload.reads else schedule
        option = Option(schedule, placement.replicas, workload.documents, mode)
        # The micro-batches are those of all pipelines.
        job = replace(self._job(cluster, workload), batches=1, slice_tokens=None, chains=chains)
        prediction = Predictor(job, option).predict(placement.replicas, job.in_units(stretches(self._counts)))

        fit = prediction.fits[placement.chunks_of(own_rank())[0]]
        use = MemoryUse(prediction.recomputed, fit.keeps_casts, fit.memory.total, fit.device_bytes, fit.most_deferred)
        return use._replace(
            recomputes_stages=fit.whole_stages, activation_bytes=fit.memory.activations, fits=fit.excess <= 0
        )

    def _warn_of_excess(self, use: MemoryUse, tokens: int, mode: str) -> None:
        assert use.peak_bytes is not None and use.device_bytes is not None
        if self._has_warned:
            return
        self._has_warned = True
        stage, excess = (
            self.settings.placement.chunks_of(own_rank())[0],
            use.peak_bytes - USABLE_SHARE * use.device_bytes,
        )
        fix = "shorter documents, or more micro-batches or stages" if mode in ("auto", "layer") else 'recompute: "auto"'
        warnings.warn(
            f"With micro-batches of {tokens:,} tokens, stage {stage} is predicted to be {format_bytes(excess)} "
            f"over its memory. If it runs out, use {fix}.",
            stacklevel=1,
        )

    def _workload(self, microbatches: int, tokens: int, accumulates: bool) -> Workload:
        planned = self.plan.workload or Workload(1, 1)
        states = max(planned.optimizer_states, 3 * (accumulates and not planned.accumulates))
        accumulates |= planned.accumulates
        return Workload(
            microbatches, tokens, 1.0, 0, states, planned.optimizer, accumulates, picture_tokens=planned.picture_tokens
        )

    def _job(self, cluster: Cluster, workload: Workload) -> Job:
        """With the choices that were made when the model was cut."""
        made = replace(self.settings, partition=self._counts, open_schedule=False, open_replicas=None)
        return made.job(cluster, workload)

    def _profile(self, sizes: _Sizes, autocast: torch.dtype | None, workload: Workload) -> Profile:
        """The measured one while it still describes this rank's modules. Else an estimate, good for memory only."""
        tokens, planned = workload.document_length, self.plan.workload or workload
        if self._measured and workload.pictures <= math.ceil(planned.pictures_in(tokens)):
            measured = self._measured.profiles[own_rank()]
            parts = (piece for part in measured.parts() for piece in (part, *part.halves))
            if set(sizes) <= {(part.name, part.parameter_bytes, part.trained) for part in parts}:
                return measured

        stored = max((p for p in self._model.parameters() if not is_quantized(p)), key=torch.numel).dtype
        ranks = [getattr(config, "r", 1) for config in getattr(self._model, "peft_config", {}).values()]
        method = Method(
            stored.itemsize,
            (autocast or stored).itemsize,
            max(ranks, default=None),
            triton_loss=self.device.type == "cuda",
            layer_kernels="liger" if LayerKernels.of(self._model).liger else "stock",
            quantized_size=bytes_per_weight(stored_settings(self._model.config)),
            quantizes_experts=has_4_bit_experts(self._model.config),
            trains_tower=any(trained for name, _, trained in sizes if name in self._family.picture_modules),
        )
        shape = self._shape if self._family.predicts_tokens else replace(self._shape, logits_per_chunk=1)
        estimate = estimate_profile(shape, method, DEVICES["a100-80gb"], replace(workload, documents=1))
        actual = {name: (size, trainable) for name, size, trainable in sizes}

        def corrected(parts: tuple[Layer, ...]) -> tuple[Layer, ...]:
            found = (actual.get(part.name, (part.parameter_bytes, part.trained)) for part in parts)
            return tuple(
                replace(part, parameter_bytes=size, trainable_bytes=trained, halves=corrected(part.halves))
                for part, (size, trained) in zip(parts, found, strict=True)
            )

        exact = estimate.at(tokens)
        groups: dict[str, Any] = {group: corrected(getattr(exact, group)) for group in ("layers", "embedding", "head")}
        return replace(exact, tokens=tokens, **groups)

    def _sizes(self, shows_pictures: bool) -> _Sizes:
        """A tower gets gradients, and optimizer state, only once there are pictures."""
        self._has_pictures |= shows_pictures
        idle = () if self._has_pictures else self._family.picture_modules
        chunks = self.settings.placement.chunks_of(own_rank())
        names = [name for chunk in chunks for name in self.plan.stages[chunk].modules]
        modules = {name: map(self._model.get_submodule, self._family.submodules([name])) for name in names}
        held = {name: [p for module in own for p in module.parameters()] for name, own in modules.items()}
        return tuple(
            (
                name,
                sum(map(stored_bytes, parameters)),
                sum(p.nbytes for p in parameters if p.requires_grad and name not in idle),
            )
            for name, parameters in held.items()
        )


def _chains_of(batch: Batch) -> Chains:
    """The longest first, as memory is predicted for the replica that takes the first."""
    sizes = (_rounded_up(microbatch.input_ids.numel()) for microbatch in batch.microbatches)
    return tuple(sorted((tuple(itertools.islice(sizes, count)) for count in batch.chains), key=sum, reverse=True))


def _size_class(documents: float, length: int) -> tuple[int, int]:
    return 2 ** max(0, round(math.log2(documents))), _rounded_up(length, bits=4)


def _rounded_up(size: int, bits: int = 6) -> int:
    """By default by at most 3%, so that like sizes share an answer."""
    step = 1 << max(0, size.bit_length() - bits)
    return -(-size // step) * step
