"""From the plugin to a plan: as it dictates, from its file, or by the planner's search."""

import warnings
from collections.abc import Callable
from dataclasses import replace

from transformers import PreTrainedConfig

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import module_names
from hf_flashpipe.planner.advice import explain_misfit
from hf_flashpipe.planner.job import Job
from hf_flashpipe.planner.partition import cut_from_counts, even_partition, spans
from hf_flashpipe.planner.plan import Plan, StagePlan
from hf_flashpipe.planner.search import search
from hf_flashpipe.planner.summary import summarize
from hf_flashpipe.schedules.layout import Layout
from hf_flashpipe.training.arrangement import Arrangement, arrange, stored_plan
from hf_flashpipe.training.plugin import FlashPipePlugin

Namer = Callable[[range, int], tuple[str, ...]]  # the modules of the stage that holds a span of so many layers


def fixed_plan(plugin: FlashPipePlugin, layers: int, processes: int, names: Namer = module_names) -> Plan:
    """The plan that needs no profile: the plugin's, else an even cut. Refuses one that doesn't fit the model."""
    arrangement = arrange(plugin, processes)
    layout = arrangement.layout
    _require_enough_layers(plugin, layers, layout)
    if plan := stored_plan(plugin):
        return _checked_plan(plan, plugin, layers, arrangement, names)
    if not isinstance(plugin.partition, list | tuple):
        return _plan(even_partition(layers, layout.stages), plugin, arrangement, names)
    cut = cut_from_counts(plugin.partition, layers, layout)
    if cut is None:
        raise FlashPipeError(
            f"flashpipe.partition is {plugin.partition}, but there are {layout.stages} stages and {layers} layers. "
            f"Give {layout.stages} numbers that add up to {layers}."
        )
    return _plan(cut, plugin, arrangement, names)


def searched_plan(job: Job, *, warn: bool) -> tuple[Plan, Arrangement]:
    """A prediction can err on the safe side, so a plan that doesn't fit is still tried."""
    prediction = search(job)
    if prediction.excess > 0 and warn:
        warnings.warn(f"{explain_misfit(prediction)} Trying the closest plan anyway.", stacklevel=1)
    arrangement = Arrangement(prediction.schedule, prediction.layout, job.batches, job.num_microbatches or "auto")
    return summarize(prediction, basis="measured"), arrangement


def for_model(plan: Plan, config: PreTrainedConfig, source: object) -> Plan:
    """With the model's sizes on it. Refuses a plan that has another model's."""
    for name in ("hidden_size", "vocab_size"):
        if getattr(plan, name) not in (None, getattr(config, name)):
            raise FlashPipeError(
                f"{source} was made for another model: its {name} is {getattr(plan, name)}, and this model's is "
                f'{getattr(config, name)}. Make a plan for this one, or use partition: "profile".'
            )
    return replace(plan, hidden_size=config.hidden_size, vocab_size=config.vocab_size)


def layer_counts(plan: Plan, layers: int, names: Namer = module_names) -> tuple[int, ...]:
    last_modules = {names(range(layer, layer + 1), layers)[-1] for layer in range(layers)}
    return tuple(sum(name in last_modules for name in stage.modules) for stage in plan.stages)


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


def _plan(cut: list[range], plugin: FlashPipePlugin, arrangement: Arrangement, names: Namer) -> Plan:
    layers, layout, schedule = cut[-1].stop, arrangement.layout, arrangement.schedule.name
    return Plan(
        tuple(StagePlan(names(span, layers), len(layout.ranks(stage))) for stage, span in enumerate(cut)),
        schedule=schedule,
        num_microbatches=arrangement.microbatches if isinstance(arrangement.microbatches, int) else None,
        batches=arrangement.pipelines,
        recompute="stage" if (plugin.recompute, schedule) == ("auto", "gpipe") else plugin.recompute,
    )


def _checked_plan(plan: Plan, plugin: FlashPipePlugin, layers: int, arrangement: Arrangement, names: Namer) -> Plan:
    """The file's predictions are kept only if it is run as it was made."""
    counts, layout = layer_counts(plan, layers, names), arrangement.layout
    for number, (stage, span) in enumerate(zip(plan.stages, spans(counts), strict=True)):
        is_last = number == len(counts) - 1
        if not span or stage.modules != names(span, layers) or (is_last and span.stop != layers):
            raise FlashPipeError(
                f"{plugin.partition} was made for another model: stages[{number}].modules doesn't continue this "
                f'model\'s {layers} layers in order. Make a plan for this one, or use partition: "profile".'
            )
    cut = cut_from_counts(counts, layers, layout)
    if cut is None:
        raise FlashPipeError(
            f"{plugin.partition} has {len(counts)} stages with replicas {[stage.replicas for stage in plan.stages]} "
            f"under schedule {plan.schedule or '1f1b'}, but this launch has {layout.stages} stages on {layout.workers} "
            f'processes under {arrangement.schedule.name}. Launch as the plan says, or use partition: "profile".'
        )

    fitted = _plan(cut, plugin, arrangement, names)
    changes = {
        "replicas": [stage.replicas for stage in plan.stages] != [stage.replicas for stage in fitted.stages],
        "schedule": plan.schedule not in (None, fitted.schedule),
        "num_microbatches": plan.num_microbatches not in (None, fitted.num_microbatches),
        "recompute": plugin.recompute not in ("auto", plan.recompute),
    }
    if not (changed := [name for name, differs in changes.items() if differs]):
        return replace(plan, schedule=fitted.schedule, num_microbatches=fitted.num_microbatches)
    warnings.warn(
        f"{plugin.partition} was made for another {' and '.join(changed)}, so only its cut is used.", stacklevel=1
    )
    return replace(fitted, hidden_size=plan.hidden_size, vocab_size=plan.vocab_size)
