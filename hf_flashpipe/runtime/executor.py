"""The one loop that runs any schedule."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from hf_flashpipe import trace
from hf_flashpipe.distributed.network import Network
from hf_flashpipe.distributed.ranks import private_randomness
from hf_flashpipe.runtime.activations import Activation, Exports, Field, differentiable, map_tensors, tensors_of
from hf_flashpipe.runtime.batch import Batch, SliceObjective
from hf_flashpipe.runtime.cut_model import Chunk, ExportingChunk
from hf_flashpipe.runtime.gradient_sync import GradientSync
from hf_flashpipe.runtime.layers.context import Context, in_context
from hf_flashpipe.runtime.layers.linear import WeightGradient, WeightGradientRouter
from hf_flashpipe.runtime.layers.recompute import recomputing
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
from hf_flashpipe.schedules.placement import Placement
from hf_flashpipe.schedules.program import Program


@dataclass
class MicrobatchState:
    """A micro-batch on its way through this rank. Without a flush, it outlives the call that admitted it."""

    batch: Batch
    microbatch: Any
    seed: int | None = None  # of its dropout
    weights: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext  # puts its version in place
    loss: Tensor | None = None
    number: int = 0  # in a trace, if it has two passes
    # All by chunk: what it takes, what it keeps for its backward, and what its split backward has deferred.
    activations: dict[int, Callable[[], Activation]] = field(default_factory=dict)
    gradients: dict[int, Callable[[], Activation]] = field(default_factory=dict)
    inputs: dict[int, Activation | None] = field(default_factory=dict)
    outputs: dict[int, list[GradientEdge | None]] = field(default_factory=dict)  # their values are sent and freed
    deferred: dict[int, list[WeightGradient]] = field(default_factory=dict)
    # For a batch with no objective. The gradients of the exports come from the caller, between the two passes.
    exports: Exports = field(default_factory=dict)
    export_edges: dict[int, dict[Field, GradientEdge | None]] = field(default_factory=dict)
    export_gradients: Exports = field(default_factory=dict)
    # For a slice. Its chain shares the contexts, and each slice lets go of one when it is done with that chunk.
    contexts: dict[int, Context] = field(default_factory=dict)
    unscored: Tensor | None = None  # the last chunk's output

    def keep_graph(self, chunk: int, output: Activation, exports: Exports) -> None:
        self.outputs[chunk] = _edges_of(output)
        self.export_edges[chunk] = dict(zip(exports, _edges_of(tuple(exports.values())), strict=True))

    def drop_graphs(self) -> None:
        """Each chunk's backward then runs its forward again, from its input."""
        self.outputs.clear()
        self.export_edges.clear()

    def inbox(self, action: Compute) -> dict[int, Callable[[], Activation]]:
        return self.activations if isinstance(action, Forward) else self.gradients


class Executor:
    """Runs this rank's part of a program. Gradients are added to the parameters' `.grad`.

    `tied` are the parameters that another rank holds too; summing their gradients is the caller's job.
    """

    def __init__(self, chunks: Mapping[int, Chunk], network: Network, tied: Sequence[Tensor] = ()) -> None:
        self.chunks, self.network, self.tied = chunks, network, tied
        self.device = network.transport.device
        self.router = WeightGradientRouter()
        self._syncs: dict[int, GradientSync] = {}
        self._first = 0
        self._split = frozenset[int]()

    def run(self, program: Program, states: Mapping[int, MicrobatchState], first: int = 0) -> None:
        """`first` is what a trace calls micro-batch 0."""
        self._first = first
        self._split = program.split
        self._syncs = {}
        keep_casts = all(state.batch.options.keep_casts for state in states.values())
        # The caller's autocast must not reach the backward passes.
        with torch.autocast(self.device.type, enabled=False), self.router.casts.keeping(keep_casts):
            self._run_actions(program.actions[self.network.transport.rank], program.placement, states)
        for sync in self._syncs.values():
            with trace.span("sync", "gradient sync"):
                sync.wait()

    def _run_actions(
        self, actions: Sequence[Action], placement: Placement, states: Mapping[int, MicrobatchState]
    ) -> None:
        following = dict(pairwise(action for action in actions if isinstance(action, Compute)))
        for place, action in enumerate(actions):
            match action:
                case Receive(source, target):
                    state, chunk = states[target.microbatch], self.chunks[target.chunk]
                    state.inbox(target)[target.chunk] = self._receive(
                        chunk.empty_input(state.microbatch)
                        if isinstance(target, Forward)
                        else differentiable(chunk.empty_output(state.microbatch)),
                        placement.rank_of(source),
                    )
                case Send(_, target):
                    self._send(states[target.microbatch].inbox(target).pop(target.chunk)(), placement.rank_of(target))
                case SyncGradients(number):
                    self._start_sync(number)
                    if not any(isinstance(later, Compute) and later.chunk == number for later in actions[place:]):
                        self._syncs[number].send_the_rest()
                case Forward(number, index):
                    # Recomputing saves no memory when the micro-batch's backward comes next.
                    at_once = following.get(action) in (Backward(number, index), InputBackward(number, index))
                    self._forward(action, states[index], states[index].batch.options.recompute_stages and not at_once)
                case Backward() | InputBackward():
                    self._backward(action, states[action.microbatch])
                case WeightBackward():
                    self._weight_backward(action, states[action.microbatch])

    def _send(self, activation: Activation, target: int) -> None:
        tensors = tensors_of(activation)
        for tensor in tensors:
            self.network.transport.send(tensor, target, in_flight=len(tensors))

    def _receive(self, buffers: Activation, source: int) -> Callable[[], Activation]:
        deliveries = [self.network.transport.receive(buffer, source) for buffer in tensors_of(buffers)]
        return deliveries[0] if isinstance(buffers, Tensor) else lambda: tuple(delivery() for delivery in deliveries)

    def _forward(self, action: Compute, state: MicrobatchState, recompute: bool) -> None:
        number, chunk, training = action.chunk, self.chunks[action.chunk], torch.is_grad_enabled()
        activation = self._take_input(action, state) if number else None
        if activation is not None:
            for tensor in differentiable(activation):
                tensor.requires_grad_(training)
        context = state.contexts.get(number) if training else state.contexts.pop(number, None)
        with state.weights(), trace.span("compute", action, self._first):
            with torch.set_grad_enabled(training and not recompute), in_context(state.microbatch, context):
                output, exports = self._run_layers(number, state, activation)
            if training:
                state.inputs[number] = activation
                if not recompute:
                    state.keep_graph(number, output, exports)
            state.exports |= {name: tensor.detach() for name, tensor in exports.items()}
            if chunk.head is None:
                state.activations[number + 1] = _at_hand(map_tensors(Tensor.detach, output))
                return
            if state.batch.objective is None:
                state.gradients[number] = _at_hand(())
                return
            assert isinstance(output, Tensor), "an objective scores one tensor"
            if context is not None:
                autocast = state.batch.options.autocast(self.device)
                cast(SliceObjective, state.batch.objective).preview(chunk.head, output, state.microbatch, autocast)
            if context is None or not training:
                self._score(number, state, output)
            elif not recompute:
                state.unscored = output

    def _score(self, number: int, state: MicrobatchState, output: Tensor) -> None:
        objective, head, autocast = state.batch.objective, self.chunks[number].head, state.batch.options.autocast
        assert objective is not None and head is not None
        state.loss, output_grad = objective.score(head, output, state.microbatch, autocast(self.device))
        if output_grad is not None:
            state.gradients[number] = _at_hand(output_grad)

    def _backward(self, action: Compute, state: MicrobatchState) -> None:
        number = action.chunk
        activation = state.inputs.pop(number)
        with state.weights(), in_context(state.microbatch, state.contexts.pop(number, None)):
            if number not in state.outputs:  # before the wait for the gradient, whose time it may fill
                self._rerun(number, state, activation)
            if state.unscored is not None:
                with trace.span("compute", f"Loss {self._first + action.microbatch}, stage {number}"):
                    self._score(number, state, state.unscored)
                state.unscored = None
            output_grad = self._take_input(action, state)
            with trace.span("compute", action, self._first), self._routing_weight_gradients(action, state):
                pairs = list(zip(state.outputs.pop(number), tensors_of(output_grad), strict=True))
                edges, given = state.export_edges.pop(number), state.export_gradients
                pairs += [(edge, given.pop(name)) for name, edge in edges.items() if name in given]
                if trained := [(edge, gradient) for edge, gradient in pairs if edge]:
                    torch.autograd.backward([edge for edge, _ in trained], [gradient for _, gradient in trained])
        if activation is not None:
            state.gradients[number - 1] = _at_hand(tuple(map(_gradient_of, differentiable(activation))))

    def _rerun(self, number: int, state: MicrobatchState, activation: Activation | None) -> None:
        with recomputing():
            output, exports = self._run_layers(number, state, activation)
        state.keep_graph(number, output, exports)
        if self.chunks[number].head is not None and number not in state.gradients:
            state.unscored = cast(Tensor, output)

    def _weight_backward(self, action: Compute, state: MicrobatchState) -> None:
        left, sync = state.deferred.pop(action.chunk)[::-1], self._syncs.get(action.chunk)
        with trace.span("compute", action, self._first):
            while left:
                left.pop().accumulate()
                if sync:
                    sync.mark_ready(sync.awaited - {gradient.weight for gradient in left})
            if sync:
                sync.send_the_rest()

    def _run_layers(
        self, number: int, state: MicrobatchState, activation: Activation | None
    ) -> tuple[Activation, Exports]:
        """Dropout depends on the micro-batch and the chunk alone, not on the schedule or on recomputation."""
        options = state.batch.options
        seeded = (
            contextlib.nullcontext() if state.seed is None else private_randomness(state.seed + number, self.device)
        )
        with seeded, options.autocast(self.device):
            chunk, arguments = self.chunks[number], (state.microbatch, activation, options.recomputed[number])
            if state.batch.objective is None:
                return cast(ExportingChunk, chunk).export(*arguments)
            return chunk.forward(*arguments), {}

    def _take_input(self, action: Compute, state: MicrobatchState) -> Activation:
        with trace.span("wait", producer(action, self.network.placement.chunks, self._split) or "loss", self._first):
            return state.inbox(action).pop(action.chunk)()

    def _start_sync(self, number: int) -> None:
        chunk, tied = self.chunks[number], set(self.tied)
        in_order = [*chunk.head_parameters(), *reversed(chunk.parameters())]
        synced = [parameter for parameter in in_order if parameter.requires_grad and parameter not in tied]
        self._syncs[number] = GradientSync(synced, self.network.replicas)

    @contextlib.contextmanager
    def _routing_weight_gradients(self, action: Compute, state: MicrobatchState) -> Iterator[None]:
        if isinstance(action, InputBackward):
            with self.router.routing(state.deferred.setdefault(action.chunk, []).append):
                yield
        elif sync := self._syncs.get(action.chunk):
            sync.mark_ready(self.chunks[action.chunk].head_parameters())
            with contextlib.ExitStack() as hooks:
                for parameter in sync.awaited:
                    # Autograd reaches this node after the weight's last use, even with no gradient to give it.
                    node, mark = get_gradient_edge(parameter).node, functools.partial(_mark_ready, sync, parameter)
                    hooks.callback(node.register_hook(mark).remove)
                yield
            sync.send_the_rest()
        else:
            yield


def _edges_of(output: Activation) -> list[GradientEdge | None]:
    """An output has no edge if all that precedes it is frozen."""
    return [get_gradient_edge(tensor) if tensor.requires_grad else None for tensor in differentiable(output)]


def _gradient_of(received: Tensor) -> Tensor:
    """A chunk may leave one of its inputs unused, but the chunk before it still waits for a gradient."""
    return torch.zeros_like(received) if received.grad is None else received.grad


def _mark_ready(sync: GradientSync, parameter: Tensor, *_: object) -> None:
    sync.mark_ready([parameter])


def _at_hand(activation: Activation) -> Callable[[], Activation]:
    """A delivery that needs no waiting."""
    return lambda: activation
