"""The private parts of torch that we use."""

from collections import OrderedDict
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["TorchDispatchMode", "tree_leaves"]

_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")

# `scaled_dot_product_attention` runs these two on a CPU, but hides the log-sum-exp that our backward needs.
fused_cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
fused_cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

# And these two where it chooses cuDNN.
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention.default
cudnn_attention_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default

# And these where it chooses FlashAttention, which also take packed documents.
flash_attention = torch.ops.aten._flash_attention_forward.default
flash_attention_backward = torch.ops.aten._flash_attention_backward.default

# Fails on the device, so the host need not wait for the value.
assert_on_device = torch._assert_async

# All that torch.distributed.checkpoint's pickled index needs, by module.
CHECKPOINT_INDEX_CLASSES = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
}


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def has_module_hooks(module: nn.Module) -> bool:
    """Its own, or those of all modules."""
    return any(getattr(module, f"_{kind}") or getattr(nn.modules.module, f"_global_{kind}") for kind in _HOOKS)


def count_writes(tensor: Tensor) -> int:
    """By torch's in-place operators, to it or to any view of it."""
    return tensor._version


def innermost_saved_tensors_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def allowing_side_effects(compiled: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Inside a traced checkpoint. The `kernels` package sets and resets a global around each attention module."""
    return torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)(compiled)


def inductor_options(mode: str | None) -> dict[str, Any]:
    """What one of `torch.compile`'s modes stands for, with the one default that the environment can change."""
    from torch._inductor import config, list_mode_options  # slow

    return {"triton.cudagraphs": config.triton.cudagraphs, **list_mode_options(mode or "default")}


def configure_allocator(settings: str) -> None:
    """As PYTORCH_ALLOC_CONF would have, but at any time."""
    torch._C._accelerator_setAllocatorSettings(settings)


def timeout_of(group: Any) -> timedelta:
    return max(group._get_backend(device).options._timeout for device in group._device_types)


def nccl_options(most_multiprocessors: int, timeout: timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options.config.min_ctas = 1
    options.config.max_ctas = most_multiprocessors
    options._timeout = timeout  # or torch warns that it differs from the group's
    return options


def place_in_file(name: str, offset: int, length: int) -> object:
    """As torch.distributed.checkpoint's reader expects it."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo  # slow, and the attention alone has no use for it

    return _StorageInfo(name, offset, length)


def step_without_hooks(optimizer: torch.optim.Optimizer) -> None:
    """For a hook that steps the optimizer itself."""
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    optimizer._optimizer_step_pre_hooks = OrderedDict()
    optimizer._optimizer_step_post_hooks = OrderedDict()
    try:
        type(optimizer).step(optimizer)
    finally:
        optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = hooks
