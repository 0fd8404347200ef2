"""The real executor and transport on stages that sleep, so that many fit on few cores."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.runtime.linear import WeightGradient, WeightGradientRouter
from hf_flashpipe.runtime.network import Network
from hf_flashpipe.runtime.pipedream import PipeDreamRunner
from hf_flashpipe.runtime.ranks import count_ranks, gather_objects
from hf_flashpipe.runtime.runner import Batch, Runner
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
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, stage: "SleepingStage") -> Tensor:
        ctx.stage = stage
        _sleep(stage.seconds)
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        stage = ctx.stage
        _sleep(stage.seconds)
        stage.router.route(_SleepingGradient(stage.weight, gradient, gradient, stage.seconds))
        return gradient, None, None


class SleepingStage:
    """The forward and each half of the backward take `seconds`."""

    def __init__(self, seconds: float, is_last: bool) -> None:
        self.seconds, self.is_last = seconds, is_last
        self.weight, self.router = nn.Parameter(torch.zeros(1)), WeightGradientRouter()

    def parameters(self) -> list[Tensor]:
        return [self.weight]

    def loss_parameters(self) -> list[Tensor]:
        return []

    def empty_input(self, microbatch: None) -> Tensor:
        return torch.zeros(_ACTIVATION)

    empty_output = empty_input

    def forward(self, microbatch: None, activation: Tensor | None) -> Tensor:
        return _Sleep.apply(torch.zeros(_ACTIVATION) if activation is None else activation, self.weight, self)

    def loss(self, microbatch: None, output: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros(()), torch.zeros_like(output)


def step_seconds(
    name: str, microbatches: int, seconds: float, *, steps: int, vertical_sync: bool = False, recompute: bool = False
) -> float:
    """Collective: the slowest rank's mean. A rank's forward takes `seconds`, however many chunks it has."""
    schedule, depth = SCHEDULES[name], count_ranks()
    network = Network(schedule.layout([1] * depth), torch.device("cpu"))
    chunks, last = network.own_stages, network.layout.stages - 1
    stages = {number: SleepingStage(0, number == last) for number in chunks}
    runner = (
        Runner(schedule, stages, network)
        if schedule.flushes
        else PipeDreamRunner(schedule, stages, network, vertical_sync)
    )
    runner.executor.recompute_stages = recompute
    optimizer = torch.optim.SGD(runner.parameters())
    runner.use(optimizer)
    for stage in stages.values():
        stage.router = runner.executor.router

    def train(count: int) -> None:
        for _ in range(count):
            runner.train(Batch([None] * microbatches)).backward()
            optimizer.step()

    train(1)  # builds and verifies the program
    for stage in stages.values():
        stage.seconds = seconds / len(chunks)
    train(0 if schedule.flushes else 2 * max(schedule.lags(depth, vertical_sync)) + 1)  # to the steady state
    start = time.perf_counter()
    train(steps)
    elapsed = time.perf_counter() - start
    runner.drain()
    return max(gather_objects(elapsed)) / steps
