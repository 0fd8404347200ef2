import copy

import pytest
import torch
from torch import nn

from benchmarks.measure import DEVICE, peak_bytes
from hf_flashpipe.runtime.layers.embedding import AddingRowsInPlace

IDS = torch.tensor([[3, 0, 3, 7], [7, 3, 999, 0]], device=DEVICE)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 3


def backward_in_place(embedding):
    with AddingRowsInPlace():
        output = embedding(IDS)
    output.sin().sum().backward()


@pytest.mark.parametrize("kind", [nn.Embedding, Scaled])
@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": 0}, {"padding_idx": -1}, {"scale_grad_by_freq": True}, {"max_norm": 0.5}]
)
def test_the_gradient_is_autograd_s(kind, options):
    stock = kind(1000, 8, device=DEVICE, **options)
    ours = copy.deepcopy(stock)
    for _ in range(2):
        stock(IDS).sin().sum().backward()
        backward_in_place(ours)
    torch.testing.assert_close(ours.weight.grad, stock.weight.grad)


@pytest.mark.parametrize("kind", [nn.Embedding, Scaled])
def test_a_later_backward_makes_nothing_of_the_table_s_size(kind):
    embedding = kind(10_000, 8, device=DEVICE)
    backward_in_place(embedding)
    assert peak_bytes(lambda: backward_in_place(embedding)) < embedding.weight.nbytes / 10


def test_a_hook_on_the_table_still_sees_its_gradient():
    embedding = nn.Embedding(1000, 8, device=DEVICE)
    embedding.weight.register_hook(torch.zeros_like)
    backward_in_place(embedding)
    assert not embedding.weight.grad.any()
