"""Makes a schedule's gradients behave like those of one model: deferred until `backward`, tied, and clipped."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.runtime.ranks import gather_scalars
from hf_flashpipe.runtime.transport import Transport

HeldGradients = list[tuple[Tensor, Tensor]]  # parameter and gradient


@contextlib.contextmanager
def holding_gradients(parameters: Iterable[Tensor]) -> Iterator[HeldGradients]:
    """Divert the gradients computed inside into the yielded list, and leave each `.grad` as it was.

    A schedule runs its backward passes during the user's forward call, before it is known whether the loss will be
    scaled, dropped or preceded by `zero_grad`.
    """
    earlier = [(parameter, parameter.grad) for parameter in parameters]
    for parameter, _ in earlier:
        parameter.grad = None
    held: HeldGradients = []
    try:
        yield held
    finally:
        for parameter, gradient in earlier:
            if parameter.grad is not None:
                held.append((parameter, parameter.grad))
            parameter.grad = gradient


def release_on_backward(loss: Tensor, held: HeldGradients) -> Tensor:
    """The loss, as a tensor whose backward adds the held gradients to `.grad`, scaled by the chain rule."""
    return _Release.apply(loss.detach().requires_grad_(), held)


class _Release(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, held: HeldGradients) -> Tensor:
        ctx.held = held
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[None, None]:
        if ctx.held is None or torch.is_grad_enabled():
            raise FlashPipeError(
                "A pipeline's loss allows one backward, without create_graph: its activations are already freed. "
                "Add up your loss terms first, or call the model again."
            )
        held, ctx.held = ctx.held, None
        while held:
            parameter, gradient = held.pop()
            gradient.mul_(scale)
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        return None, None


def sum_tied_gradients(tied: Iterable[Tensor], transport: Transport) -> None:
    """The first and last stage each hold a copy. Given the same sum, their optimizers keep the copies equal."""
    for parameter in tied:
        if parameter.requires_grad:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            transport.sum_between_ends(parameter.grad)


def clip_by_global_norm(
    parameters: Sequence[Tensor], max_norm: float, norm_type: float, *, copies: Iterable[Tensor], device: torch.device
) -> Tensor:
    """Clip by the norm over all ranks, and return it. `copies` are clipped here but counted on another rank."""
    counted_elsewhere = set(copies)
    gradients = [p.grad for p in parameters if p.grad is not None and p not in counted_elsewhere]
    own_norm = torch.nn.utils.get_total_norm(gradients, norm_type).to(device, torch.float32)
    norm = torch.linalg.vector_norm(gather_scalars(own_norm), norm_type)
    torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    return norm
