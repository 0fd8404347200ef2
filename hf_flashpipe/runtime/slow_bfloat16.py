"""Linear layers that store bfloat16 and multiply in float32, for CPUs that have no bfloat16 arithmetic.

On those, torch's own backward runs at about a hundredth of the speed.
"""

import mmap
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

_WEIGHTS_PER_BLOCK = 2**21  # 8 MiB in float32


def cpu_lacks_bfloat16() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def multiply_in_float32(model: nn.Module) -> None:
    """Does nothing on other CPUs, and changes nothing for a layer that is on a GPU or under autocast when it runs."""
    for module in model.modules() if cpu_lacks_bfloat16() else ():
        if type(module) is nn.Linear and module.weight.dtype == torch.bfloat16 and "forward" not in vars(module):
            vars(module)["forward"] = types.MethodType(_forward, module)  # a method follows a deep copy


def needs_widening(weight: Tensor, input: Tensor) -> bool:
    return weight.dtype == torch.bfloat16 and _is_on_plain_cpu(input) and cpu_lacks_bfloat16()


def _is_on_plain_cpu(input: Tensor) -> bool:
    """Fake tensors, which stand in for another device's, are of a subclass."""
    return type(input) is Tensor and input.is_cpu and not torch.is_autocast_enabled("cpu")


def _forward(linear: nn.Linear, input: Tensor) -> Tensor:
    if linear.weight.dtype == torch.float32 and _is_on_plain_cpu(input):
        input = input.float()  # a layer that is trained may have become float32 since. Elsewhere autocast casts for it
    if linear.weight.dtype != torch.bfloat16 or not _is_on_plain_cpu(input):
        return nn.Linear.forward(linear, input)
    output = _WidenedLinear.apply(input.reshape(-1, input.shape[-1]), linear.weight, linear.bias)
    return output.view(*input.shape[:-1], linear.out_features)


@dataclass(frozen=True)
class WidenedProduct:
    """A `Product` that widens the weight again in the backward, and never holds all of it in float32."""

    weight: Tensor

    def forward(self, rows: Tensor, onto: Tensor | None = None) -> Tensor:
        wide, output = rows.float(), rows.new_empty((len(rows), len(self.weight)), dtype=torch.float32)
        for features, block in _widened_blocks(self.weight):
            torch.mm(wide, block.T, out=output[:, features])
        return (output if onto is None else output.add_(onto)).to(rows.dtype)

    def input_gradient(self, output_grad: Tensor, onto: Tensor | None = None) -> Tensor:
        wide = output_grad.float()
        total = wide.new_zeros(len(wide), self.weight.shape[1]) if onto is None else onto.float()
        for features, block in _widened_blocks(self.weight):
            total.addmm_(wide[:, features], block)
        return total.to(output_grad.dtype)


def _widened_blocks(weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Rows of the weight in float32, all in one buffer.

    That is mapped apart from the heap, where freed blocks between live activations added 2 GB for Llama-3-8B.
    """
    step, width = min(len(weight), max(1, _WEIGHTS_PER_BLOCK // weight.shape[1])), weight.shape[1]
    buffer = torch.frombuffer(mmap.mmap(-1, 4 * step * width), dtype=torch.float32).view(step, width)
    for start in range(0, len(weight), step):
        block = weight[start : start + step]
        yield slice(start, start + step), buffer[: len(block)].copy_(block)


class _WidenedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return WidenedProduct(weight).forward(rows, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        (rows, weight), (needs_input, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        input_grad = WidenedProduct(weight).input_gradient(output_grad) if needs_input else None
        weight_grad = None
        if needs_weight:
            weight_grad, wide_rows, wide_grad = torch.empty_like(weight), rows.float(), output_grad.float()
            for features, block in _widened_blocks(weight):
                weight_grad[features] = torch.mm(wide_grad[:, features].T, wide_rows, out=block)
        return input_grad, weight_grad, output_grad.sum(0) if needs_bias else None
