"""The one loop that runs any schedule."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hf_flashpipe.runtime.stage import Stage
from hf_flashpipe.runtime.transport import Transport
from hf_flashpipe.schedules.actions import Action, Backward, Compute, Forward, Receive, Send

Microbatch = TypeVar("Microbatch")


class Executor(Generic[Microbatch]):
    """Runs one step on one rank. Gradients are added to the parameters' `.grad`.

    With `recompute_stage`, a micro-batch keeps only the stage's input until its backward.
    """

    def __init__(
        self, stage: Stage[Microbatch], microbatches: Sequence[Microbatch], transport: Transport, recompute_stage: bool
    ) -> None:
        self.stage, self.microbatches, self.transport = stage, microbatches, transport
        self.recompute_stage = recompute_stage and torch.is_grad_enabled()
        self._incoming: dict[Compute, Callable[[], Tensor]] = {}
        self._outgoing: dict[Compute, Tensor] = {}
        self._alive: dict[int, tuple[Tensor | None, Tensor]] = {}  # input and output, by micro-batch
        self._losses: list[Tensor] = []

    def run(self, actions: Sequence[Action]) -> list[Tensor]:
        """Each micro-batch's loss on the last stage; nothing on the others."""
        computes = [action for action in actions if isinstance(action, Compute)]
        following = dict(pairwise(computes))
        for action in actions:
            match action:
                case Receive(source, target):
                    buffer = self.stage.empty_activation(self.microbatches[target.microbatch])
                    self._incoming[target] = self.transport.receive(buffer, source.stage)
                case Send(source, target):
                    self.transport.send(self._outgoing.pop(source), target.stage)
                case Forward(stage, index):
                    # Recomputing saves no memory when the micro-batch's backward comes next.
                    self._forward(action, self.recompute_stage and following.get(action) != Backward(stage, index))
                case Backward():
                    self._backward(action)
        self.transport.finish_sends()
        return self._losses

    def _forward(self, action: Forward, recompute: bool) -> None:
        microbatch, training = self.microbatches[action.microbatch], torch.is_grad_enabled()
        activation = self._incoming.pop(action)().requires_grad_(training) if action in self._incoming else None
        if recompute:
            output = checkpoint(self.stage.forward, microbatch, activation, use_reentrant=False)
        else:
            output = self.stage.forward(microbatch, activation)
        if training:
            self._alive[action.microbatch] = activation, output

        if not self.stage.is_last:
            self._outgoing[action] = output.detach()
            return
        loss, output_grad = self.stage.loss(microbatch, output)
        self._losses.append(loss)
        if output_grad is not None:
            self._incoming[Backward(action.stage, action.microbatch)] = lambda: output_grad

    def _backward(self, action: Backward) -> None:
        activation, output = self._alive.pop(action.microbatch)
        output_grad = self._incoming.pop(action)()
        if output.requires_grad:  # a first stage may be wholly frozen
            output.backward(output_grad)
        if activation is not None:
            assert activation.grad is not None
            self._outgoing[action] = activation.grad
