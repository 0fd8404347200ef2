"""The private parts of torch that the runtime uses."""

from torch import Tensor


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)
