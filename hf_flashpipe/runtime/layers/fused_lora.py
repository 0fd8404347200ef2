"""A frozen linear layer and its LoRA adapter as one autograd function.

PEFT copies each input to the adapter's float32, keeps a copy for every layer that reads it, and passes over the output
three more times to scale and add. Here layers share their input, and the base product is summed onto the adapter's.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.runtime.layers.patching import wrap_forward
from hf_flashpipe.runtime.layers.products import Product, WeightCasts, arithmetic_dtype, as_operand, product_with
from hf_flashpipe.runtime.layers.quantized import is_4bit_linear
from hf_flashpipe.runtime.layers.recompute import keep_product
from hf_flashpipe.torch_private import has_module_hooks

# By name, as importing PEFT takes seconds.
_PEFT_LAYERS = (("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit"))


def fuse_lora(model: nn.Module, casts: WeightCasts) -> None:
    """What is covered is decided at each call, so adapters may still be switched, merged or hooked."""
    for module in model.modules():
        if (type(module).__module__, type(module).__name__) in _PEFT_LAYERS:
            wrap_forward(module, functools.partial(_forward, casts))


def _forward(
    casts: WeightCasts, layer: Any, stock: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    name = None if args or kwargs else _plain_adapter(layer, x)
    if name is None:
        return stock(x, *args, **kwargs)
    base, down, up = layer.base_layer, layer.lora_A[name].weight, layer.lora_B[name].weight
    rows, dropout = as_operand(x, base).reshape(-1, x.shape[-1]), layer.lora_dropout[name]
    undropped, scaling = None, layer.scaling[name]
    if dropout.training and (p := getattr(dropout, "p", 0)):
        undropped, scaling = torch.empty_like(rows, dtype=torch.bool).bernoulli_(1 - p), scaling / (1 - p)
    adapter = _Adapter(down.detach(), up.detach(), scaling, arithmetic_dtype(down), casts)

    with torch.no_grad():
        low_rank = keep_product(lambda: adapter.input(rows, undropped) @ adapter.down.T)
    saved = _Saved.apply(rows, low_rank, undropped, down, up, base.bias)
    product = product_with(base.weight, casts)
    return _AdaptedProduct.apply(rows, down, up, base.bias, low_rank, product, adapter, [saved], x.shape[:-1])


def _plain_adapter(layer: Any, x: Tensor) -> str | None:
    """The name of the one active adapter, if this function gives all that PEFT's forward would."""
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or layer.disable_adapters or layer.merged or names[0] in layer.lora_variant:
        return None
    [name] = names
    linears, dropout = (layer.base_layer, layer.lora_A[name], layer.lora_B[name]), layer.lora_dropout[name]
    # A 4-bit layer may compute in a dtype of its own, and PEFT then adds in the input's.
    is_4bit = is_4bit_linear(base := layer.base_layer)
    is_plain = (
        all(type(linear) is nn.Linear and type(linear.weight) is nn.Parameter for linear in linears[is_4bit:])
        and (not is_4bit or base.compute_dtype in (None, x.dtype) or torch.is_autocast_enabled(x.device.type))
        and (type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and dropout.p < 1))
        and not base.weight.requires_grad
        and layer.lora_B[name].bias is None
        and not any(map(has_module_hooks, (*linears, dropout)))
    )
    return name if is_plain else None


@dataclass(frozen=True)
class _Adapter:
    stored_down: Tensor  # PEFT's A: (rank, in features)
    stored_up: Tensor  # PEFT's B: (out features, rank)
    scaling: float  # dropout's included
    dtype: torch.dtype  # of its arithmetic
    casts: WeightCasts

    @property
    def down(self) -> Tensor:
        return self.casts.cast(self.stored_down, self.dtype)

    @property
    def up(self) -> Tensor:
        return self.casts.cast(self.stored_up, self.dtype)

    def input(self, rows: Tensor, undropped: Tensor | None) -> Tensor:
        return (rows if undropped is None else rows * undropped).to(self.dtype)


class _Saved(torch.autograd.Function):
    """Only holds tensors for `_AdaptedProduct`, which reads them from its result's `grad_fn`.

    A checkpoint stops recomputing at its last saved tensor. By saving before the product, a layer's last one is spared.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, low_rank: Tensor, undropped: Tensor | None, *_: Tensor | None) -> Tensor:
        """It also takes the product's parameters, so that it has a node whenever the product has one."""
        ctx.save_for_backward(rows, low_rank, undropped)
        return rows.new_empty(0)


class _AdaptedProduct(torch.autograd.Function):
    """The base weight is behind a `Product`, so it may be stored in any form."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        down: Tensor,
        up: Tensor,
        bias: Tensor | None,
        low_rank: Tensor,
        base: Product,
        adapter: _Adapter,
        saved: list[Tensor],  # in a list, which autograd doesn't look into
        tokens: torch.Size,
    ) -> Tensor:
        ctx.base, ctx.adapter, ctx.saved = base, adapter, saved

        def multiply() -> Tensor:
            scaled = low_rank * adapter.scaling
            return base.forward(rows, nn.functional.linear(scaled, adapter.up, _cast(bias, adapter.dtype)))

        # Detached, as a function that returns a view can't be followed by an in-place operation.
        return keep_product(multiply).view(*tokens, len(up)).detach()

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        adapter, (needs_input, needs_down, needs_up, needs_bias) = ctx.adapter, ctx.needs_input_grad[:4]
        holder = ctx.saved.pop()
        rows, low_rank, undropped = holder.grad_fn.saved_tensors
        output_grad = output_grad.reshape(-1, output_grad.shape[-1])
        adapter_grad = output_grad.to(adapter.dtype)
        low_rank_grad = (adapter_grad @ adapter.up).mul_(adapter.scaling)

        down_grad = low_rank_grad.T @ adapter.input(rows, undropped) if needs_down else None
        up_grad = adapter_grad.T @ (low_rank * adapter.scaling) if needs_up else None
        input_grad = None
        if needs_input:
            through_adapter = low_rank_grad @ adapter.down
            if undropped is not None:
                through_adapter.mul_(undropped)
            input_grad = ctx.base.input_gradient(output_grad, through_adapter)
        return input_grad, down_grad, up_grad, output_grad.sum(0) if needs_bias else None, *[None] * 5


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)
