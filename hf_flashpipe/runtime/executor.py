"""The one loop that runs any schedule."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from hf_flashpipe.runtime import trace
from hf_flashpipe.runtime.gradient_sync import GradientSync
from hf_flashpipe.runtime.linear import WeightGradient, WeightGradientRouter
from hf_flashpipe.runtime.network import Network
from hf_flashpipe.runtime.ranks import private_randomness
from hf_flashpipe.runtime.recompute import recomputing
from hf_flashpipe.runtime.stage import Stage, outside_autocast
from hf_flashpipe.schedules.actions import (
    Action,
    Backward,
    Compute,
    Forward,
    InputBackward,
    Receive,
    Send,
    SyncGradients,
    WeightBackward,
    producer,
)
from hf_flashpipe.schedules.program import Program


@dataclass
class Flight:
    """A micro-batch on its way through this rank. Without a flush, it outlives the call that admitted it."""

    microbatch: Any
    seed: int | None = None  # of its dropout
    weights: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext  # puts its version in place
    loss: Tensor | None = None
    # All by stage: what it takes, what its backward starts from, and what its split backward has put off.
    activations: dict[int, Callable[[], Tensor]] = field(default_factory=dict)
    gradients: dict[int, Callable[[], Tensor]] = field(default_factory=dict)
    kept: dict[int, tuple[Tensor | None, Tensor | None]] = field(default_factory=dict)  # input and output
    put_off: dict[int, list[WeightGradient]] = field(default_factory=dict)

    def inbox(self, action: Compute) -> dict[int, Callable[[], Tensor]]:
        return self.activations if isinstance(action, Forward) else self.gradients


class Executor:
    """Runs this rank's part of a program. Gradients are added to the parameters' `.grad`.

    `tied` are the parameters that another rank holds too; summing their gradients is the caller's job.
    """

    def __init__(self, stages: Mapping[int, Stage[Any]], network: Network, tied: Sequence[Tensor] = ()) -> None:
        self.stages, self.network, self.tied = stages, network, tied
        self.router = WeightGradientRouter()
        self.recompute_stages = False  # keep only a stage's input until its backward
        self.keep_casts = False  # cast each weight to the dtype of the arithmetic once a run
        self._syncs: dict[int, GradientSync] = {}
        self._first = 0

    def run(self, program: Program, flights: Mapping[int, Flight], first: int = 0) -> None:
        """`first` is what a trace calls micro-batch 0."""
        self._first, self._syncs = first, {}
        with outside_autocast(self.network.transport.device), self.router.casts.keeping(self.keep_casts):
            self._run_actions(program.actions[self.network.transport.rank], flights)
        for sync in self._syncs.values():
            with trace.span("sync", "gradient sync"):
                sync.wait()

    def _run_actions(self, actions: Sequence[Action], flights: Mapping[int, Flight]) -> None:
        layout, transport = self.network.layout, self.network.transport
        following = dict(pairwise(action for action in actions if isinstance(action, Compute)))
        for place, action in enumerate(actions):
            match action:
                case Receive(source, target):
                    flight, stage = flights[target.microbatch], self.stages[target.stage]
                    empty = stage.empty_input if isinstance(target, Forward) else stage.empty_output
                    delivery = transport.receive(empty(flight.microbatch), layout.rank_of(source))
                    flight.inbox(target)[target.stage] = delivery
                case Send(_, target):
                    result = flights[target.microbatch].inbox(target).pop(target.stage)
                    transport.send(result(), layout.rank_of(target))
                case SyncGradients(number):
                    self._start_sync(number)
                    if not any(isinstance(later, Compute) and later.stage == number for later in actions[place:]):
                        self._syncs[number].send_the_rest()
                case Forward(number, index):
                    # Recomputing saves no memory when the micro-batch's backward comes next.
                    at_once = following.get(action) in (Backward(number, index), InputBackward(number, index))
                    self._forward(action, flights[index], recompute=self.recompute_stages and not at_once)
                case Backward() | InputBackward():
                    self._backward(action, flights[action.microbatch])
                case WeightBackward():
                    self._weight_backward(action, flights[action.microbatch])

    def _forward(self, action: Compute, flight: Flight, recompute: bool) -> None:
        number, stage, training = action.stage, self.stages[action.stage], torch.is_grad_enabled()
        activation = self._take_input(action, flight).requires_grad_(training) if number else None
        with flight.weights(), trace.span("compute", action, self._first):
            with torch.set_grad_enabled(training and not recompute):
                output = self._run_layers(number, flight, activation)
            if training:
                flight.kept[number] = activation, None if recompute else output
            if not stage.is_last:
                flight.activations[number + 1] = _at_hand(output.detach())
                return
            flight.loss, output_grad = stage.loss(flight.microbatch, output)
            if output_grad is not None:
                flight.gradients[number] = _at_hand(output_grad)

    def _backward(self, action: Compute, flight: Flight) -> None:
        number = action.stage
        activation, output = flight.kept.pop(number)
        with flight.weights():
            if output is None:  # before the wait for the gradient, whose time it may fill
                with recomputing():
                    output = self._run_layers(number, flight, activation)
            output_grad = self._take_input(action, flight)
            with trace.span("compute", action, self._first), self._routing_weight_gradients(action, flight):
                if output.requires_grad:  # a first stage may be wholly frozen
                    output.backward(output_grad)
        if activation is not None:
            assert activation.grad is not None
            flight.gradients[number - 1] = _at_hand(activation.grad)

    def _weight_backward(self, action: Compute, flight: Flight) -> None:
        left, sync = flight.put_off.pop(action.stage)[::-1], self._syncs.get(action.stage)
        with trace.span("compute", action, self._first):
            while left:
                left.pop().accumulate()
                if sync:
                    sync.mark_ready(sync.awaited - {gradient.weight for gradient in left})
            if sync:
                sync.send_the_rest()

    def _run_layers(self, number: int, flight: Flight, activation: Tensor | None) -> Tensor:
        """Dropout depends on the micro-batch and the stage alone, not on the schedule or on recomputation."""
        if flight.seed is None:
            return self.stages[number].forward(flight.microbatch, activation)
        with private_randomness(flight.seed + number, self.network.transport.device):
            return self.stages[number].forward(flight.microbatch, activation)

    def _take_input(self, action: Compute, flight: Flight) -> Tensor:
        with trace.span("wait", producer(action, self.network.layout.stages) or "loss", self._first):
            return flight.inbox(action).pop(action.stage)()

    def _start_sync(self, number: int) -> None:
        stage, tied = self.stages[number], set(self.tied)
        in_order = [*stage.loss_parameters(), *reversed(stage.parameters())]
        synced = [parameter for parameter in in_order if parameter.requires_grad and parameter not in tied]
        self._syncs[number] = GradientSync(synced, self.network.replicas)

    @contextlib.contextmanager
    def _routing_weight_gradients(self, action: Compute, flight: Flight) -> Iterator[None]:
        if isinstance(action, InputBackward):
            with self.router.routing(flight.put_off.setdefault(action.stage, []).append):
                yield
        elif sync := self._syncs.get(action.stage):
            sync.mark_ready(self.stages[action.stage].loss_parameters())
            with contextlib.ExitStack() as hooks:
                for parameter in sync.awaited:
                    # Autograd reaches this node after the weight's last use, even with no gradient to give it.
                    node, mark = get_gradient_edge(parameter).node, functools.partial(_mark_ready, sync, parameter)
                    hooks.callback(node.register_hook(mark).remove)
                yield
            sync.send_the_rest()
        else:
            yield


def _mark_ready(sync: GradientSync, parameter: Tensor, *_: object) -> None:
    sync.mark_ready([parameter])


def _at_hand(tensor: Tensor) -> Callable[[], Tensor]:
    """A delivery that needs no waiting."""
    return lambda: tensor
