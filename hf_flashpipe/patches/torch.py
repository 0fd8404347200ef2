"""What we change in torch. Calling one of these again with the same argument does nothing."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from hf_flashpipe.patches.wrapping import wrap
from hf_flashpipe.torch_private import TensorBase


@functools.cache
def allow_empty_optimizers(is_needed: Callable[[], bool]) -> None:
    """A stage with nothing to train builds its optimizer from an empty list, which torch refuses."""

    def init(stock: Callable[..., None], optimizer: Optimizer, params: Any, *args: Any, **kwargs: Any) -> None:
        if is_needed() and not isinstance(params, Tensor):
            params = list(params) or [{"params": []}]
        stock(optimizer, params, *args, **kwargs)

    wrap(Optimizer, "__init__", init)


@functools.cache
def on_each_new_optimizer(callback: Callable[[Optimizer], None]) -> None:
    def init(stock: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        stock(optimizer, *args, **kwargs)
        callback(optimizer)

    wrap(Optimizer, "__init__", init)


@functools.cache
def convert_assigned_data(convert: Callable[[Tensor], Tensor]) -> None:
    """`tensor.data = value` then assigns `convert(value)`."""
    stock: Any = TensorBase.data
    Tensor.data = property(stock.__get__, lambda tensor, value: stock.__set__(tensor, convert(value)))  # type: ignore[assignment]


@functools.cache
def around_clipping(wrapper: Callable[..., Tensor]) -> None:
    """Wrap `clip_grad_norm_`, for code that imports it from now on."""
    wrap(nn.utils.clip_grad, "clip_grad_norm_", wrapper)
    nn.utils.clip_grad_norm_ = nn.utils.clip_grad.clip_grad_norm_


@functools.cache
def around_clipping_norm(wrapper: Callable[..., Tensor]) -> None:
    """Wrap `get_total_norm`. Inside `clip_grad_norm_`, that also reaches code which has imported it already."""
    wrap(nn.utils.clip_grad, "_get_total_norm", wrapper)
    wrap(nn.utils, "get_total_norm", wrapper)


@functools.cache
def around_unscaling(wrapper: Callable[..., Any]) -> None:
    """Wrap the step in which `GradScaler` unscales an optimizer's gradients, and looks for an overflow."""
    wrap(GradScaler, "_unscale_grads_", wrapper)


@functools.cache
def around_ddp(wrapper: Callable[..., None]) -> None:
    """Wrap the constructor of `DistributedDataParallel`."""
    wrap(nn.parallel.DistributedDataParallel, "__init__", wrapper)


@functools.cache
def keep_process_group(destroy_later: Callable[[], None]) -> None:
    """The default group exists before the script asks for it, and must outlive the script's last use of its model."""

    def destroy(stock: Callable[..., None], group: dist.ProcessGroup | None = None) -> None:
        destroy_later() if group in (None, dist.group.WORLD) else stock(group)

    def init(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not dist.is_initialized():
            stock(*args, **kwargs)

    wrap(dist, "destroy_process_group", destroy)
    wrap(dist, "init_process_group", init)
