"""The single pass, which has computed its gradients before the callers say what they multiply their losses by."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.pipeline.calls.switches import Switches
from hf_flashpipe.pipeline.pipeline import Pipeline, StepResult
from hf_flashpipe.runtime.batch import Batch

Scales = tuple[float, ...]  # by batch

_ROUNDING = 1e-6


class Step:
    """If the scales are not in proportion to those that it was run with, it runs again. Its methods are collective."""

    def __init__(self, pipeline: Pipeline, batch: Batch, scales: Scales | None) -> None:
        self.pipeline = pipeline
        self.batch = batch
        self.scales = scales if batch.scaled else None  # None: all 1
        self.autocast_dtype = pipeline.arithmetic()
        self._switches = Switches(pipeline.model)
        self._loss: Tensor | None = None  # whose backward releases the gradients

    def forward(self) -> StepResult:
        batch = self.batch.scaled(self.scales) if self.batch.scaled and self.scales else self.batch
        result = self.pipeline.run(batch, self.autocast_dtype)
        self._loss = result.loss
        return result

    def needs_another_run(self, scales: Scales) -> bool:
        if not all(map(math.isfinite, scales)):
            return False
        ratios = self._ratios(scales)
        # In float16 the size of the scale matters too, as that is what keeps small gradients from vanishing.
        is_far = self._is_float16 and (self.scales or self.best_guess(scales)) and not 0.5 < abs(ratios[0]) < 2
        return bool(is_far) or not _are_equal(ratios)

    def best_guess(self, scales: Scales) -> Scales | None:
        """What the next step should run with, if its callers do as this one's have."""
        is_of_use = not _are_equal(scales) or (self._is_float16 and abs(scales[0]) > 1)
        return scales if is_of_use and all(scale and math.isfinite(scale) for scale in scales) else None

    def backward(self, scales: Scales) -> None:
        if self.needs_another_run(scales):
            self._run_again(scales)
            factor = 1.0
        else:
            factor = math.fsum(self._ratios(scales)) / len(scales) if all(map(math.isfinite, scales)) else math.nan
        loss, self._loss = self._loss, None
        assert loss is not None
        torch.autograd.backward(loss, torch.full_like(loss, factor))

    def _run_again(self, scales: Scales) -> None:
        if self.batch.scaled is None:
            raise FlashPipeError(
                f"The processes multiply their losses by {list(scales)}, but a cut nn.Sequential has computed its "
                "gradients by then. Use one factor on all processes, and bf16 in place of fp16."
            )
        self._loss = None  # which frees the first run's gradients
        self.pipeline.tokens_trained -= self.batch.tokens
        with self._switches.restored(), torch.enable_grad():
            self._loss = self.pipeline.run(self.batch.scaled(scales), self.autocast_dtype).loss

    def _ratios(self, scales: Scales) -> Scales:
        return tuple(new / old for new, old in zip(scales, self.scales, strict=True)) if self.scales else scales

    @property
    def _is_float16(self) -> bool:
        return (self.autocast_dtype or getattr(self.pipeline.cut, "activation_dtype", None)) == torch.float16


def _are_equal(values: Sequence[float]) -> bool:
    return all(math.isclose(value, values[0], rel_tol=_ROUNDING) for value in values)
