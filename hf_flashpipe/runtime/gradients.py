"""Makes a schedule's gradients behave like those of one model: deferred until `backward`, and clipped together."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm  # now, before a cut makes it collective

from hf_flashpipe.distributed.ranks import gather_scalars
from hf_flashpipe.errors import FlashPipeError

HeldGradients = dict[Tensor, Tensor]  # by parameter
_LARGEST_NORM = 1e17  # on one rank, so that the sum of all ranks' squares is finite too


@contextlib.contextmanager
def holding_gradients(parameters: Iterable[Tensor], held: HeldGradients) -> Iterator[None]:
    """Add the gradients computed inside to `held`, and leave each `.grad` as it was.

    A schedule runs its backward passes during the user's forward call, before it is known whether the loss will be
    scaled, dropped or preceded by `zero_grad`.
    """
    earlier = [(parameter, parameter.grad) for parameter in parameters]
    for parameter, _ in earlier:
        parameter.grad = held.pop(parameter, None)
    try:
        yield
    finally:
        for parameter, gradient in earlier:
            if parameter.grad is not None:
                held[parameter] = parameter.grad
            parameter.grad = gradient


def release(held: HeldGradients, scale: Tensor | float) -> None:
    while held:
        parameter, gradient = held.popitem()
        gradient.mul_(scale)
        parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)


def call_on_backward(loss: Tensor, callback: Callable[[Tensor], None]) -> Tensor:
    """The loss, as a tensor whose backward hands the chain rule's scale to `callback`."""
    return _OnBackward.apply(loss.detach().requires_grad_(), callback)


class _OnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, callback: Callable[[Tensor], None]) -> Tensor:
        ctx.callback = callback
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[None, None]:
        if ctx.callback is None or torch.is_grad_enabled():
            raise FlashPipeError(
                "A pipeline's loss allows one backward, without create_graph: its activations are already freed. "
                "Add up your loss terms first, or call the model again."
            )
        callback = ctx.callback
        ctx.callback = None
        callback(scale)
        return None, None


def are_finite(parameters: Iterable[Tensor], device: torch.device) -> Tensor:
    """Whether this rank's gradients all are. Their norm is the quickest way to tell."""
    return _own_norm(parameters, 2, device) < _LARGEST_NORM


def first_at_fault(parameters: Sequence[Tensor]) -> Tensor:
    """Where `are_finite` said no: the first whose gradient is not finite, or else the one with the largest."""
    held = {p: p.grad for p in parameters if p.grad is not None and p.numel()}
    sizes = {p: float(gradient.abs().max().nan_to_num(torch.inf, torch.inf)) for p, gradient in held.items()}
    return max(sizes, key=sizes.__getitem__)


def clip(parameters: Sequence[Tensor], max_norm: float, norm: Tensor) -> None:
    """A norm that is not finite scales nothing: it would spread the fault, and hide where that began."""
    torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm.nan_to_num(0, 0))


def clip_alone(parameters: Sequence[Tensor], max_norm: float, norm_type: float, device: torch.device) -> Tensor:
    clip(parameters, max_norm, norm := _own_norm(parameters, norm_type, device))
    return norm


def global_norm(parameters: Sequence[Tensor], norm_type: float, device: torch.device) -> Tensor:
    """Collective: the norm of the gradients that all ranks name. Each must be named by one rank only."""
    return torch.linalg.vector_norm(gather_scalars(_own_norm(parameters, norm_type, device)), norm_type)


def _own_norm(parameters: Iterable[Tensor], norm_type: float, device: torch.device) -> Tensor:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return get_total_norm(gradients, norm_type).to(device, torch.float32)
