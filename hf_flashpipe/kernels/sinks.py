"""Attention sinks: for each head, one more score in the softmax, which has no value.

That only enlarges the denominator. So a backend's results are corrected afterwards, and its backward, given those,
is right as it is. `base` is that of the backend's log-sum-exp.
"""

import math

import torch
from torch import Tensor


def add_sinks_(output: Tensor, log_sum_exp: Tensor, sinks: Tensor, base: float) -> None:
    natural, scores = log_sum_exp * math.log(base), sinks.to(log_sum_exp.dtype)[:, None]
    output.mul_(torch.sigmoid(natural - scores)[..., None])
    log_sum_exp.copy_(torch.logaddexp(natural, scores) / math.log(base))


def sinks_gradient(output_grad: Tensor, output: Tensor, log_sum_exp: Tensor, sinks: Tensor, base: float) -> Tensor:
    weights = (sinks.to(log_sum_exp.dtype)[:, None] - log_sum_exp * math.log(base)).exp()
    delta = (output.to(weights.dtype) * output_grad).sum(-1)
    # A query that saw no key has an output of zeros, whatever NaN its gradient may hold.
    return -(weights * delta).where(output.any(-1), 0).sum((0, 2)).to(sinks.dtype)
