"""The real executor and transport on stages that sleep, so that many fit on few cores."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.distributed.network import Network
from hf_flashpipe.distributed.ranks import count_ranks, gather_objects
from hf_flashpipe.layers.linear import WeightGradient, WeightGradientRouter
from hf_flashpipe.planner.costs import Recomputation
from hf_flashpipe.runtime.batch import Batch, Score, StepOptions
from hf_flashpipe.runtime.pipedream import PipeDreamRunner
from hf_flashpipe.runtime.runner import Runner
from hf_flashpipe.schedules.catalogue import SCHEDULES

_ACTIVATION = (16, 256)


def _sleep(seconds: float) -> None:
    if seconds:  # even time.sleep(0) takes a while
        time.sleep(seconds)


@dataclass(frozen=True)
class _SleepingGradient(WeightGradient):
    seconds: float

    def accumulate(self) -> None:
        _sleep(self.seconds)


class _Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, chunk: "SleepingChunk") -> Tensor:
        ctx.chunk = chunk
        _sleep(chunk.seconds)
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        chunk = ctx.chunk
        _sleep(chunk.seconds)
        chunk.router.route(_SleepingGradient(chunk.weight, gradient, gradient, chunk.seconds))
        return gradient, None, None


class SleepingChunk:
    """The forward and each half of the backward take `seconds`."""

    def __init__(self, seconds: float, is_last: bool) -> None:
        self.seconds, self.head = seconds, nn.Identity() if is_last else None
        self.weight, self.router = nn.Parameter(torch.zeros(1)), WeightGradientRouter()

    def parameters(self) -> list[Tensor]:
        return [self.weight]

    def head_parameters(self) -> list[Tensor]:
        return []

    def empty_input(self, microbatch: None) -> Tensor:
        return torch.zeros(_ACTIVATION)

    empty_output = empty_input

    def forward(self, microbatch: None, activation: Tensor | None, recomputation: Recomputation) -> Tensor:
        return _Sleep.apply(torch.zeros(_ACTIVATION) if activation is None else activation, self.weight, self)

    def compile_layers(self, **options: Any) -> None:
        """It has none."""


class _NoLoss:
    def score(self, head: nn.Module, output: Tensor, microbatch: None, autocast: torch.autocast) -> Score:
        return Score(torch.zeros(()), torch.zeros_like(output))


def step_seconds(
    name: str, microbatches: int, seconds: float, *, steps: int, vertical_sync: bool = False, recompute: bool = False
) -> float:
    """Collective: the slowest rank's mean. A rank's forward takes `seconds`, however many chunks it has."""
    schedule, stages = SCHEDULES[name], count_ranks()
    network = Network(schedule.placement([1] * stages), torch.device("cpu"))
    last = network.placement.chunks - 1
    chunks = {number: SleepingChunk(0, number == last) for number in network.own_chunks}
    runner = (
        Runner(schedule, chunks, network)
        if schedule.flushes
        else PipeDreamRunner(schedule, chunks, network, vertical_sync)
    )
    batch = Batch([None] * microbatches, _NoLoss(), options=StepOptions([Recomputation()] * (last + 1), recompute))
    optimizer = torch.optim.SGD(runner.parameters())
    runner.use(optimizer)
    for chunk in chunks.values():
        chunk.router = runner.executor.router

    def train(count: int) -> None:
        for _ in range(count):
            runner.train(batch).backward()
            optimizer.step()

    train(1)  # builds and verifies the program
    for chunk in chunks.values():
        chunk.seconds = seconds / len(chunks)
    train(0 if schedule.flushes else 2 * max(schedule.lags(stages, vertical_sync)) + 1)  # to the steady state
    start = time.perf_counter()
    train(steps)
    elapsed = time.perf_counter() - start
    runner.drain()
    return max(gather_objects(elapsed)) / steps
