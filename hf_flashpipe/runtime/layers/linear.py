"""Takes the weight gradients of linear layers out of autograd's hands.

They can then be added to `.grad` in place, with no temporary of the weight's size, or be deferred for a zero-bubble
schedule. Either way each matrix product is computed once.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.runtime.layers.patching import wrap_forward
from hf_flashpipe.runtime.layers.products import (
    Product,
    WeightCasts,
    add_product_,
    arithmetic_dtype,
    as_operand,
    product_with,
)
from hf_flashpipe.runtime.layers.quantized import is_4bit_linear, is_quantized_linear, keep_trainable, share_scales
from hf_flashpipe.runtime.layers.recompute import is_selective, keep_product
from hf_flashpipe.runtime.layers.slow_bfloat16 import add_widened_product_, needs_widening
from hf_flashpipe.torch_private import has_gradient_hooks


@dataclass(frozen=True)
class WeightGradient:
    """One that is yet to be computed."""

    weight: Tensor
    inputs: Tensor  # (tokens, in features)
    output_grad: Tensor  # (tokens, out features)

    @torch.no_grad()
    def accumulate(self) -> None:
        is_slow = needs_widening(self.weight)
        if self.weight.grad is None and self.weight.dtype == self.inputs.dtype and not is_slow:
            self.weight.grad = self.output_grad.T @ self.inputs
            return
        if self.weight.grad is None:
            self.weight.grad = torch.zeros_like(self.weight)
        (add_widened_product_ if is_slow else add_product_)(self.weight.grad, self.output_grad.T, self.inputs)


Route = Callable[[WeightGradient], None]  # takes a weight gradient as the backward reaches it
_AT_ONCE: Route = operator.methodcaller("accumulate")


class WeightGradientRouter:
    def __init__(self) -> None:
        self.route = _AT_ONCE
        self.casts = WeightCasts()

    def __deepcopy__(self, _: object) -> "WeightGradientRouter":
        """A layer that PEFT copies still belongs to this executor."""
        return self

    @property
    def defers(self) -> bool:
        return self.route is not _AT_ONCE

    def take_over(self, model: nn.Module) -> None:
        for module in model.modules():
            if type(module) is nn.Linear:
                wrap_forward(module, self._forward)
            elif is_4bit_linear(module):
                keep_trainable(module)
                wrap_forward(module, self._forward_4bit)
            elif is_quantized_linear(module):  # in 8 bits, whose products stay bitsandbytes' own
                share_scales(module)

    @contextlib.contextmanager
    def routing(self, route: Route) -> Iterator[None]:
        self.route = route
        try:
            yield
        finally:
            self.route = _AT_ONCE

    def _forward(self, linear: nn.Linear, stock: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        is_inference = not (torch.is_grad_enabled() or is_selective())
        if is_inference and input.dtype == torch.float32 and input.is_cpu and not torch.is_autocast_enabled("cpu"):
            return stock(input)  # at once, as the tests below take a tenth of a small layer's step of decoding
        weight, input = linear.weight, as_operand(input, linear)
        trains = weight.requires_grad and torch.is_grad_enabled()
        if trains and has_gradient_hooks(weight):  # only autograd would call them
            return stock(input)
        if not (trains or arithmetic_dtype(weight) != weight.dtype or is_selective() or needs_widening(weight)):
            return stock(input)
        tap = _Tap.apply(input, weight, self) if trains else None
        return _Product.apply(input, tap, linear.bias, product_with(weight, self.casts))

    def _forward_4bit(self, linear: nn.Linear, _: object, input: Tensor) -> Tensor:
        output = _Product.apply(as_operand(input, linear), None, linear.bias, product_with(linear.weight, self.casts))
        return output if torch.is_autocast_enabled(input.device.type) else output.to(input.dtype)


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
    def backward(ctx: Any, output_grad: Tensor) -> tuple[None, None, None]:
        inputs, output_grad = (_as_rows(tensor.detach()) for tensor in (*ctx.saved_tensors, output_grad))
        ctx.router.route(WeightGradient(ctx.weight, inputs, output_grad))
        return None, None, None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, tap: Tensor | None, bias: Tensor | None, product: Product) -> Tensor:
        ctx.product = product
        output = keep_product(lambda: product.forward(_as_rows(input), bias))
        # Detached, as a function that returns a view can't be followed by an in-place operation.
        return output.view(*input.shape[:-1], output.shape[-1]).detach()

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None, None]:
        needs_input, needs_tap, needs_bias, _ = ctx.needs_input_grad
        product = ctx.product
        ctx.product = None
        input_grad = None
        if needs_input:
            rows = product.input_gradient(_as_rows(output_grad))
            input_grad = rows.view(*output_grad.shape[:-1], rows.shape[-1])
        bias_grad = _as_rows(output_grad).sum(0) if needs_bias else None
        return input_grad, output_grad if needs_tap else None, bias_grad, None


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])
