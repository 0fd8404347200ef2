"""Linear layers that store bfloat16 and multiply in float32, for CPUs that have no bfloat16 arithmetic.

On those, torch's own backward runs at about a hundredth of the speed.
"""

import types
from typing import Any

import torch
from torch import Tensor, nn

_WEIGHTS_PER_BLOCK = 2**22  # 16 MiB in float32: small enough for malloc to reuse


def cpu_lacks_bfloat16() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def multiply_in_float32(model: nn.Module) -> None:
    """Does nothing on other CPUs, and changes nothing for a layer that is on a GPU or under autocast when it runs."""
    for module in model.modules() if cpu_lacks_bfloat16() else ():
        if type(module) is nn.Linear and module.weight.dtype == torch.bfloat16 and "forward" not in vars(module):
            vars(module)["forward"] = types.MethodType(_forward, module)  # a method follows a deep copy
            module.register_forward_pre_hook(_match_master_weights)


def _is_on_plain_cpu(input: Tensor) -> bool:
    return input.is_cpu and not torch.is_autocast_enabled("cpu")


def _match_master_weights(linear: nn.Module, args: tuple[Tensor]) -> Tensor | None:
    """A layer that is trained may have become float32 since. Elsewhere autocast would cast for it."""
    return args[0].float() if linear.weight.dtype == torch.float32 and _is_on_plain_cpu(args[0]) else None


def _forward(linear: nn.Linear, input: Tensor) -> Tensor:
    if linear.weight.dtype != torch.bfloat16 or not _is_on_plain_cpu(input):
        return nn.Linear.forward(linear, input)
    output = _WidenedProduct.apply(input, linear.weight)
    return (output if linear.bias is None else output + linear.bias).to(input.dtype)


def _blocks(weight: Tensor) -> list[slice]:
    rows = max(1, _WEIGHTS_PER_BLOCK // weight.shape[1])
    return [slice(start, start + rows) for start in range(0, len(weight), rows)]


class _WidenedProduct(torch.autograd.Function):
    """`input @ weight.T` in float32. The weight is widened a block at a time, and again in the backward."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(input if weight.requires_grad else None, weight)
        wide = input.float()
        return torch.cat([wide @ weight[rows].float().T for rows in _blocks(weight)], dim=-1)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        input, weight = ctx.saved_tensors
        input_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            input_grad = sum(output_grad[..., rows] @ weight[rows].float() for rows in _blocks(weight))
        if ctx.needs_input_grad[1]:
            inputs, grads = input.reshape(-1, weight.shape[1]).float(), output_grad.reshape(-1, len(weight))
            weight_grad = torch.cat([(grads[:, rows].T @ inputs).to(weight.dtype) for rows in _blocks(weight)])
        return input_grad, weight_grad  # type: ignore[return-value]
