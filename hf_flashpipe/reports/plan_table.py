"""A plan as text."""

import re
from collections.abc import Callable, Sequence

from hf_flashpipe.planner.advice import format_bytes
from hf_flashpipe.planner.plan import Baseline, Plan, StagePlan
from hf_flashpipe.reports.tables import format_table

_HALF = re.compile(r"\.(\d+\.\w+)$")


def format_plan(plan: Plan) -> str:
    """A row for each stage."""
    columns = {
        "stage": [str(number) for number in range(len(plan.stages))],
        "layers": [f"{count_layers(stage):g}" for stage in plan.stages],
        "modules": [_describe_modules(stage) for stage in plan.stages],
        "replicas": [str(stage.replicas) for stage in plan.stages],
        "recomputed": [_describe_recomputation(plan, stage) for stage in plan.stages],
        "ms per micro-batch": ["not timed" if s.seconds is None else f"{s.seconds * 1e3:,.1f}" for s in plan.stages],
    }
    if any(stage.most_deferred is not None for stage in plan.stages):
        columns["most deferred"] = ["all" if s.most_deferred is None else str(s.most_deferred) for s in plan.stages]
    if any(stage.peak_bytes for stage in plan.stages):
        columns["peak memory"] = [_describe_memory(stage) for stage in plan.stages]
    return format_table(list(columns), zip(*columns.values(), strict=True))


def format_forecast(plan: Plan) -> str:
    """The predicted step, beside other ways to run it. Empty for a plan that was not timed."""
    if plan.step_seconds is None or plan.bubble is None:
        return ""
    rows = [("this plan", _seconds(plan.step_seconds), f"{plan.bubble:.1%}", "")]
    if even := plan.even_split:
        checkpoints = ", every layer checkpointed" * (even.recompute == "layer")
        rows.append(_compare(f"even split into {even.stages}{checkpoints}", even, plan.step_seconds))
    if parallel := plan.data_parallel:
        rows.append(_compare("plain data parallelism", parallel, plan.step_seconds))
    paragraphs = [format_table(("predicted", "step", "bubble", "beside this plan"), rows)]

    if len(plan.stages) == 1 and plan.stages[0].replicas > 1:
        paragraphs.append("This plan is plain data parallelism: one stage, on every worker.")
    elif len(plan.stages) > 1 and parallel and parallel.fits and parallel.step_seconds < plan.step_seconds:
        paragraphs.append("Plain data parallelism would be faster here. For that, set num_stages to 1.")
    if (traffic := plan.traffic) and traffic.fsdp:
        paragraphs.append(
            f"Sent per step: {format_bytes(traffic.pipeline)}. DDP would send {format_bytes(traffic.ddp)}, "
            f"and FSDP at least {format_bytes(traffic.fsdp)}."
        )
    return "\n\n".join(paragraphs)


def format_settings(plan: Plan) -> str:
    each = f" in each of {plan.batches} pipelines" * (plan.batches > 1)
    microbatches = plan.num_microbatches or "auto"
    slices = f", slices of up to {plan.slice_tokens:,} tokens" if plan.slice_tokens else ""
    return f"schedule {plan.schedule}, micro-batches {microbatches}{each}{slices}, recompute {plan.recompute}"


def format_outcome(plan: Plan, step_seconds: float, peak_bytes: Sequence[int | None]) -> str:
    """Predicted beside measured. `peak_bytes` is by stage."""

    def row(name: str, predicted: float | None, measured: float | None, show: Callable[[float], str]) -> list[str]:
        error = f"{predicted / measured - 1:+.0%}" if predicted and measured else ""
        return [name, show(predicted) if predicted else "none", show(measured) if measured else "on a GPU only", error]

    rows = [row("step", plan.step_seconds, step_seconds, _seconds)]
    for number, (stage, measured) in enumerate(zip(plan.stages, peak_bytes, strict=True)):
        rows.append(row(f"stage {number}, peak memory", stage.peak_bytes, measured, format_bytes))
    return format_table(("", "predicted", "measured", "error"), rows)


def _compare(name: str, other: Baseline, step_seconds: float) -> tuple[str, str, str, str]:
    if not other.fits:
        return name, "", "", "doesn't fit"
    ratio = f"{other.step_seconds / step_seconds:.2f}x the time" if step_seconds else ""
    return name, _seconds(other.step_seconds), f"{other.bubble:.1%}", ratio


def _seconds(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def _describe_recomputation(plan: Plan, stage: StagePlan) -> str:
    count = stage.recomputed_layers
    if count is None or plan.recompute == "stage":
        return {"auto": "as needed", "layer": "every layer"}.get(plan.recompute, plan.recompute)
    whole = ["stage"] * stage.recomputes_stage + [f"{count} layer{'s' * (count > 1)}"] * bool(count)
    return ", ".join(whole + [f"{stage.selective_layers} selective"] * bool(stage.selective_layers)) or "none"


def _describe_memory(stage: StagePlan) -> str:
    device = f" of {format_bytes(stage.device_bytes)}" if stage.device_bytes else ""
    return format_bytes(stage.peak_bytes) + device if stage.peak_bytes is not None else ""


def _short_names(stage: StagePlan) -> list[str]:
    """Half a layer is "4.mlp"."""
    return [half[1] if (half := _HALF.search(name)) else name.rpartition(".")[2] for name in stage.modules]


def count_layers(stage: StagePlan) -> float:
    halves = sum(bool(_HALF.search(name)) for name in stage.modules)
    return len(_layer_numbers(stage)) + halves / 2 or len(stage.modules)


def _layer_numbers(stage: StagePlan) -> list[str]:
    return [name for name in _short_names(stage) if name.isdigit()]


def _describe_modules(stage: StagePlan) -> str:
    names, numbers = _short_names(stage), _layer_numbers(stage)
    if not numbers:
        return ", ".join(names) if len(names) < 4 else f"{names[0]} to {names[-1]}"
    layers = f"layers {numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else f"layer {numbers[0]}"
    first = names.index(numbers[0])
    return ", ".join([*names[:first], layers, *names[first + len(numbers) :]])
