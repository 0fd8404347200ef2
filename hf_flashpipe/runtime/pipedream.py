"""Trains without a flush: each call admits one batch, and finishes an earlier one.

The last stage finishes a batch first, so a collective over all ranks would stall it. Between two drains there is none:
the loss is handed from stage to stage, and each stage clips its own gradient.
"""

import copy
import functools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hf_flashpipe import trace
from hf_flashpipe.distributed.network import Network
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.runtime.batch import Batch
from hf_flashpipe.runtime.cut_model import Chunk
from hf_flashpipe.runtime.executor import MicrobatchState
from hf_flashpipe.runtime.gradients import (
    HeldGradients,
    are_finite,
    call_on_backward,
    clip_alone,
    holding_gradients,
    release,
)
from hf_flashpipe.runtime.runner import Runner, require_one_batch
from hf_flashpipe.runtime.versions import WeightVersion
from hf_flashpipe.schedules.build import verified_program
from hf_flashpipe.schedules.catalogue import Schedule
from hf_flashpipe.schedules.stream import Stream


@dataclass
class _Unfinished:
    batch: Batch
    states: list[MicrobatchState]
    tied_weights: dict[Tensor, Callable[[], Tensor]] = field(default_factory=dict)
    version: WeightVersion | None = None
    gradients: HeldGradients = field(default_factory=dict)
    scale: Tensor | None = None  # that the user's backward gave it
    rates: dict[Optimizer, list[Any]] = field(default_factory=dict)  # the learning rates of the step after its call


class PipeDreamRunner(Runner):
    """A tied weight belongs to the first stage, which lends the last its version for each batch."""

    def __init__(
        self, schedule: Schedule, chunks: Mapping[int, Chunk], network: Network, vertical_sync: bool = False
    ) -> None:
        super().__init__(schedule, chunks, network)
        [self._stage] = chunks
        self._last_stage = self.placement.stages - 1
        self._stream = Stream(self.placement, schedule.lags(self.placement.stages, vertical_sync))
        self.lag = max(self._stream.lags)
        self._unfinished: deque[_Unfinished] = deque()
        self._clip_again: Callable[[], object] = lambda: None
        self._applying: _Unfinished | None = None  # the batch whose gradient is in `.grad`
        self._present_rates: list[Any] = []
        self._has_checked_optimizers = False

    def train(self, batch: Batch) -> Tensor:
        """The loss of the latest finished batch, or of the first while none is."""
        if batch.auxiliary_loss:
            raise FlashPipeError(
                f"The routers' balancing loss depends on the whole batch, which the {self.schedule.name} schedule "
                "never waits for. Use the 1f1b schedule, or set output_router_logits to false, or TRL's "
                "router_aux_loss_coef to 0."
            )
        self._require_an_update()
        if not self._unfinished:
            self._agree_on(batch)
        admitted = _Unfinished(batch, self._states(batch))
        self._unfinished.append(admitted)
        self._stream.admit(len(admitted.states))
        self._lend_tied_weights(admitted)
        loss, finished = self._advance(draining=False)

        def backward(scale: Tensor) -> None:
            admitted.scale = scale.clone()
            self._release(finished)

        return call_on_backward(loss, backward)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def drain(self) -> None:
        """Finish and apply the batches in flight, with the last clipping that was asked for."""
        if not self._unfinished:
            return
        self._require_an_update()
        while self._unfinished:
            _, finished = self._advance(draining=True)
            self._drop_gradients()
            self._release(finished)
            self._clip_again()
            for optimizer in self._optimizers:
                optimizer.step()
            self._drop_gradients()
        self._applying = None
        self.network.transport.finish()
        self._copy_tied_from_first()

    @property
    def has_batches_in_flight(self) -> bool:
        return bool(self._unfinished)

    def clip(self, parameters: Sequence[Tensor], max_norm: float, norm_type: float) -> Tensor:
        """Clip by this stage's norm, and return that."""
        self._clip_again = functools.partial(clip_alone, parameters, max_norm, norm_type, self.device)
        return torch.as_tensor(self._clip_again(), device=self.device)

    def _advance(self, draining: bool) -> tuple[Tensor, _Unfinished | None]:
        oldest, first = self._unfinished[0], self._stream.first
        self._assign_versions()
        states = dict(enumerate((state for batch in self._unfinished for state in batch.states), first))
        program = verified_program(self.schedule, self.placement, self._stream.advance(draining=draining))
        with holding_gradients(self.parameters(), oldest.gradients):
            self.executor.run(program, states, self._microbatches_run - first)
        loss = self._hand_back_loss(oldest)
        if not program.window.updates:
            return loss, None

        self._unfinished.popleft()
        self._microbatches_run += len(oldest.states)
        self._return_tied_gradients(oldest.gradients)
        oldest.batch.on_finish()
        oldest.version = None
        oldest.states = []
        oldest.tied_weights = {}
        del states  # the old version is freed before the next is made
        with trace.span("optimizer", "stash weights"):
            for batch in self._unfinished:
                if batch.version is not None:
                    batch.version.keep_through_update()
        return loss, oldest

    def _assign_versions(self) -> None:
        """The newest weights are those of the batch that is `lag` after the oldest, and of any earlier without one."""
        for batch in list(self._unfinished)[: self._stream.lags[self._stage] + 1]:
            if batch.version is None:
                batch.version = WeightVersion(p for p in self.parameters() if p not in batch.tied_weights)
                batch.version.borrowed = batch.tied_weights
                for state in batch.states:
                    state.weights = batch.version.in_place

    def _hand_back_loss(self, oldest: _Unfinished) -> Tensor:
        """With the batch's fingerprint, so that stages whose data has parted notice."""
        fingerprint = torch.tensor(oldest.batch.fingerprint % 2**24, dtype=torch.float32, device=self.device)
        if self._stage == self._last_stage:
            report = torch.stack([self.network.sum_over_replicas(self._own_loss(oldest.states)), fingerprint])
        else:
            report = self.network.receive_from_chunk(fingerprint.new_empty(2), self._stage + 1)()
        if self._stage:
            self.network.send_to_chunk(report, self._stage - 1)
        require_one_batch([float(report[1]), float(fingerprint)])
        return report[0]

    def _lend_tied_weights(self, batch: _Unfinished) -> None:
        for parameter in self._trainable_tied():
            if self.is_first:
                self.network.send_to_chunk(parameter.data, self._last_stage)
            else:
                batch.tied_weights[parameter] = self.network.receive_from_chunk(torch.empty_like(parameter), 0)

    def _return_tied_gradients(self, gradients: HeldGradients) -> None:
        for parameter in self._trainable_tied():
            with trace.span("sync", "tied gradient"):
                own = gradients.pop(parameter) if parameter in gradients else torch.zeros_like(parameter)
                self.network.sum_over_replicas(own)
                if self.is_first:
                    heads = self.network.receive_from_chunk(torch.empty_like(own), self._last_stage)
                    gradients[parameter] = own.add_(heads())
                else:
                    self.network.send_to_chunk(own, 0)

    def _release(self, finished: _Unfinished | None) -> None:
        self._applying = finished
        self._has_new_gradients = finished is not None
        if finished is not None:
            assert finished.scale is not None
            release(finished.gradients, finished.scale)

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        """A batch's gradient gets the learning rate that it would have had with a flush."""
        super()._before_step(optimizer)
        self._present_rates = [group["lr"] for group in optimizer.param_groups]
        if self._unfinished:
            self._unfinished[-1].rates.setdefault(optimizer, copy.deepcopy(self._present_rates))
        if self._applying is not None:
            _set_rates(optimizer, self._applying.rates.get(optimizer, self._present_rates))

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        _set_rates(optimizer, self._present_rates)

    def _check_optimizers(self) -> None:
        """Once, as it would stall the pipeline. The copies can't drift: the first stage lends its own."""
        if not self._has_checked_optimizers:
            super()._check_optimizers()
        self._has_checked_optimizers = True

    def _find_non_finite(self, parameters: Sequence[Tensor]) -> str | None:
        """Later stages have already updated. A NaN in a forward or the loss reaches every stage by itself."""
        return None if are_finite(parameters, self.device) else self._name_fault(parameters)

    def _drop_gradients(self) -> None:
        for optimizer in self._optimizers:
            optimizer.zero_grad(set_to_none=True)

    def _require_an_update(self) -> None:
        name = self.schedule.name
        if not self._optimizers and self.parameters():
            raise FlashPipeError(
                f"The {name} schedule steps the optimizer itself when it drains, but has been given none. Pass it to "
                "accelerator.prepare, with or after the model. To evaluate, call the model under torch.no_grad()."
            )
        latest = self._unfinished[-1] if self._unfinished else None
        if latest and (latest.scale is None or len(latest.rates) < len(self._optimizers)):
            raise FlashPipeError(
                f"Under the {name} schedule, each call of the model must be followed by a backward and "
                "optimizer.step(). In place of gradient accumulation, use a larger batch or the 1f1b schedule. "
                "To evaluate, call the model under torch.no_grad()."
            )


def _set_rates(optimizer: Optimizer, rates: list[Any]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
