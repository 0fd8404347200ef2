"""Takes weight gradients out of a compiled backward, so that a zero-bubble schedule can defer them there too.

The graph calls an operator of ours in the place of each product. A compiler drops what no result depends on, so that
operator gives the gradient of a token, whose address also says which layer is meant.
"""

import types
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.runtime.layers.linear import WeightGradient, WeightGradientRouter
from hf_flashpipe.runtime.layers.patching import replace_forward
from hf_flashpipe.torch_private import has_gradient_hooks

_by_token = weakref.WeakValueDictionary[int, nn.Linear]()


def route_when_compiled(layer: nn.Module, router: WeightGradientRouter) -> None:
    """Adapters are left alone: their gradients cost less than the copies would."""
    for name, linear in layer.named_modules():
        if type(linear) is nn.Linear and linear.weight.requires_grad and "lora_" not in name:
            token = linear.weight.new_zeros(1, requires_grad=True)
            vars(linear).update(flashpipe_token=token, flashpipe_router=router)
            _by_token[token.data_ptr()] = linear
            if not has_gradient_hooks(linear.weight):
                replace_forward(linear, types.MethodType(_forward, linear))  # one function, and so one graph for all


def _forward(linear: Any, input: Tensor) -> Tensor:
    if not (linear.weight.requires_grad and torch.is_grad_enabled()):
        return nn.functional.linear(input, linear.weight, linear.bias)
    output = nn.functional.linear(input, linear.weight.detach(), linear.bias)
    return _Tap.apply(output, input.detach().to(output.dtype), linear.flashpipe_token)


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, input: Tensor, token: Tensor) -> Tensor:
        ctx.save_for_backward(input, token)
        return output.clone()  # which the compiler removes

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, None, Tensor]:
        return output_grad, None, _route(*ctx.saved_tensors, output_grad)


@torch.library.custom_op("flashpipe::route_weight_gradient", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _route(input: Tensor, token: Tensor, output_grad: Tensor) -> Tensor:
    linear = _by_token[token.data_ptr()]
    router: WeightGradientRouter = vars(linear)["flashpipe_router"]
    # The graph reuses its buffers, so what is to wait must be copied.
    rows = (tensor.flatten(end_dim=-2) for tensor in (input, output_grad))
    router.route(WeightGradient(linear.weight, *(map(torch.clone, rows) if router.defers else rows)))
    return torch.zeros_like(token)


_route.register_fake(lambda input, token, output_grad: torch.empty_like(token))
