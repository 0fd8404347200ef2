"""The matrix products of a linear layer, apart from autograd and from how its weight is stored."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from hf_flashpipe.runtime.layers.quantized import dequantize, is_4bit
from hf_flashpipe.runtime.layers.slow_bfloat16 import WidenedProduct, needs_widening
from hf_flashpipe.torch_private import count_writes

_BLOCKS = 8  # of a weight's rows, where its gradient can't be summed in place


class Product(Protocol):
    """Both methods take rows of tokens. The result is added to `onto`, which may be overwritten, in the same pass."""

    def forward(self, rows: Tensor, onto: Tensor | None = None) -> Tensor:
        """`rows @ weight.T`. A bias serves as `onto` too."""

    def input_gradient(self, output_grad: Tensor, onto: Tensor | None = None) -> Tensor:
        """`output_grad @ weight`."""


class WeightCasts:
    """Weights in the dtype of the arithmetic."""

    def __init__(self) -> None:
        # By address. Each source is held beside its cast, so that no other tensor can take that address.
        self._kept: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] | None = None

    def __deepcopy__(self, _: object) -> "WeightCasts":
        """A layer that PEFT copies still belongs to this executor."""
        return self

    @contextlib.contextmanager
    def keeping(self, enabled: bool = True) -> Iterator[None]:
        """Cast each weight once, in place of once for each product. No weight may change inside."""
        earlier = self._kept
        self._kept = {} if enabled else None
        try:
            yield
        finally:
            self._kept = earlier

    @property
    def kept_bytes(self) -> int:
        return sum(cast.nbytes for _, cast in (self._kept or {}).values())

    def cast(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if weight.dtype == dtype or self._kept is None:
            return weight.to(dtype)
        if (key := (weight.data_ptr(), dtype)) not in self._kept:
            self._kept[key] = weight, weight.to(dtype)
        return self._kept[key][1]


@dataclass(frozen=True)
class DenseProduct:
    """It asks for the cast again in the backward, or each micro-batch in flight would keep a copy of its own."""

    weight: Tensor
    casts: WeightCasts

    def forward(self, rows: Tensor, onto: Tensor | None = None) -> Tensor:
        return _multiply(rows, self.casts.cast(self.weight, rows.dtype).T, onto)

    def input_gradient(self, output_grad: Tensor, onto: Tensor | None = None) -> Tensor:
        return _multiply(output_grad, self.casts.cast(self.weight, output_grad.dtype), onto)


@dataclass(frozen=True)
class QuantizedProduct:
    """It dequantizes for one product at a time, and rounds as bitsandbytes' own forward and backward do."""

    weight: Tensor

    def forward(self, rows: Tensor, onto: Tensor | None = None) -> Tensor:
        return product_with(dequantize(self.weight, rows.dtype), WeightCasts()).forward(rows, onto)

    def input_gradient(self, output_grad: Tensor, onto: Tensor | None = None) -> Tensor:
        dense = dequantize(self.weight).to(output_grad.dtype)
        return product_with(dense, WeightCasts()).input_gradient(output_grad, onto)


def product_with(weight: Tensor, casts: WeightCasts) -> Product:
    """It stays with the weight's present memory, which PipeDream swaps between versions."""
    if is_4bit(weight):
        return QuantizedProduct(weight)
    return WidenedProduct(weight.detach()) if needs_widening(weight) else DenseProduct(weight.detach(), casts)


def arithmetic_dtype(weight: Tensor) -> torch.dtype:
    """Autocast's, else the weight's own."""
    device = weight.device.type
    is_cast = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else weight.dtype


def as_operand(input: Tensor, linear: nn.Linear) -> Tensor:
    if is_4bit(weight := linear.weight) and not torch.is_autocast_enabled(input.device.type):
        return input.to(vars(linear)["compute_dtype"] or input.dtype)
    if needs_widening(weight) or input.dtype == (dtype := arithmetic_dtype(weight)):
        return input
    return _SharedCast.apply(input, dtype)


class _SharedCast(torch.autograd.Function):
    """Layers that read one input, as the query's, key's and value's do, keep one cast of it between them.

    Each still has a node of its own, so their gradients are summed in the input's dtype.
    """

    _latest: ClassVar = WeakTensorKeyDictionary()  # one entry, which goes when its input does

    @staticmethod
    def forward(ctx: Any, input: Tensor, dtype: torch.dtype) -> Tensor:
        if input.is_inference():  # which counts no writes
            return input.to(dtype)
        known, cast = _SharedCast._latest.get(input, (None, None))
        if known != (state := (dtype, count_writes(input))):
            _SharedCast._latest.clear()
            _SharedCast._latest[input] = state, (cast := input.to(dtype))
        return cast.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None  # autograd widens it


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right` with no temporary of its size, also where `total` is float32 and the others are not."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif _sums_across_dtypes(total.device, total.dtype, left.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        for block, rows in zip(total.chunk(_BLOCKS), left.chunk(_BLOCKS), strict=True):
            block.add_(rows @ right)


@functools.cache
def _sums_across_dtypes(device: torch.device, wide: torch.dtype, narrow: torch.dtype) -> bool:
    """cuBLAS does, and then never rounds the product. A CPU doesn't, and on ROCm it depends on the library."""
    total, factor = (torch.zeros(8, 8, dtype=dtype, device=device) for dtype in (wide, narrow))
    try:
        torch.addmm(total, factor, factor, out_dtype=wide, out=total)
    except RuntimeError:
        return False
    return True


def _multiply(left: Tensor, right: Tensor, onto: Tensor | None) -> Tensor:
    if onto is None:
        return left @ right
    onto = onto.to(left.dtype)
    return onto.addmm_(left, right) if onto.ndim == 2 else torch.addmm(onto, left, right)
