"""Products of a stack of matrices, one for each expert, with tokens that are sorted by their expert."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_flashpipe.runtime.layers.quantized import dequantize_matrices, is_4bit, unpacked_shape

VALUES_AT_A_TIME = 2**25  # of the weights: ten of Qwen3-30B-A3B's largest matrices, or two of gpt-oss's

_ALIGNMENT_BYTES = 16  # of a row, for torch's grouped product


@dataclass
class Groups:
    """Where each expert's rows end."""

    ends: Tensor  # int32

    def rows_of(self, first: int, last: int) -> slice:
        """Of those experts. Unless they are all, the host has to wait for the card, once."""
        return slice(0, None) if last - first == len(self.ends) else slice(self._starts[first], self._starts[last])

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *self.ends.tolist()]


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
        experts, *sides = unpacked_shape(self.weight)
        output = rows.new_empty(len(rows), sides[not transposes]) if onto is None else onto
        is_ready = self.weight.dtype == rows.dtype and not is_4bit(self.weight)
        step = experts if is_ready else max(1, VALUES_AT_A_TIME // (sides[0] * sides[1]))
        for first in range(0, experts, step):
            own = self.groups.rows_of(first, last := min(first + step, experts))
            if own.start == own.stop:
                continue
            few = dequantize_matrices(self.weight, first, last) if is_4bit(self.weight) else self.weight[first:last]
            few, ends = few.to(rows.dtype), self.groups.ends[first:last] - own.start
            product = grouped_product(rows[own], few.mT if transposes else few, ends)
            (Tensor.copy_ if onto is None else Tensor.add_)(output[own], product)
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
