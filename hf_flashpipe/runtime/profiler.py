"""Times a stage through the same calls that the executor makes."""

import time
from typing import TypeVar

import torch

from hf_flashpipe.planner.profile import Timing
from hf_flashpipe.runtime.ranks import gather_objects
from hf_flashpipe.runtime.stage import Stage

Microbatch = TypeVar("Microbatch")

_REPEATS = 4


def time_stage(stage: Stage[Microbatch], microbatch: Microbatch, *, is_first: bool) -> Timing:
    """The least time seen on each rank, as noise only adds, then the mean over ranks, so that all get one answer.

    The loss counts as forward time, gradient included: that is when the executor computes it.
    """
    output_grad = stage.empty_output(microbatch).normal_(std=1e-3)

    def now() -> float:
        if output_grad.is_cuda:
            torch.cuda.synchronize(output_grad.device)
        return time.perf_counter() * 1000

    runs = []
    for _ in range(_REPEATS):
        activation = None if is_first else stage.empty_input(microbatch).normal_().requires_grad_()
        start = now()
        output = stage.forward(microbatch, activation)
        gradient = stage.loss(microbatch, output)[1] if stage.is_last else output_grad
        middle = now()
        output.backward(gradient)
        runs.append((middle - start, now() - middle))

    # The first run compiles kernels, and has no earlier gradients to add to.
    fastest = [min(times) for times in zip(*runs[1:], strict=True)]
    return Timing(*(sum(times) / len(times) for times in zip(*gather_objects(fastest), strict=True)))
