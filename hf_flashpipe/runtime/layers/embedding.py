"""Adds an embedding's gradient to `.grad` row by row.

Autograd would fill a tensor of the whole table's size for each micro-batch, and then add that: 2.1 GB for Llama-3-8B.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hf_flashpipe.torch_private import has_gradient_hooks

_OTHER_GRADIENT = ("max_norm", "scale_grad_by_freq", "sparse")


class AddingRowsInPlace(TorchFunctionMode):
    """Takes over the lookups made inside, so it serves any module that wraps or subclasses `nn.Embedding`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if function is nn.functional.embedding and _is_ours(args[1]) and not any(map(options.get, _OTHER_GRADIENT)):
            return _Lookup.apply(*args, options.get("padding_idx"))
        return function(*args, **options)


def _is_ours(weight: Tensor) -> bool:
    """In half precision, a frequent token's row would be rounded once for each use."""
    return weight.is_leaf and weight.requires_grad and weight.itemsize >= 4 and not has_gradient_hooks(weight)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        ctx.ids = ids.flatten()
        ctx.weight = weight
        ctx.padding_id = padding_id
        return nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[None, None, None]:
        ids, weight, rows = ctx.ids, ctx.weight, output_grad.flatten(end_dim=-2)
        if ctx.padding_id is not None:
            rows = rows.masked_fill((ids == ctx.padding_id % len(weight))[:, None], 0)
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        # Each of the two adds in a fixed order on its own kind of device only, and a run must repeat bit for bit.
        if weight.is_cpu:
            weight.grad.index_add_(0, ids, rows)
        else:
            weight.grad.index_put_((ids,), rows, accumulate=True)
        return None, None, None
