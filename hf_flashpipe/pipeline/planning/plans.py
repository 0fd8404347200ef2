"""From the settings to a plan: as they dictate, from their file, or by the planner's search."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

from transformers import PreTrainedConfig

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.pipeline.settings import Settings
from hf_flashpipe.planner.advice import explain_misfit
from hf_flashpipe.planner.cuts.partition import cut_from_counts, even_partition, shares_a_layer, stretches
from hf_flashpipe.planner.hardware import Cluster
from hf_flashpipe.planner.plan import Plan, StagePlan
from hf_flashpipe.planner.profile import Stretch, Workload
from hf_flashpipe.planner.search import search
from hf_flashpipe.planner.summary import summarize
from hf_flashpipe.schedules.catalogue import SCHEDULES

Namer = Callable[[range | Stretch], tuple[str, ...]]  # the modules of the chunk that holds these layers


def fixed_plan(settings: Settings, layers: int, names: Namer, has_halves: bool = False) -> Plan:
    """The plan that needs no profile: the user's, else an even cut. Refuses one that doesn't fit the model."""
    partition, placement = settings.partition, settings.placement
    _require_enough_layers(settings, layers)
    if settings.plan_file:
        return _checked_plan(settings.plan_file, settings, layers, names, has_halves)
    if isinstance(partition, str):
        return _plan(even_partition(layers, placement.chunks), settings, names)
    if any(count % 1 for count in partition) and not has_halves:
        raise FlashPipeError(
            f"flashpipe.partition is {list(partition)}, but this model's layers can't be cut in half exactly. "
            "Give whole numbers."
        )
    cut = cut_from_counts(partition, layers, placement)
    if cut is None and sum(partition) == layers and shares_a_layer(stretches(partition), placement):
        raise FlashPipeError(
            f"flashpipe.partition is {list(partition)}, which cuts a layer between two chunks of one rank. "
            "Move that cut to the end of a layer."
        )
    if cut is None:
        raise FlashPipeError(
            f"flashpipe.partition is {list(partition)}, but there are {placement.chunks} stages and {layers} layers. "
            f"Give {placement.chunks} numbers that add up to {layers}."
        )
    return _plan(cut, settings, names)


def searched_plan(
    settings: Settings, cluster: Cluster, workload: Workload | None, *, warn: bool
) -> tuple[Plan, Settings]:
    """A prediction can err on the safe side, so a plan that doesn't fit is still tried."""
    best = search(settings.job(cluster, workload))
    if best.excess > 0 and warn:
        warnings.warn(f"{explain_misfit(best)} Trying the closest plan anyway.", stacklevel=1)
    chosen = replace(settings, schedule=SCHEDULES[best.schedule.name], placement=best.placement)
    return summarize(best, basis="measured"), chosen


def for_model(plan: Plan, config: PreTrainedConfig, source: object) -> Plan:
    """With the model's sizes on it. Refuses a plan that has another model's."""
    for name in ("hidden_size", "vocab_size"):
        if getattr(plan, name) not in (None, getattr(config, name)):
            raise FlashPipeError(
                f"{source} was made for another model: its {name} is {getattr(plan, name)}, and this model's is "
                f'{getattr(config, name)}. Make a plan for this one, or use partition: "profile".'
            )
    return replace(plan, hidden_size=config.hidden_size, vocab_size=config.vocab_size)


def layer_counts(plan: Plan, layers: int, names: Namer, has_halves: bool) -> tuple[float, ...]:
    sizes: dict[str, float] = {}
    for size, count in [(0.5, 2 * layers)] * has_halves + [(1, layers)]:
        sizes |= {names(span)[-1]: size for span in stretches([size] * count)}
    # The last layer is known by what follows it, which is the same whether the layer is whole or not.
    last = {names(Stretch(layers - 0.5, layers))} if has_halves else set()
    return tuple(0.5 if stage.modules in last else sum(sizes.get(n, 0) for n in stage.modules) for stage in plan.stages)


def _require_enough_layers(settings: Settings, layers: int) -> None:
    schedule, stages, chunks = settings.schedule, settings.placement.stages, settings.placement.chunks
    if stages > layers:
        raise FlashPipeError(
            f"{stages} stages were asked for, but the model has only {layers} layers and each stage needs one. "
            f"Launch with --num_processes {layers} or fewer, and set flashpipe.num_stages to match."
        )
    if chunks > layers:
        fewer = f"Set flashpipe.num_chunks to {layers // stages}"
        fix = fewer if layers >= 2 * stages else f"Use the {schedule.without_chunks.name} schedule"
        raise FlashPipeError(
            f"The {schedule.name} schedule cuts {stages} stages into {chunks} chunks, but the model has only "
            f"{layers} layers and each chunk needs one. {fix}."
        )


def _plan(cut: Sequence[range | Stretch], settings: Settings, names: Namer) -> Plan:
    return Plan(
        tuple(StagePlan(names(span), len(settings.placement.ranks(chunk))) for chunk, span in enumerate(cut)),
        schedule=settings.schedule.name,
        num_microbatches=settings.microbatches,
        slice_tokens=settings.slice_tokens,
        batches=settings.pipelines,
        recompute="stage" if settings.recompute == "auto" and settings.schedule.holds_all else settings.recompute,
    )


def _checked_plan(plan: Plan, settings: Settings, layers: int, names: Namer, has_halves: bool) -> Plan:
    """The file's predictions are kept only if it is run as it was made."""
    counts, placement, path = layer_counts(plan, layers, names, has_halves), settings.placement, settings.partition
    for number, (stage, span) in enumerate(zip(plan.stages, stretches(counts), strict=True)):
        is_last = number == len(counts) - 1
        if not span.start < span.stop <= layers or stage.modules != names(span) or (is_last and span.stop != layers):
            raise FlashPipeError(
                f"{path} was made for another model: stages[{number}].modules doesn't continue this model's "
                f'{layers} layers in order. Make a plan for this one, or use partition: "profile".'
            )
    cut, replicas = cut_from_counts(counts, layers, placement), [stage.replicas for stage in plan.stages]
    if cut is None:
        raise FlashPipeError(
            f"{path} has {len(counts)} stages with replicas {replicas} under schedule {plan.schedule or '1f1b'}, but "
            f"this launch has {placement.chunks} stages on {placement.workers} processes under "
            f'{settings.schedule.name}. Launch as the plan says, or use partition: "profile".'
        )

    fitted = _plan(cut, settings, names)
    changes = {
        "replicas": replicas != [stage.replicas for stage in fitted.stages],
        "schedule": plan.schedule not in (None, fitted.schedule),
        "num_microbatches": plan.num_microbatches not in (None, fitted.num_microbatches),
        "recompute": settings.recompute not in ("auto", plan.recompute),
        "slice_tokens": not settings.open_slices and plan.slice_tokens != settings.slice_tokens,
    }
    if not (changed := [name for name, differs in changes.items() if differs]):
        return replace(plan, schedule=fitted.schedule, num_microbatches=fitted.num_microbatches)
    warnings.warn(f"{path} was made for another {' and '.join(changed)}, so only its cut is used.", stacklevel=1)
    return replace(fitted, hidden_size=plan.hidden_size, vocab_size=plan.vocab_size)
