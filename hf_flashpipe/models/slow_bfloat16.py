"""Linear layers that store bfloat16 and multiply in float32, for CPUs that have no bfloat16 arithmetic.

On those, torch's own backward runs at about a hundredth of the speed.
"""

import mmap
import types
from collections.abc import Iterator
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
            module.register_forward_pre_hook(_match_master_weights)


def _is_on_plain_cpu(input: Tensor) -> bool:
    """Fake tensors, which stand in for another device's, are of a subclass."""
    return type(input) is Tensor and input.is_cpu and not torch.is_autocast_enabled("cpu")


def _match_master_weights(linear: nn.Module, args: tuple[Tensor]) -> Tensor | None:
    """A layer that is trained may have become float32 since. Elsewhere autocast would cast for it."""
    return args[0].float() if linear.weight.dtype == torch.float32 and _is_on_plain_cpu(args[0]) else None


def _forward(linear: nn.Linear, input: Tensor) -> Tensor:
    if linear.weight.dtype != torch.bfloat16 or not _is_on_plain_cpu(input):
        return nn.Linear.forward(linear, input)
    output = _WidenedProduct.apply(input.reshape(-1, input.shape[-1]), linear.weight)
    output = output.view(*input.shape[:-1], linear.out_features)
    return (output if linear.bias is None else output + linear.bias).to(input.dtype)


def _widened_blocks(weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Rows of the weight in float32, all in one buffer.

    That is mapped apart from the heap, where freed blocks between live activations added 2 GB for Llama-3-8B.
    """
    step, width = min(len(weight), max(1, _WEIGHTS_PER_BLOCK // weight.shape[1])), weight.shape[1]
    buffer = torch.frombuffer(mmap.mmap(-1, 4 * step * width), dtype=torch.float32).view(step, width)
    for start in range(0, len(weight), step):
        block = weight[start : start + step]
        yield slice(start, start + step), buffer[: len(block)].copy_(block)


class _WidenedProduct(torch.autograd.Function):
    """`input @ weight.T` in float32, for rows of tokens. The weight is widened again in the backward, not kept."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(input if weight.requires_grad else None, weight)
        wide, output = input.float(), input.new_empty((len(input), len(weight)), dtype=torch.float32)
        for rows, block in _widened_blocks(weight):
            torch.mm(wide, block.T, out=output[:, rows])
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (input, weight), (needs_input, needs_weight) = ctx.saved_tensors, ctx.needs_input_grad
        input_grad = output_grad.new_zeros(len(output_grad), weight.shape[1]) if needs_input else None
        weight_grad, wide = (torch.empty_like(weight), input.float()) if needs_weight else (None, None)
        for rows, block in _widened_blocks(weight):
            if input_grad is not None:
                input_grad.addmm_(output_grad[:, rows], block)
            if weight_grad is not None and wide is not None:
                weight_grad[rows] = torch.mm(output_grad[:, rows].T, wide, out=block)
        return input_grad, weight_grad
