"""GPipe's rule for BatchNorm.

In training a micro-batch is normalised by its own statistics. The running statistics are updated once per batch, from
all of its rows, and a recomputation adds nothing to them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.runtime.layers.recompute import is_recomputing

KINDS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class BatchStatistics:
    """Of one batch, by layer: each channel's count, sum and sum of squares."""

    def __init__(self) -> None:
        self._moments: dict[nn.Module, Tensor] = {}

    def normalise(self, layer: Any, input: Tensor) -> Tensor:
        """The layer's forward in training."""
        if not is_recomputing():
            variance, mean = torch.var_mean(input.detach().float(), [0, *range(2, input.ndim)], correction=0)
            mean = mean.double()  # in float32, a sum of squares would lose the variance beside a large mean
            moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * (input.numel() // len(mean))
            self._moments[layer] = moments + self._moments.get(layer, 0)
        return nn.functional.batch_norm(input, None, None, layer.weight, layer.bias, training=True, eps=layer.eps)

    def update(self, layer: Any, sum_over_replicas: Callable[[Tensor], Tensor]) -> None:
        unseen = layer.running_mean.new_zeros((3, layer.num_features), dtype=torch.float64)
        count, total, squares = sum_over_replicas(self._moments.get(layer, unseen))
        if count[0] == 0:
            return
        layer.num_batches_tracked += 1
        momentum = 1 / float(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
        mean = total / count
        layer.running_mean.lerp_(mean.to(layer.running_mean), momentum)
        layer.running_var.lerp_(((squares - total * mean) / (count - 1)).to(layer.running_var), momentum)
