"""Makes fused experts follow autocast.

torch's grouped product has no autocast rule, and transformers widens the input to the weights. So float32 experts
would multiply in float32, without the matrix units.
"""

import contextlib
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_flashpipe.models.experts.frozen import experts_forward, is_fused, needs_our_forward, stacks_of
from hf_flashpipe.models.transformers_private import groups_its_products
from hf_flashpipe.runtime.layers.products import WeightCasts, arithmetic_dtype
from hf_flashpipe.torch_private import innermost_saved_tensors_hooks


def cast_experts(model: nn.Module, casts: WeightCasts) -> None:
    for module in filter(is_fused, model.modules()):
        # One function for all, and so one compiled graph.
        vars(module).update(flashpipe_casts=casts, forward=types.MethodType(_forward, module))


def _forward(experts: Any, *args: Any, **kwargs: Any) -> Tensor:
    if needs_our_forward(experts):
        return experts_forward(experts, *args, **kwargs)
    weights = stacks_of(experts)
    dtype, stock = arithmetic_dtype(weights["down_proj"]), type(experts).forward
    if dtype == weights["down_proj"].dtype or not groups_its_products(experts):
        return stock(_WithWeights(experts, weights), *args, **kwargs)
    # An adapter computes them anew for each call, so only their cast is worth keeping.
    if torch.compiler.is_compiling() or not all(isinstance(weight, nn.Parameter) for weight in weights.values()):
        return stock(_WithWeights(experts, {name: one.to(dtype) for name, one in weights.items()}), *args, **kwargs)
    cast = {name: _Cast.apply(weight, dtype, experts.flashpipe_casts) for name, weight in weights.items()}
    sources = {cast[name].data_ptr(): weight.detach() for name, weight in weights.items()}
    with _saving_sources(sources, experts.flashpipe_casts):
        return stock(_WithWeights(experts, cast), *args, **kwargs)


class _WithWeights:
    """The experts as transformers' forward sees them."""

    def __init__(self, experts: nn.Module, weights: Mapping[str, Tensor]) -> None:
        self._experts, self._weights = experts, weights

    def __getattr__(self, name: str) -> Any:
        return self._weights[name] if name in self._weights else getattr(self._experts, name)


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype, casts: WeightCasts) -> Tensor:
        return casts.cast(weight.detach(), dtype).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None  # autograd widens it


class _ViewOfCast(NamedTuple):
    source: Tensor
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]


@contextlib.contextmanager
def _saving_sources(sources: Mapping[int, Tensor], casts: WeightCasts) -> Iterator[None]:
    """The backward asks for each cast again, or every micro-batch in flight would keep a copy of its own.

    `sources` are by their cast's address. Other tensors go to the checkpoint's hooks, if there is one.
    """
    stock_pack, stock_unpack = innermost_saved_tensors_hooks() or (Tensor.detach, Tensor.detach)

    def pack(tensor: Tensor) -> object:
        source = sources.get(tensor.data_ptr())
        if source is None:
            return stock_pack(tensor)
        return _ViewOfCast(source, tensor.dtype, tensor.shape, tensor.stride())

    def unpack(saved: Any) -> Tensor:
        if not isinstance(saved, _ViewOfCast):
            return stock_unpack(saved)
        return casts.cast(saved.source, saved.dtype).as_strided(saved.shape, saved.strides)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
