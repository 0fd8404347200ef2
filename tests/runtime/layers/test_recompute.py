import pytest
import torch
from torch import nn

from hf_flashpipe.runtime.layers.linear import WeightGradientRouter
from hf_flashpipe.runtime.layers.recompute import keep_attention, selectively_recomputed


class DoubleUnseen(torch.autograd.Function):
    """In place and behind torch's back, as a Triton kernel writes."""

    @staticmethod
    def forward(ctx, tensor):
        tensor.data.mul_(2)
        return tensor.detach()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@pytest.mark.parametrize(
    ("attends_first", "overwrite"), [(False, DoubleUnseen.apply), (True, lambda tensor: tensor.mul_(2))]
)
def test_a_kept_product_that_is_then_overwritten_does_not_spoil_the_gradient(attends_first, overwrite):
    def forward(input):
        if attends_first:
            keep_attention(lambda: (torch.zeros(1),))
        return overwrite(linear(input)).sin()

    torch.manual_seed(0)
    linear, input = nn.Linear(4, 4).requires_grad_(False), torch.randn(3, 4, requires_grad=True)
    WeightGradientRouter().take_over(linear)
    ours, expected = (
        torch.autograd.grad(y.sum(), input) for y in (selectively_recomputed(forward, input), forward(input))
    )
    torch.testing.assert_close(ours, expected)
