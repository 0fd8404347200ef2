"""The calls of one model whose backward may still come, and the work that follows a caller's backward."""

import itertools
import math
import statistics
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_flashpipe.distributed.ranks import count_ranks, gather_objects, own_rank
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import Family
from hf_flashpipe.pipeline.calls.backbone import BackboneCall
from hf_flashpipe.pipeline.calls.graph import ONLY_A_PLAIN_BACKWARD, attach_exports, attach_loss
from hf_flashpipe.pipeline.calls.head_gradients import HeadGradients
from hf_flashpipe.pipeline.calls.steps import Scales, Step
from hf_flashpipe.pipeline.notices import say_once
from hf_flashpipe.pipeline.pipeline import Pipeline, StepResult
from hf_flashpipe.runtime import gradients
from hf_flashpipe.runtime.activations import Exports, Field

# From the gradient of the last hidden state to those of the trained weights, without the pipeline.
OwnBackward = Callable[[Tensor], Sequence[Tensor | None]]

_CHANGED = "The model's weights have changed since the call that this backward belongs to. Call backward before that."
_RERUNS_IN_A_ROW = 3


class _Reached(NamedTuple):
    """What one process's backward has come to. Calls go by their numbers."""

    scales: dict[int, float]  # of single passes
    norms: dict[int, dict[Field, float]]  # of the gradients of the backbone's outputs
    head: list[str]


class OpenCalls:
    """`on_reach` is called inside the caller's backward, and must see to it that all ranks `finish` after that."""

    def __init__(self, on_reach: Callable[[], None]) -> None:
        self.head = HeadGradients(on_reach)
        self._on_reach = on_reach
        self._numbers = itertools.count()
        self._calls: dict[int, BackboneCall] = {}
        self._in_a_graph = weakref.WeakValueDictionary[int, Any]()  # on this process
        self._updates = 0
        self._scales: Scales | None = None
        self._reruns = 0
        self._reached_steps: dict[int, tuple[Step, Tensor, int]] = {}
        self._reached_calls: dict[int, Exports] = {}

    @property
    def is_reached(self) -> bool:
        return bool(self._reached_steps or self._reached_calls or self.head.collected)

    @property
    def has_backbone_calls(self) -> bool:
        return bool(self._calls)

    def step(self, pipeline: Pipeline, inputs: dict[str, Any], trained: Sequence[Tensor]) -> StepResult:
        """Collective. The single pass. Its loss is a function of `trained`, if gradients are enabled."""
        self._free_dropped_calls()
        batch = pipeline.split(inputs)
        with self.head.paused():
            if not (torch.is_grad_enabled() and pipeline.settings.schedule.flushes):
                return pipeline.run(batch, pipeline.arithmetic())
            step = Step(pipeline, batch, self._scales)
            result = step.forward()
        number, updates = next(self._numbers), self._updates

        def reach(scale: Tensor) -> None:
            self._reached_steps[number] = step, scale, updates
            self._on_reach()

        return result._replace(loss=attach_loss(result.loss, trained, reach))

    def forward(
        self, call: BackboneCall, trained: Sequence[Tensor], own_backward: OwnBackward | None = None
    ) -> Exports:
        """Collective. The backbone's outputs for this process's rows, as functions of `trained`."""
        self._free_dropped_calls()
        with self.head.paused():
            exports = call.forward(self._calls.values())
        if not torch.is_grad_enabled():
            return exports
        self._calls[number := next(self._numbers)] = call
        if call.batch.seed is not None:  # another run would not have the same dropout
            own_backward = None

        def receive(field: Field, gradient: Tensor, is_plain: bool) -> Sequence[Tensor | None] | None:
            if not is_plain:
                if own_backward is None:
                    raise FlashPipeError(ONLY_A_PLAIN_BACKWARD)
                return own_backward(gradient)
            if number not in self._calls:
                raise FlashPipeError(_CHANGED)
            self._reached_calls.setdefault(number, {})[field] = gradient
            self._on_reach()
            return None

        self._in_a_graph[number] = receive
        return attach_exports(exports, trained, receive)

    def note_update(self) -> None:
        """On every rank, when the weights change."""
        self._updates += 1
        self._calls.clear()
        self.head.collect_from({})

    def forget_backward(self) -> None:
        """That of a backward which has raised."""
        self._reached_steps = {}
        self._reached_calls = {}
        self.head.collected.clear()

    def finish(self, pipeline: Pipeline) -> None:
        """Collective. Add the mean of the processes' gradients to `.grad` on the stages."""
        steps, calls = self._reached_steps, self._reached_calls
        try:
            scales = {number: float(scale) for number, (_, scale, _) in steps.items()}
            norms = {
                n: {field: float(g.norm(dtype=torch.float32)) for field, g in own.items()} for n, own in calls.items()
            }
            by_rank = gather_objects(_Reached(scales, norms, list(self.head.collected)))
            if any(theirs.scales.keys() != scales.keys() for theirs in by_rank):
                raise FlashPipeError(
                    "This backward reaches a call's .loss on only some processes, but a pipeline has summed their "
                    "gradients by then. To leave a loss out on one process, multiply it by 0."
                )
            batches = list(map(pipeline.splitter.sharing.index_of, range(count_ranks())))
            if any(theirs.norms or theirs.head for theirs in by_rank):
                self._finish_calls(pipeline, calls, by_rank, batches)
            for number, (step, _, updates) in sorted(steps.items()):
                by_batch = _by_batch([theirs.scales[number] for theirs in by_rank], batches)
                self._finish_step(step, tuple(map(statistics.mean, by_batch)), updates)
        finally:
            self.forget_backward()

    def _finish_step(self, step: Step, scales: Scales, updates: int) -> None:
        runs_again = step.needs_another_run(scales)
        if runs_again and updates != self._updates:
            raise FlashPipeError(_CHANGED)
        self._reruns = self._reruns + 1 if runs_again and step.best_guess(scales) != self._scales else 0
        if self._reruns == _RERUNS_IN_A_ROW and len(set(scales)) > 1:
            say_once(
                "the processes multiply their losses by other factors in each step, so each step runs twice. That is "
                "exact, but slow. Pass a divisor to the model as num_items_in_batch instead."
            )
        self._scales = step.best_guess(scales)
        with self.head.paused():
            step.backward(scales)

    def _finish_calls(
        self, pipeline: Pipeline, calls: Mapping[int, Exports], by_rank: Sequence[_Reached], batches: Sequence[int]
    ) -> None:
        numbers = sorted({number for theirs in by_rank for number in theirs.norms}, reverse=True)
        if not self._calls.keys() >= set(numbers):  # a script's writes are found only now
            raise FlashPipeError(_CHANGED)
        placement, held = pipeline.settings.placement, gradients.HeldGradients()
        holders, count = placement.ranks(placement.chunks - 1), len(set(batches))
        # Where the stages of a pipeline compute one loss, the head's holder has all of its gradient, and alone has that
        # of a penalty on its weights.
        is_one_loss = count < len(batches) and all(map(_are_alike, _by_batch(by_rank, batches)))
        share = count * ((own_rank() in holders) / len(holders) if is_one_loss else 1 / len(batches))
        of_the_head = self.head.sum_on(holders[0], {name for theirs in by_rank for name in theirs.head}, share)
        head = pipeline.model.get_submodule(Family.of(pipeline.model).head)
        held |= {head.get_parameter(name): gradient for name, gradient in of_the_head.items()}

        with self.head.paused(), gradients.holding_gradients(pipeline.model.parameters(), held):
            for number in numbers:
                reached = [theirs.norms.get(number, {}).keys() for theirs in by_rank]
                self._calls[number].backward(calls.get(number, {}), reached)
            with pipeline.running():
                pipeline.runner.sum_gradients(_looked_up(pipeline, [self._calls[number] for number in numbers]))
        for weight in set.intersection(*[set(self._calls[number].batch.unused) for number in numbers] or [set()]):
            held.pop(weight, None)
        gradients.release({weight: held.pop(weight) for weight in list(held) if weight.requires_grad}, 1 / count)

    def _free_dropped_calls(self) -> None:
        """Collective. A process that has dropped a call's graph still runs its stage for the others' backward."""
        if self._calls:
            wanted = set[int]().union(*gather_objects(set(self._in_a_graph)))
            self._calls = {number: call for number, call in self._calls.items() if number in wanted}


def _looked_up(pipeline: Pipeline, calls: Sequence[BackboneCall]) -> dict[Tensor, Tensor]:
    """The rows of a tied embedding that any of the calls has used. Row 0 is added, so that no transfer is empty."""
    if not pipeline.cut.can_sync_rows_sparsely:
        return {}
    [table] = pipeline.cut.tied_parameters
    rows = [call.batch.looked_up[table] for call in calls]
    return {table: torch.cat([table.new_zeros(1, dtype=torch.long), *rows]).unique()}


def _by_batch(by_rank: Sequence[Any], batches: Sequence[int]) -> list[list[Any]]:
    return [
        [value for value, own in zip(by_rank, batches, strict=True) if own == batch] for batch in sorted(set(batches))
    ]


def _are_alike(ranks: Sequence[_Reached]) -> bool:
    first, *others = (
        {(n, field): norm for n, own in one.norms.items() for field, norm in own.items()} for one in ranks
    )
    return all(
        other.keys() == first.keys() and all(math.isclose(other[key], first[key], rel_tol=1e-4) for key in first)
        for other in others
    )
