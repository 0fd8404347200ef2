"""The private parts of torch that the runtime uses."""

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["TorchDispatchMode", "has_gradient_hooks", "tree_leaves"]


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)
