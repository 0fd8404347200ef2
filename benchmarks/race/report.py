"""The table of a race."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoConfig

from benchmarks.measure import print_row
from benchmarks.race.entries import Entry
from benchmarks.race.job import Job, Result, count_labels, count_tokens
from hf_flashpipe.kernels.tuning.timing import DEVICE, median_seconds
from hf_flashpipe.models.weights.loading import Pretrained

_WIDTHS = (10, 48, 8, 11, 11, 6, 8, 10, 7)


def _product_flops(job: Job) -> float:
    """One device's, or one thread's, on a product as large as an MLP's."""
    torch.set_num_threads(1)
    config = AutoConfig.from_pretrained(job.model)
    options: dict[str, Any] = {"device": DEVICE, "dtype": torch.bfloat16 if job.bf16 else torch.float32}
    left, right = (torch.randn(rows, config.hidden_size, **options) for rows in (2048, config.intermediate_size))
    return 2 * left.numel() * len(right) / median_seconds({"": lambda: left @ right.T}, rounds=9)[""]


def print_share_of_limit(job: Job, runs: list[Result], processes: int) -> None:
    """The limit counts the linear layers alone, with the head on every token."""
    model = Pretrained(job.model).empty_model()
    weights = sum(module.weight.numel() for module in model.modules() if isinstance(module, torch.nn.Linear))
    flops, rows = _product_flops(job), [row for batch in job.batches[1:] for row in batch]
    limit = processes * flops / (6 * weights)
    print(
        f"\nMatrix products run at {flops / 1e9:,.0f} GFLOP/s a process, which would allow {limit:,.0f} tokens/s. "
        f"flashpipe reaches {statistics.median(_speeds(job, runs)) / limit:.0%} of that, with logits for "
        f"{count_labels(rows) / count_tokens(rows):.0%} of the tokens."
    )


def _speeds(job: Job, runs: Sequence[Result]) -> list[float]:
    return [sum(map(count_tokens, job.batches[1:])) / sum(run.seconds) for run in runs if run.seconds]


def _ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The mean of each round's, in which the two ran close together, and its standard error."""
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    error = f" ± {statistics.stdev(ratios) / math.sqrt(len(ratios)):.2f}" if len(ratios) > 1 else ""
    return f"{statistics.fmean(ratios):.2f}{error}"


def print_table(results: dict[Entry, list[Result]], jobs: dict[str, Job]) -> bool:
    """Returns whether all of ours ran, and all losses agree with ours."""
    print_row(
        ("heat", "contender", "tokens/s", "spread", "ours / it", "target", "peak GB", "MB a step", "loss"), _WIDTHS
    )
    agreed = True
    for entry, runs in results.items():
        job, ours = jobs[entry.heat], next(own for first, own in results.items() if first.heat == entry.heat)
        speeds, our_speeds = _speeds(job, runs), _speeds(job, ours)
        if len(speeds) < len(runs) or len(our_speeds) < len(ours):
            print_row(
                (entry.heat, entry.name, next(run.note for run in [*runs, *ours] if not run.seconds)), _WIDTHS[:3]
            )
            agreed &= runs is not ours
            continue
        pairs = (pair for run in runs for pair in zip(run.losses, ours[0].losses, strict=True))
        agrees = all(math.isclose(*pair, rel_tol=1e-2 if job.bf16 else 1e-4) for pair in pairs)
        agreed &= agrees or not entry.same_loss
        cells = [
            f"{statistics.median(speeds):,.0f}",
            f"{min(speeds):,.0f}-{max(speeds):,.0f}",
            _ratio(our_speeds, speeds),
            entry.target or "",
            f"{max(run.peak_bytes for run in runs) / 1e9:.2f}",
            f"{statistics.median(sent for run in runs for sent in run.bytes_sent) / 1e6:,.0f}",
            f"{runs[0].losses[-1]:.4f}" + " DIFFERS" * (entry.same_loss and not agrees),
        ]
        print_row([entry.heat, entry.name, *cells], _WIDTHS)
    return agreed
