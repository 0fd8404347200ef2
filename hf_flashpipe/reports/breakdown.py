"""A trace as a Chrome or Perfetto file, and as GPipe's breakdown of each rank's time."""

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from hf_flashpipe.reports.tables import format_table
from hf_flashpipe.trace import Span

FORMAT_VERSION = 1

Trace = Sequence[Sequence[Span]]  # by rank


@dataclass(frozen=True)
class Breakdown:
    """Seconds. They add up to the time from the first action on any rank to the last."""

    compute: float
    recompute: float
    transfer: float  # waiting for a result that was already computed, and for gradient sums
    imbalance: float  # the busiest rank's work beyond this one's
    bubble: float  # all other idle time
    optimizer: float


def break_down(trace: Trace) -> list[Breakdown]:
    every = [span for spans in trace for span in spans]
    elapsed = max((span.end for span in every), default=0) - min((span.start for span in every), default=0)
    computed_at = {span.name: span.end for span in every if span.kind == "compute"}
    work = [_work(spans) for spans in trace]
    rows = []
    for spans, (compute, recompute, optimizer) in zip(trace, work, strict=True):
        waits = (span for span in spans if span.kind == "wait")
        transfer = sum(max(0.0, wait.end - max(wait.start, computed_at.get(wait.name, 0))) for wait in waits)
        transfer += _total(spans, "sync")
        busy = compute + recompute + optimizer
        idle = max(0.0, elapsed - busy - transfer)
        imbalance = min(idle, max(map(sum, work)) - busy)
        rows.append(Breakdown(compute, recompute, transfer, imbalance, idle - imbalance, optimizer))
    return rows


def format_breakdown(trace: Trace) -> str:
    rows = [
        [rank, *(f"{part / (sum(parts) or 1):.1%}" for part in parts), f"{sum(parts):.3f}"]
        for rank, parts in enumerate(map(astuple, break_down(trace)))
    ]
    return format_table(["rank", *(field.name for field in fields(Breakdown)), "seconds"], rows)


def write_chrome_trace(trace: Trace, path: Path) -> None:
    origin = min((span.start for spans in trace for span in spans), default=0)
    events: list[dict[str, object]] = []
    for rank, spans in enumerate(trace):
        row = {"pid": 0, "tid": rank}
        events.append({**row, "ph": "M", "name": "thread_name", "args": {"name": f"rank {rank}"}})
        for span in spans:
            name = f"wait for {span.name}" if span.kind == "wait" else span.name
            start, end = (round((time - origin) * 1e6) for time in (span.start, span.end))
            events.append({**row, "ph": "X", "cat": span.kind, "name": name, "ts": start, "dur": end - start})
    breakdown = [vars(row) for row in break_down(trace)]
    path.parent.mkdir(parents=True, exist_ok=True)
    content = {"format_version": FORMAT_VERSION, "traceEvents": events, "breakdown": breakdown}
    path.write_text(json.dumps(content), "utf-8")


def _total(spans: Sequence[Span], kind: str) -> float:
    return sum(span.end - span.start for span in spans if span.kind == kind)


def _work(spans: Sequence[Span]) -> tuple[float, float, float]:
    """A layer is recomputed inside a backward, and a whole stage before it. Spans are in the order of their ends."""
    nested, recomputed = 0.0, []
    for span in spans:
        if span.kind == "recompute":
            recomputed.append(span)
        elif span.kind == "compute":
            nested += sum(inner.end - inner.start for inner in recomputed if inner.start >= span.start)
            recomputed = []
    return _total(spans, "compute") - nested, _total(spans, "recompute"), _total(spans, "optimizer")
