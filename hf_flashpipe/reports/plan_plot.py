"""A plan's simulated step and its memory, as one picture."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.planner.hardware import GIB, USABLE_SHARE
from hf_flashpipe.planner.plan import Memory, Plan
from hf_flashpipe.planner.simulator import Timeline

# Okabe and Ito's colours, which readers with any kind of colour vision can tell apart.
_TIME_COLOURS = {
    "forward": "#56B4E9",
    "backward": "#0072B2",
    "weight gradient": "#009E73",
    "recompute": "#E69F00",
    "sync": "#D55E00",
    "optimizer": "#999999",
}
_MEMORY_COLOURS = ("#0072B2", "#56B4E9", "#999999", "#CC79A7", "#E69F00", "#009E73", "#937860")
_MOST_LABELS = 32
_LEAST_NUMBERED = 0.012  # of the step


def plot_plan(plan: Plan, timeline: Timeline, title: str, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise FlashPipeError("--plot needs matplotlib. Install it with: pip install 'hf_flashpipe[plot]'") from error

    figure = Figure(figsize=(13, 2.2 + 0.32 * min(timeline.placement.workers, _MOST_LABELS)), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    time_axes, memory_axes = figure.subplots(1, 2, sharey=True, width_ratios=(2.2, 1))
    _draw_time(time_axes, plan, timeline)
    _draw_memory(memory_axes, plan, timeline)
    for axes, columns in ((time_axes, 6), (memory_axes, 3)):
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=4, ncols=columns, frameon=False)
    try:
        figure.savefig(path, dpi=110)
    except (OSError, ValueError) as error:
        raise FlashPipeError(f"Can't write the plot to {path}: {error}. Give a .png, .svg or .pdf file.") from error


def _draw_time(axes: Any, plan: Plan, timeline: Timeline) -> None:
    placement = timeline.placement
    for kind, colour in _TIME_COLOURS.items():
        if spans := [span for span in timeline.spans if span.kind == kind and span.end > span.start]:
            bars: dict[int, list[tuple[float, float]]] = {}
            for span in spans:
                bars.setdefault(span.rank, []).append((span.start, span.end - span.start))
            outline = 0.4 if len(spans) < 100 * placement.workers else 0
            for place, (rank, own) in enumerate(bars.items()):
                label = None if place else kind
                axes.broken_barh(
                    own, (rank - 0.4, 0.8), color=colour, edgecolor="white", linewidth=outline, label=label
                )

    if placement.chains:
        _number_slices(axes, timeline)

    ranks = range(0, placement.workers, -(-placement.workers // _MOST_LABELS))
    axes.set_yticks(ranks, [f"stage {' + '.join(map(str, placement.chunks_of(rank)))}" for rank in ranks])
    axes.set(xlabel="seconds", xlim=(0, None), ylim=(placement.workers - 0.5, -0.5))
    slices = f" of up to {plan.slice_tokens:,} tokens" if placement.chains else ""
    step = f"{plan.schedule}, {plan.num_microbatches} micro-batches{slices}: {timeline.step_seconds:.3g} s a step"
    axes.set_title(f"{step}, {timeline.bubble:.0%} idle", loc="left")


def _number_slices(axes: Any, timeline: Timeline) -> None:
    """By their place in their document, wherever a bar has room, which shows that the backwards run in reverse."""
    for span in timeline.spans:
        if span.kind in ("forward", "backward") and span.end - span.start > _LEAST_NUMBERED * timeline.step_seconds:
            assert span.microbatch is not None
            number = timeline.placement.chain_of(span.microbatch).index(span.microbatch) + 1
            colour = "white" if span.kind == "backward" else "black"
            axes.text((span.start + span.end) / 2, span.rank, number, ha="center", va="center", size=6, color=colour)


def _draw_memory(axes: Any, plan: Plan, timeline: Timeline) -> None:
    placement = timeline.placement
    stages = [plan.stages[placement.chunks_of(rank)[0]] for rank in range(placement.workers)]
    ends = [0.0] * len(stages)
    for field, colour in zip(fields(Memory), _MEMORY_COLOURS, strict=True):
        sizes = [getattr(stage.memory, field.name) / GIB for stage in stages]
        if any(sizes):
            axes.barh(range(len(stages)), sizes, left=ends, color=colour, label=field.name)
            ends = [end + size for end, size in zip(ends, sizes, strict=True)]
    if device := min(stage.device_bytes or 0 for stage in stages):
        axes.axvline(USABLE_SHARE * device / GIB, color="black", linestyle=":", label="usable")
        axes.axvline(device / GIB, color="black", label="device")
    axes.set_xlabel("GiB")
    axes.set_title("Peak memory", loc="left")
