"""The nodes that stand for a pipeline in the caller's graph. They only note their gradients, for after the backward."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.padded_rows import LAST_HIDDEN_STATE
from hf_flashpipe.runtime.activations import Exports, Field
from hf_flashpipe.torch_private import backward_fills_all_gradients, has_gradient_hooks

ONLY_A_PLAIN_BACKWARD = (
    "The stages add their gradients to .grad, so this call allows a plain backward only: no create_graph, no "
    "autograd.grad, and no hook or retain_grad on the hidden states before the last."
)


class Receiver(Protocol):
    def __call__(self, field: Field, gradient: Tensor, is_plain: bool) -> Sequence[Tensor | None] | None:
        """It may return the gradients of the trained weights."""


def is_plain_backward() -> bool:
    return not torch.is_grad_enabled() and backward_fills_all_gradients()


def attach_loss(loss: Tensor, trained: Sequence[Tensor], reach: Callable[[Tensor], None]) -> Tensor:
    """`reach` learns what the caller multiplies the loss by."""
    return _Loss.apply(loss.detach().requires_grad_(), reach, *trained)


def attach_exports(exports: Exports, trained: Sequence[Tensor], receive: Receiver) -> Exports:
    """`trained` must not be empty.

    Each output depends on the one before, so that autograd.grad by an earlier one reaches a node that refuses it.
    """
    attached: Exports = {}
    before: Sequence[Tensor] = trained
    inner: list[weakref.ref[Tensor]] = []
    for field in sorted(exports, key=lambda field: (field == LAST_HIDDEN_STATE, field)):
        attached[field] = _Export.apply([exports[field]], field, receive, inner, *before)
        before = [attached[field]]
    inner += [weakref.ref(tensor) for field, tensor in attached.items() if field != LAST_HIDDEN_STATE]
    return attached


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, reach: Callable[[Tensor], None], *_: Tensor) -> Tensor:
        ctx.reach = reach
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[None, ...]:
        if ctx.reach is None or not is_plain_backward():
            raise FlashPipeError(
                "A pipeline's loss allows one backward, without create_graph and with no autograd.grad. Add up your "
                "loss terms first, or call the model without labels, and compute the loss from its logits."
            )
        ctx.reach(scale)
        ctx.reach = None
        return (None,) * len(ctx.needs_input_grad)


class _Export(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: list[Tensor], field: Field, receive: Receiver, inner: list[weakref.ref[Tensor]], *_: Tensor
    ) -> Tensor:
        ctx.field, ctx.receive, ctx.inner = field, receive, inner
        ctx.set_materialize_grads(False)
        return values.pop()  # from a list, or autograd would take the result for a view of an input

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        nothing, is_plain = (None,) * len(ctx.needs_input_grad), is_plain_backward()
        alive = [tensor for reference in ctx.inner if (tensor := reference()) is not None]
        if (ctx.inner and not is_plain) or any(tensor.retains_grad or has_gradient_hooks(tensor) for tensor in alive):
            raise FlashPipeError(ONLY_A_PLAIN_BACKWARD)
        given = None if gradient is None else ctx.receive(ctx.field, gradient, is_plain)
        return nothing if given is None else (*nothing[:4], *given)
