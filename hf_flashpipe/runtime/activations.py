"""What passes between two chunks: a tensor, or a tuple of them. Only floating-point ones have a gradient."""

from collections.abc import Callable

from torch import Tensor

Activation = Tensor | tuple[Tensor, ...]
Field = tuple[str, int]  # of a model's output, with the place in it if it holds a tensor for each layer
Exports = dict[Field, Tensor]  # what a chunk gives to the model's caller


def tensors_of(activation: Activation) -> tuple[Tensor, ...]:
    return (activation,) if isinstance(activation, Tensor) else activation


def differentiable(activation: Activation) -> tuple[Tensor, ...]:
    return tuple(tensor for tensor in tensors_of(activation) if tensor.is_floating_point())


def map_tensors(function: Callable[[Tensor], Tensor], activation: Activation) -> Activation:
    return function(activation) if isinstance(activation, Tensor) else tuple(map(function, activation))


def count_bytes(activation: Activation) -> int:
    return sum(tensor.nbytes for tensor in tensors_of(activation))
