"""Says, when a card's memory runs out, what the plan expected and which setting to change."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from hf_flashpipe.distributed.ranks import own_rank
from hf_flashpipe.planner.advice import format_bytes

_LOWERED_SHARE = 0.85  # of the memory that was planned for, to suggest in its place
_LESS_ON_A_STAGE = "use more stages, or train LoRA adapters"


@dataclass(frozen=True)
class Expectation:
    """The plan for this rank's latest batch."""

    peak_bytes: int | None
    device_bytes: int | None
    recompute: str
    recomputes_all: bool = False

    def describe(self) -> str:
        if self.peak_bytes is None or self.device_bytes is None:
            return "Its memory was not predicted."
        return (
            f"The plan expected a peak of {format_bytes(self.peak_bytes)} of {format_bytes(self.device_bytes)}, "
            f'with recompute "{self.recompute}".'
        )

    def advise(self) -> str:
        if self.recompute in ("none", "selective"):
            return 'Set flashpipe.recompute to "auto" or "layer".'
        if self.recompute == "auto" and not self.recomputes_all and self.device_bytes:
            lowered = int(round(_LOWERED_SHARE * self.device_bytes, -6))
            return f'Set flashpipe.device_memory to {lowered:_}, so that it plans for less, or recompute to "layer".'
        return (
            "Raise flashpipe.num_microbatches, lower flashpipe.slice_tokens, shorten the documents (data.max_length), "
            f"{_LESS_ON_A_STAGE}."
        )


@contextlib.contextmanager
def explaining_out_of_memory(
    doing: str, expected: Expectation, *, in_a_pass: bool = False, fixes: str = ""
) -> Iterator[None]:
    """The error keeps its type, which callers may catch. Recomputation helps only `in_a_pass`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        advice = expected.advise() if in_a_pass else f"To make it fit, {fixes}{_LESS_ON_A_STAGE}."
        raise torch.OutOfMemoryError(
            f"Rank {own_rank()} ran out of memory {doing}. {expected.describe()} {advice} torch says: {error}"
        ) from error


def explain_steps(optimizer: Optimizer, expected: Callable[[], Expectation]) -> None:
    """Its first step makes its state. The new `step` stays a method, as learning-rate schedulers require."""
    stock = optimizer.step
    if hasattr(stock, "explains_memory"):
        return

    @functools.wraps(stock)
    def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with explaining_out_of_memory("in the optimizer's step", expected(), fixes="use a fused optimizer, "):
            return stock(*args, **kwargs)

    vars(step)["explains_memory"] = True
    vars(optimizer)["step"] = types.MethodType(step, optimizer)
