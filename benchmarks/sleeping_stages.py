"""The real executor and transport on stages that sleep, so that many fit on few cores."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.distributed.network import Network
from hf_flashpipe.distributed.ranks import count_ranks, gather_objects, own_rank
from hf_flashpipe.planner.costs import Recomputation
from hf_flashpipe.planner.simulator import ChunkTimes, Size
from hf_flashpipe.runtime.batch import Batch, Score, StepOptions, Unscored
from hf_flashpipe.runtime.layers.linear import WeightGradient, WeightGradientRouter
from hf_flashpipe.runtime.pipedream import PipeDreamRunner
from hf_flashpipe.runtime.runner import Runner
from hf_flashpipe.schedules.build import Deferrals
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
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, chunk: "SleepingChunk", size: Size | None) -> Tensor:
        ctx.chunk, ctx.times = chunk, chunk.times.for_slice(size) if size else chunk.times
        _sleep(ctx.times.forward)
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        chunk, times = ctx.chunk, ctx.times
        _sleep(times.backward - times.weight_backward)
        chunk.router.route(_SleepingGradient(chunk.weight, gradient, gradient, times.weight_backward))
        return gradient, None, None, None


class SleepingChunk:
    def __init__(self, is_last: bool) -> None:
        self.times, self.head = ChunkTimes(0, 0), nn.Identity() if is_last else None
        self.weight, self.router = nn.Parameter(torch.zeros(1)), WeightGradientRouter()

    def parameters(self) -> list[Tensor]:
        return [self.weight]

    def head_parameters(self) -> list[Tensor]:
        return []

    def empty_input(self, microbatch: Size | None) -> Tensor:
        return torch.zeros(_ACTIVATION)

    empty_output = empty_input

    def forward(self, microbatch: Size | None, activation: Tensor | None, recomputation: Recomputation) -> Tensor:
        hidden = torch.zeros(_ACTIVATION) if activation is None else activation
        return _Sleep.apply(hidden, self.weight, self, microbatch)

    def compile_layers(self, router: WeightGradientRouter | None = None, /, **options: Any) -> None:
        """It has none."""


class _NoLoss(Unscored):
    def score(self, head: nn.Module, output: Tensor, microbatch: Any, autocast: torch.autocast) -> Score:
        return Score(torch.zeros(()), torch.zeros_like(output))


def step_seconds(
    name: str, microbatches: int, seconds: float, *, steps: int, vertical_sync: bool = False, recompute: bool = False
) -> float:
    """A rank's forward and each half of its backward take `seconds`, however many chunks it has."""
    chunks = SCHEDULES[name].placement([1] * count_ranks()).chunks
    each = seconds * count_ranks() / chunks
    times = [ChunkTimes(each, 2 * each, each)] * chunks
    return emulate(name, microbatches, times, steps=steps, vertical_sync=vertical_sync, recompute=recompute)


def emulate(
    name: str,
    microbatches: int,
    times: Sequence[ChunkTimes],
    *,
    steps: int,
    deferrals: Deferrals = (),
    vertical_sync: bool = False,
    recompute: bool = False,
    slices: Sequence[Size] = (),
) -> float:
    """Collective: the slowest rank's mean step. The arguments are `simulate`'s. Transfers are real, and tiny."""
    schedule, stages = SCHEDULES[name], count_ranks()
    network = Network(schedule.placement([1] * stages), torch.device("cpu"))
    last = network.placement.chunks - 1
    chunks = {number: SleepingChunk(number == last) for number in network.own_chunks}
    runner = (
        Runner(schedule, chunks, network)
        if schedule.flushes
        else PipeDreamRunner(schedule, chunks, network, vertical_sync)
    )
    most_deferred = deferrals[own_rank()] if deferrals else None
    recompute |= any(times[number].rerun for number in chunks)
    options = StepOptions([Recomputation()] * (last + 1), recompute, most_deferred=most_deferred)
    chains = (len(slices),) * microbatches if slices else ()
    sizes: list[Size | None] = [*slices] or [None]
    batch = Batch(sizes * microbatches, _NoLoss(), chains=chains, options=options)
    optimizer = torch.optim.SGD(runner.parameters())
    runner.use(optimizer)
    for chunk in chunks.values():
        chunk.router = runner.executor.router

    def train(count: int) -> None:
        for _ in range(count):
            runner.train(batch).backward()
            optimizer.step()
            _sleep(sum(chunk.times.update for chunk in chunks.values()))

    train(1)  # builds and verifies the program
    for number, chunk in chunks.items():
        chunk.times = times[number]
    train(0 if schedule.flushes else 2 * max(schedule.lags(stages, vertical_sync)) + 1)  # to the steady state
    start = time.perf_counter()
    train(steps)
    elapsed = time.perf_counter() - start
    runner.drain()
    return max(gather_objects(elapsed)) / steps
