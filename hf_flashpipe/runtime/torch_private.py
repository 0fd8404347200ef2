"""The private parts of torch that the runtime uses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["TorchDispatchMode", "tree_leaves"]

_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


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
