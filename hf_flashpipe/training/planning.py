"""From the plugin's `partition` to a plan."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from transformers import PreTrainedConfig

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import module_names
from hf_flashpipe.models.profiling import profile_model
from hf_flashpipe.planner.partition import balanced_partition, even_partition, spans
from hf_flashpipe.planner.plan import Plan, StagePlan, estimate_step_seconds
from hf_flashpipe.planner.profile import Profile, Workload
from hf_flashpipe.schedules.layout import Layout
from hf_flashpipe.training.arrangement import Arrangement, arrange, stored_plan
from hf_flashpipe.training.plugin import FlashPipePlugin

Namer = Callable[[range, int], tuple[str, ...]]  # the modules of the stage that holds a span of so many layers

# By whether the device is a CPU: the step assumed when the data is unknown, and the most tokens that are timed.
_ASSUMED_WORKLOAD = {True: Workload(16, 256), False: Workload(32, 1024)}
_MAX_PROFILED_TOKENS = {True: 512, False: 8192}


def fixed_plan(plugin: FlashPipePlugin, layers: int, processes: int, names: Namer = module_names) -> Plan | None:
    """The plan that the plugin dictates, or None if it asks for a profile. Refuses one that doesn't fit the model."""
    layout = arrange(plugin, processes).layout
    _require_enough_layers(plugin, layers, layout)
    if plan := stored_plan(plugin):
        return _checked_plan(plan, plugin, layers, layout, names)
    if plugin.partition == "profile":
        return None
    if plugin.partition == "even":
        return _plan(even_partition(layers, layout.stages), layout, names)
    assert isinstance(plugin.partition, Sequence) and not isinstance(plugin.partition, str)
    cut = _cut_from_counts(plugin.partition, layers, layout)
    if cut is None:
        raise FlashPipeError(
            f"flashpipe.partition is {plugin.partition}, but there are {layout.stages} stages and {layers} layers. "
            f"Give {layout.stages} numbers that add up to {layers}."
        )
    return _plan(cut, layout, names)


def profiled_plan(
    arrangement: Arrangement,
    config: PreTrainedConfig,
    workload: Workload | None,
    *,
    recompute: str,
    dtype: torch.dtype,
    autocast_dtype: torch.dtype | None,
    device: torch.device,
) -> Plan:
    """Collective: time a typical micro-batch of `workload`, and cut so that the slowest stage is fastest."""
    on_cpu = device.type == "cpu"
    workload = workload or _ASSUMED_WORKLOAD[on_cpu]
    in_step = workload.documents * arrangement.pipelines
    tokens = in_step * workload.document_length
    microbatches = arrangement.count_microbatches(in_step, tokens, on_cpu=on_cpu)
    length = min(workload.document_length, _MAX_PROFILED_TOKENS[on_cpu])
    documents = min(round(in_step / microbatches), _MAX_PROFILED_TOKENS[on_cpu] // length)
    timed = replace(workload, documents=documents, document_length=length)
    profile = profile_model(config, timed, dtype=dtype, autocast_dtype=autocast_dtype, device=device)

    plan = balanced_plan(profile, arrangement.layout, recompute, module_names)
    scale = tokens / microbatches / (documents * length)
    seconds = [(stage.seconds or 0) * scale for stage in plan.stages]
    stages = tuple(replace(stage, seconds=time) for stage, time in zip(plan.stages, seconds, strict=True))
    is_plain = arrangement.schedule.name in ("1f1b", "gpipe") and arrangement.layout.workers == len(stages)
    return Plan(stages, estimate_step_seconds(seconds, microbatches) if is_plain else None)


def balanced_plan(profile: Profile, layout: Layout, recompute: str, names: Namer) -> Plan:
    def seconds_per_replica(stage: int, span: range) -> float:
        return profile.stage_seconds(span, recompute) / len(layout.ranks(stage))

    cut = balanced_partition(len(profile.layers), layout.stages, seconds_per_replica)
    stages = zip(_plan(cut, layout, names).stages, cut, strict=True)
    return Plan(tuple(replace(stage, seconds=profile.stage_seconds(span, recompute)) for stage, span in stages))


def _require_enough_layers(plugin: FlashPipePlugin, layers: int, layout: Layout) -> None:
    depth = len(layout.replicas)
    if depth > layers:
        raise FlashPipeError(
            f"{depth} stages were asked for, but the model has only {layers} layers and each stage needs one. "
            f"Launch with --num_processes {layers} or fewer, and set flashpipe.num_stages to match."
        )
    if layout.stages > layers:
        nearest = "zero_bubble" if plugin.schedule == "zero_bubble_v" else "1f1b"
        fix = f"Set flashpipe.num_chunks to {layers // depth}" if layers >= 2 * depth else f"Use the {nearest} schedule"
        raise FlashPipeError(
            f"The {plugin.schedule} schedule cuts {depth} stages into {layout.stages} chunks, but the model has only "
            f"{layers} layers and each chunk needs one. {fix}."
        )


def _plan(cut: list[range], layout: Layout, names: Namer) -> Plan:
    layers = cut[-1].stop
    return Plan(tuple(StagePlan(names(span, layers), len(layout.ranks(stage))) for stage, span in enumerate(cut)))


def _cut_from_counts(counts: Sequence[int], layers: int, layout: Layout) -> list[range] | None:
    """A count for each rank is shared out between its chunks, so that one list serves every schedule."""
    if len(counts) == len(layout.replicas):
        chunks = layout.stages // len(counts)
        shares = [map(len, even_partition(count, chunks)) for count in counts]
        counts = [next(shares[position]) for position in layout.positions]
    return spans(list(counts)) if len(counts) == layout.stages and sum(counts) == layers and all(counts) else None


def _checked_plan(plan: Plan, plugin: FlashPipePlugin, layers: int, layout: Layout, names: Namer) -> Plan:
    last_modules = [names(range(layer, layer + 1), layers)[-1] for layer in range(layers)]
    counts = [sum(name in last_modules for name in stage.modules) for stage in plan.stages]
    in_order = [stage.modules for stage in plan.stages] == [names(span, layers) for span in spans(counts)]
    cut = _cut_from_counts(counts, layers, layout)
    if cut is None or not in_order:
        raise FlashPipeError(
            f"The stages in {plugin.partition} hold {counts} layers, and don't list this model's {layers} layers in "
            f'order on {layout.stages} stages. Use a plan made for this model and launch, or partition: "profile".'
        )
    fitted = _plan(cut, layout, names)
    return plan if [StagePlan(stage.modules, stage.replicas) for stage in plan.stages] == [*fitted.stages] else fitted
