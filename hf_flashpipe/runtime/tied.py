"""Sums the gradients of a weight that the first and the last stage both hold.

Given the same sum, their optimizers keep the two copies equal. Or the last stage alone trains it, and lends the first
the rows that a batch looks up: then only those rows ever cross, and the head's gradient stays where it arose.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hf_flashpipe.distributed.network import Network


def sum_tied_gradient(parameter: Tensor, looked_up: Tensor | None, network: Network, ends: Any) -> None:
    """`looked_up` lists the rows, once each, outside which the first stage's gradient is zero, if that is known."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    gradient, last = parameter.grad, network.placement.chunks - 1
    if looked_up is None or dist.get_world_size(ends) > 2:
        dist.all_reduce(gradient, group=ends)
    elif 0 in network.own_chunks:
        # Only those rows go to the head, which halves the bytes. Both ranks then add the same two numbers.
        rows = gradient[looked_up]
        network.send_to_chunk(rows, last)
        network.receive_from_chunk(gradient, last)().index_add_(0, looked_up, rows)
    else:
        rows = network.receive_from_chunk(gradient.new_empty(len(looked_up), gradient.shape[1]), 0)()
        network.send_to_chunk(gradient, 0)
        network.transport.finish()
        gradient.index_add_(0, looked_up, rows)
    network.transport.finish()


def lend_rows(parameter: Tensor, looked_up: Tensor, network: Network) -> None:
    if 0 in network.own_chunks:
        rows = parameter.new_empty(len(looked_up), parameter.shape[1])
        parameter.data.index_copy_(0, looked_up, network.receive_from_chunk(rows, network.placement.chunks - 1)())
    else:
        network.send_to_chunk(parameter.data[looked_up], 0)
    network.transport.finish()


def return_row_gradients(parameter: Tensor, looked_up: Tensor, network: Network) -> None:
    """It leaves the first stage with no gradient, and so with no update and no optimizer state."""
    gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    if 0 in network.own_chunks:
        network.send_to_chunk(network.sum_over_replicas(gradient[looked_up]), network.placement.chunks - 1)
        parameter.grad = None
    else:
        rows = network.receive_from_chunk(gradient.new_empty(len(looked_up), gradient.shape[1]), 0)()
        parameter.grad = network.sum_over_replicas(gradient).index_add_(0, looked_up, rows)
    network.transport.finish()
