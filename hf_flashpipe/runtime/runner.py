"""Trains and evaluates a batch at a time, under a schedule that flushes."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from hf_flashpipe import trace
from hf_flashpipe.distributed import ranks
from hf_flashpipe.distributed.network import Network
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.runtime import gradients
from hf_flashpipe.runtime.batch import Batch, Unscored
from hf_flashpipe.runtime.copies import require_like_optimizers
from hf_flashpipe.runtime.cut_model import Chunk
from hf_flashpipe.runtime.executor import Executor, MicrobatchState
from hf_flashpipe.runtime.layers.context import Context
from hf_flashpipe.runtime.skipped_updates import SkippedUpdates
from hf_flashpipe.runtime.tied import lend_rows, return_row_gradients, sum_tied_gradient
from hf_flashpipe.runtime.updates import Updates
from hf_flashpipe.schedules.build import Deferrals, verified_program
from hf_flashpipe.schedules.catalogue import Schedule
from hf_flashpipe.schedules.program import Window

_NO_LIMIT = 2**31


class Runner:
    """Every method is collective."""

    lag = 0  # calls from a batch's own to the one that finishes it

    def __init__(self, schedule: Schedule, chunks: Mapping[int, Chunk], network: Network) -> None:
        self.schedule = schedule
        self.network = network
        self.placement = network.placement
        self.device = network.transport.device
        self.is_first = 0 in chunks
        self.executor = Executor(chunks, network)
        self.tied: Sequence[Tensor] = ()
        self._is_lent = self._is_stale = False  # the tied weight; and the first stage's copy of it
        self._ends = None
        self._optimizers: list[Optimizer] = []
        self._microbatches_run = 0
        self.updates = Updates(network)
        self.skipped = SkippedUpdates()
        self._has_new_gradients = False

    def tie(self, parameters: Sequence[Tensor], lent: bool = False) -> None:
        """Name the parameters that both the first and the last stage hold, on different ranks.

        If they are `lent`, the last stage alone trains them, and each batch must say which rows it looks up.
        """
        self._ends = self.network.ends()
        self._is_lent = lent
        self.tied = self.executor.tied = parameters
        self._copy_tied_from_first()  # a model made from a config differs from rank to rank

    def parameters(self) -> list[Tensor]:
        chunks = self.executor.chunks.values()
        own = [parameter for chunk in chunks for parameter in (*chunk.parameters(), *chunk.head_parameters())]
        return [parameter for parameter in dict.fromkeys([*own, *self.tied]) if parameter.requires_grad]

    def evaluate(self, batch: Batch) -> Tensor:
        """No batch may be in flight: `drain` first."""
        loss = self._run_whole(batch, Window.evaluation)
        if batch.auxiliary_loss:
            loss += batch.auxiliary_loss.settle(self.device)
        return loss if batch.has_a_mean else loss.fill_(torch.nan)

    def train(self, batch: Batch) -> Tensor:
        """The loss. Its backward puts the gradients in `.grad`."""
        held: gradients.HeldGradients = {}
        self._has_new_gradients = True
        auxiliary = None
        if batch.auxiliary_loss and batch.auxiliary_loss.coefficient:
            with torch.no_grad():
                auxiliary = self.evaluate(replace(batch, objective=Unscored(), has_a_mean=True, on_finish=lambda: None))
        with gradients.holding_gradients(self.parameters(), held):
            loss = self._run_whole(batch, Window.step)
            self._sum_tied_gradients(batch.looked_up)
        for parameter in batch.unused:
            held.pop(parameter, None)
        if batch.auxiliary_loss and auxiliary is None:
            batch.auxiliary_loss.settle(self.device)
        return gradients.call_on_backward(
            loss if auxiliary is None else loss + auxiliary, functools.partial(gradients.release, held)
        )

    def forward(self, batch: Batch) -> list[MicrobatchState]:
        """The first of two passes, for a batch with no objective. No batch may be in flight: `drain` first."""
        self._agree_on(batch)
        states = self._states(batch)
        for number, state in enumerate(states, self._microbatches_run):
            state.number = number
        self._run_pass(Window.evaluation, states)
        self._microbatches_run += len(states)
        return states

    def backward(self, states: Sequence[MicrobatchState]) -> None:
        """The second, once the states have their exports' gradients. It adds to `.grad` on this rank alone."""
        self._run_pass(Window.backward, states)

    def sum_gradients(self, looked_up: Mapping[Tensor, Tensor]) -> None:
        """After all such passes: over the replicas, and over the two ends of a tie."""
        self._has_new_gradients = True
        self._run_pass(Window.step, [])
        self._sum_tied_gradients(looked_up)

    def use(self, optimizer: Optimizer) -> None:
        """Register the step hooks on the optimizer. This call is not collective, but its steps are from then on."""
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
            optimizer.register_step_pre_hook(self._before_step)
            optimizer.register_step_post_hook(self._after_step)
            self.updates.take_over(optimizer)

    def drain(self) -> None:
        """Leave the whole model's weights on all ranks. With a flush, only a lent weight can be behind."""
        if self._is_stale:
            for parameter in self._trainable_tied():
                dist.broadcast(parameter.data, src=self.placement.ranks(self.placement.chunks - 1)[0], group=self._ends)
        # A schedule-free optimizer also moves the weights outside its steps, in `train` and `eval`.
        self._is_stale = self._is_lent and any(hasattr(type(optimizer), "eval") for optimizer in self._optimizers)

    def clip(self, parameters: Sequence[Tensor], max_norm: float, norm_type: float) -> Tensor:
        """Clip by the norm over all stages, and return that."""
        norm = gradients.global_norm(self.counted_here(parameters), norm_type, self.device)
        gradients.clip(parameters, max_norm, norm)
        return norm

    @property
    def has_new_gradients(self) -> bool:
        """Whether a batch has been trained on since the last update."""
        return self._has_new_gradients

    @property
    def has_a_stale_copy(self) -> bool:
        """Whether the first stage's copy of the tied weight is behind the last's, until a `drain`."""
        return self._is_stale

    @property
    def has_batches_in_flight(self) -> bool:
        return False

    def counted_here(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Of those that several ranks hold, each is counted on one."""
        copies = self._copies()
        return [parameter for parameter in parameters if not self.network.replica and parameter not in copies]

    def states_written_here(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """As `counted_here`, among the ranks that hold their optimizer state."""
        copies, owners = self._copies(), self.updates.owners()
        return [p for p in parameters if owners.get(p, 0) == self.network.replica and p not in copies]

    def updated_elsewhere(self) -> set[Tensor]:
        others = {parameter for parameter, owner in self.updates.owners().items() if owner != self.network.replica}
        return others | self._copies() if self._is_lent else others

    def _copies(self) -> set[Tensor]:
        return set(self.tied if self.is_first == self._is_lent else ())

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        """One NaN in a step would spoil the weights and the optimizer's state for good."""
        parameters = self.parameters()
        with trace.span("optimizer", "check"):
            self._check_optimizers()
            faulty = self._find_non_finite(parameters)
        if faulty:
            for parameter in parameters:
                parameter.grad = None
        if self._has_new_gradients:  # and not again for a second optimizer
            self._has_new_gradients = False
            if not (faulty and hasattr(optimizer, "found_inf")):  # a loss scaler finds its scale by such overflows
                self.skipped.note(faulty, speaks=self.network.transport.rank == 0 or not self.schedule.flushes)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._is_stale = self._is_lent

    def _check_optimizers(self) -> None:
        require_like_optimizers(self._optimizers, self._trainable_tied(), self.updates.names, self.device)

    def _find_non_finite(self, parameters: Sequence[Tensor]) -> str | None:
        """The name of the first parameter at fault on any rank."""
        finite = gradients.are_finite(parameters, self.device)
        if ranks.gather_scalars(finite.int()).all():
            return None
        return next(filter(None, ranks.gather_objects(None if finite else self._name_fault(parameters))))

    def _name_fault(self, parameters: Sequence[Tensor]) -> str:
        return f"{self.updates.names.get(gradients.first_at_fault(parameters), 'a weight')} on rank {ranks.own_rank()}"

    def _run_whole(self, batch: Batch, window: Callable[[int, int], Window]) -> Tensor:
        deferrals = self._agree_on(batch)
        if self._is_stale:
            for parameter in self._trainable_tied():
                with trace.span("sync", "tied rows"):
                    lend_rows(parameter, batch.looked_up[parameter], self.network)
        states, placement = self._states(batch), replace(self.placement, chains=batch.chains)
        program = verified_program(self.schedule, placement, window(placement.chunks, len(states)), deferrals)
        self.executor.run(program, dict(enumerate(states)), self._microbatches_run)
        self.network.transport.finish()
        self._microbatches_run += len(states)
        batch.on_finish()
        return ranks.gather_scalars(self._own_loss(states)).sum()

    def _run_pass(self, window: Callable[[int, int], Window], states: Sequence[MicrobatchState]) -> None:
        placement = replace(self.placement, chains=states[0].batch.chains if states else ())
        program = verified_program(self.schedule.in_two_passes, placement, window(placement.chunks, len(states)))
        self.executor.run(program, dict(enumerate(states)), states[0].number if states else 0)
        self.network.transport.finish()

    def _sum_tied_gradients(self, looked_up: Mapping[Tensor, Tensor]) -> None:
        for parameter in self._trainable_tied():
            with trace.span("sync", "tied gradient"):
                if self._is_lent:
                    return_row_gradients(parameter, looked_up[parameter], self.network)
                else:
                    sum_tied_gradient(parameter, looked_up.get(parameter), self.network, self._ends)
        self._is_stale = self._is_lent

    def _states(self, batch: Batch) -> list[MicrobatchState]:
        states = [
            MicrobatchState(
                batch, microbatch, None if batch.seed is None else batch.seed + index * self.placement.chunks
            )
            for index, microbatch in enumerate(batch.microbatches)
        ]
        for start, stop in pairwise(accumulate(batch.chains, initial=0)):
            if stop - start > 1:
                contexts = {number: Context(torch.is_grad_enabled()) for number in self.executor.chunks}
                for state in states[start:stop]:
                    state.contexts = dict(contexts)
        return states

    def _own_loss(self, states: Iterable[MicrobatchState]) -> Tensor:
        losses = (state.loss for state in states if state.loss is not None)
        return sum(losses, torch.zeros((), device=self.device)).float()

    def _agree_on(self, batch: Batch) -> Deferrals:
        """Each rank knows only its own memory, but all must run one program."""
        most = batch.options.most_deferred
        own = torch.tensor([batch.fingerprint, _NO_LIMIT if most is None else most], device=self.device)
        fingerprints, limits = ranks.gather_scalars(own).T.tolist()
        require_one_batch(fingerprints)
        by_stage = (min(limits[rank] for rank in self.placement.ranks(stage)) for stage in range(self.placement.stages))
        return tuple(None if limit == _NO_LIMIT else limit for limit in by_stage)

    def _trainable_tied(self) -> list[Tensor]:
        return [parameter for parameter in self.tied if parameter.requires_grad]

    def _copy_tied_from_first(self) -> None:
        for parameter in self.tied:
            dist.broadcast(parameter.data, src=0, group=self._ends)


def require_one_batch(fingerprints: Iterable[float]) -> None:
    """Ranks with different batches would train the last stage's labels on the first stage's inputs."""
    if len(set(fingerprints)) > 1:
        raise FlashPipeError(
            "The stages were given different batches, but each needs the same one. Pass the data loader through "
            "accelerator.prepare, use no DistributedSampler, and call set_seed if the data is drawn at random."
        )
