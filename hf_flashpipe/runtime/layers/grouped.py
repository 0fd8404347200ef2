"""Products of a stack of matrices, one for each expert, with tokens that are sorted by their expert."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_flashpipe.runtime.layers.quantized import dequantize_matrices, is_4bit, unpacked_shape

VALUES_AT_A_TIME = 2**25  # of the weights: ten of Qwen3-30B-A3B's largest matrices, or two of gpt-oss's

_ALIGNMENT_BYTES = 16  # of a row, for torch's grouped product


class Groups(NamedTuple):
    """Where each expert's rows end."""

    ends: Tensor  # int32
    host_ends: list[int]


def grouped_product(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """(rows, in) by (experts, in, out). Padding is needed only for a tiny model, or a tiny rank."""
    _, inputs, outputs = stack.shape
    more_inputs, more_outputs = (-size % (_ALIGNMENT_BYTES // rows.itemsize) for size in (inputs, outputs))
    if not (more_inputs or more_outputs):
        return nn.functional.grouped_mm(rows, stack, offs=ends)
    rows, stack = nn.functional.pad(rows, (0, more_inputs)), nn.functional.pad(stack, (0, more_outputs, 0, more_inputs))
    return nn.functional.grouped_mm(rows, stack, offs=ends)[:, :outputs]


def frozen_product(rows: Tensor, weight: Tensor, groups: Groups, *, transposes: bool, onto: Tensor | None) -> Tensor:
    """By a frozen stack, in 4 bits or any dtype. The result is added to `onto`, which is overwritten."""
    return _FrozenProduct.apply(onto, rows, _Stack(weight, groups), transposes)


class _Stack(NamedTuple):
    weight: Tensor
    groups: Groups

    def multiply(self, rows: Tensor, transposes: bool, onto: Tensor | None = None) -> Tensor:
        """A few experts at a time are brought to the dtype of the rows, and none outlives its product."""
        (experts, *sides), (ends, host_ends) = unpacked_shape(self.weight), self.groups
        output = rows.new_empty(len(rows), sides[not transposes]) if onto is None else onto
        step = max(1, VALUES_AT_A_TIME // (sides[0] * sides[1]))
        for first in range(0, experts, step):
            last = min(first + step, experts)
            start, stop = host_ends[first - 1] if first else 0, host_ends[last - 1]
            if start == stop:
                continue
            few = dequantize_matrices(self.weight, first, last) if is_4bit(self.weight) else self.weight[first:last]
            few = few.to(rows.dtype)
            product = grouped_product(rows[start:stop], few.mT if transposes else few, ends[first:last] - start)
            (Tensor.copy_ if onto is None else Tensor.add_)(output[start:stop], product)
        return output


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, onto: Tensor | None, rows: Tensor, stack: _Stack, transposes: bool) -> Tensor:
        """Autograd takes the first argument for the one that is overwritten, if that is a view."""
        ctx.stack = stack
        ctx.transposes = transposes
        if onto is not None:
            ctx.mark_dirty(onto)
        return stack.multiply(rows, transposes, onto)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        needs_onto, needs_rows, *_ = ctx.needs_input_grad
        output_grad = output_grad.contiguous()
        rows_grad = ctx.stack.multiply(output_grad, not ctx.transposes) if needs_rows else None
        return output_grad if needs_onto else None, rows_grad, None, None
