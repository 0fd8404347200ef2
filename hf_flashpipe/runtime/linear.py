"""Takes the weight gradients of linear layers out of autograd's hands.

They can then be added to `.grad` in place, with no temporary of the weight's size, or be put off for a zero-bubble
schedule. Either way each matrix product is computed once.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.runtime.torch_private import has_gradient_hooks


@dataclass(frozen=True)
class WeightGradient:
    """One that is yet to be computed."""

    weight: Tensor
    inputs: Tensor  # (tokens, in features)
    output_grad: Tensor  # (tokens, out features)

    def compute(self) -> Tensor:
        return (self.output_grad.T @ self.inputs).to(self.weight.dtype)

    @torch.no_grad()
    def accumulate(self) -> None:
        if self.weight.grad is None:
            self.weight.grad = self.compute()
        elif self.weight.dtype == self.inputs.dtype:
            self.weight.grad.addmm_(self.output_grad.T, self.inputs)
        else:
            self.weight.grad.add_(self.output_grad.T @ self.inputs)


# Takes a weight gradient as the backward reaches it. What it returns, if anything, autograd adds to `.grad`.
Route = Callable[[WeightGradient], Tensor | None]
_AT_ONCE: Route = operator.methodcaller("accumulate")


class WeightGradientRouter:
    def __init__(self) -> None:
        self.route = _AT_ONCE

    def __deepcopy__(self, _: object) -> "WeightGradientRouter":
        """A layer that PEFT copies still belongs to this executor."""
        return self

    def take_over(self, model: nn.Module) -> None:
        for module in model.modules():
            if type(module) is nn.Linear and "flashpipe_unrouted" not in vars(module):
                vars(module)["flashpipe_unrouted"] = vars(module).get("forward")
                vars(module)["forward"] = functools.partial(self._forward, module, module.forward)

    @contextlib.contextmanager
    def routing(self, route: Route) -> Iterator[None]:
        self.route = route
        try:
            yield
        finally:
            self.route = _AT_ONCE

    def _forward(self, linear: nn.Linear, stock: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        if not (linear.weight.requires_grad and torch.is_grad_enabled()):
            return stock(input)
        if has_gradient_hooks(linear.weight):  # only autograd would call them
            return stock(input)
        if torch.is_autocast_enabled(input.device.type):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        tap = _Tap.apply(input, linear.weight, self)
        return _Product.apply(input, tap, linear.weight.detach(), linear.bias)


def leave_to_autograd(model: nn.Module) -> None:
    """Undo `take_over`. torch.compile would need a graph for each routed layer, and could not split it anyway."""
    for module in model.modules():
        if "flashpipe_unrouted" in vars(module):
            del module.forward
            if (earlier := vars(module).pop("flashpipe_unrouted")) is not None:
                module.forward = earlier


class _Tap(torch.autograd.Function):
    """Keeps the input, and returns an empty stand-in for the output, through which the output's gradient comes back.

    It is apart from the product so that a checkpoint, which stops recomputing at its last saved tensor, skips the
    product of its last linear layer, as it does with torch's own.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, router: WeightGradientRouter) -> Tensor:
        ctx.save_for_backward(input)
        ctx.weight, ctx.router = weight, router
        return input.new_empty_strided((*input.shape[:-1], len(weight)), (0,) * input.ndim)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[None, Tensor | None, None]:
        inputs, output_grad = (rows.detach().reshape(-1, rows.shape[-1]) for rows in (*ctx.saved_tensors, output_grad))
        return None, ctx.router.route(WeightGradient(ctx.weight, inputs, output_grad)), None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, tap: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight  # cast again in the backward, or each micro-batch in flight would keep its own copy
        # Detached, as a function that returns a view can't be followed by an in-place operation.
        return nn.functional.linear(input, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, Tensor, None, Tensor | None]:
        needs_input, _, _, needs_bias = ctx.needs_input_grad
        weight, ctx.weight = ctx.weight, None
        input_grad = output_grad @ weight.to(output_grad.dtype) if needs_input else None
        bias_grad = output_grad.reshape(-1, len(weight)).sum(0) if needs_bias else None
        return input_grad, output_grad, None, bias_grad
