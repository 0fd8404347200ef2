"""Weight stashing: a batch's backward, and any recomputation, get the weights that its forward had."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor


class WeightVersion:
    """The trainable weights as they are now. It shares their memory until `keep_through_update`."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._weights = {parameter: parameter.data for parameter in parameters}
        self.borrowed: dict[Tensor, Callable[[], Tensor]] = {}  # values that come from another rank

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        weights = self._weights | {parameter: delivery() for parameter, delivery in self.borrowed.items()}
        newest = [parameter.data for parameter in weights]
        _assign(weights, weights.values())
        try:
            # A detached tensor stays with this version's memory. The hooks also lift autograd's check for in-place
            # changes, which the optimizer's update of the newest version would trip.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
                yield
        finally:
            _assign(weights, newest)

    def keep_through_update(self) -> None:
        """Give the optimizer a copy to write to, unless an earlier call has."""
        for parameter, weights in self._weights.items():
            if parameter.data.is_set_to(weights):
                parameter.data = weights.clone()


def _assign(parameters: Iterable[Tensor], values: Iterable[Tensor]) -> None:
    for parameter, value in zip(parameters, values, strict=True):
        parameter.data = value
