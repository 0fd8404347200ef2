"""The private parts of torch that we use."""

from collections import OrderedDict
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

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


def count_collectives(group: Any) -> int:
    """How many this rank has begun in the group. gloo counts sends and receives too."""
    return int(group._get_sequence_number_for_group())


def wait_for_collective(results: object) -> None:
    """`results` are those of an operator in `torch.ops.c10d`."""
    for result in tree_leaves(results):
        if isinstance(result, torch.ScriptObject):
            dist.Work.unbox(result).wait()


def become(tensor: Tensor, other: Tensor) -> None:
    """Give `tensor` the class and the contents of `other`, and keep its identity, attributes and gradient hooks.

    `torch.utils.swap_tensors` refuses a tensor that has a view or a weak reference.
    """
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    vars(tensor).update(vars(other))
    torch._C._swap_tensor_impl(tensor, other)
    for name, own in zip(("_backward_hooks", "_post_accumulate_grad_hooks"), hooks, strict=True):
        if own is not None:
            setattr(tensor, name, own)


def module_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    tables = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return [hook for table in tables if table for hook in table.values()]


def own_parts(module: nn.Module) -> list[object]:
    """Its children and its parameters, with their names. torch's iterators take many times as long."""
    return [*module._modules, *module._modules.values(), *module._parameters, *module._parameters.values()]


def own_buffers(module: nn.Module) -> dict[str, Tensor]:
    return {name: buffer for name, buffer in module._buffers.items() if buffer is not None}


def has_global_module_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global_{kind}") for kind in _HOOKS)


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the backward pass that is running has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_fills_all_gradients() -> bool:
    """Whether the running pass is a plain `backward`, and neither `autograd.grad` nor limited by `inputs`."""
    return bool(torch.autograd._is_checkpoint_valid())


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that this call of an operator changes in place, with lists flattened."""
    schema = operator._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    return tree_leaves([given.get(one.name) for one in schema if one.alias_info and one.alias_info.is_write])


def without_optimizer_hooks(attributes: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's attributes, with each of its tables of hooks empty."""
    return {name: OrderedDict() if name.startswith("_optimizer_") else value for name, value in attributes.items()}


# The attributes in which a module keeps its parts and its hooks.
MODULE_TABLES = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set))
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
TensorBase = torch._C.TensorBase
