import copy

import pytest
import torch
from torch import nn

from hf_flashpipe.runtime.layers.linear import WeightGradientRouter
from hf_flashpipe.runtime.layers.recompute import recomputed
from tests.observers import Operators, count_flops

INPUT = torch.randn(2, 7, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def models():
    torch.manual_seed(0)
    shared = nn.Linear(4, 4, bias=False)
    stock = nn.Sequential(nn.Linear(6, 4), nn.ReLU(inplace=True), shared, nn.Tanh(), shared)
    routed, router = copy.deepcopy(stock), WeightGradientRouter()
    router.take_over(routed)
    return stock, routed, router


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def flops(work):
    with count_flops() as counter:
        work()
    return counter.get_total_flops()


@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_are_added_in_place_and_equal_autograd_s(autocast, models):
    stock, routed, _ = models
    places = set()
    for _ in range(2):
        for model in (stock, routed):
            with torch.autocast("cpu", enabled=autocast, cache_enabled=False):
                output = model(INPUT)
            output.square().sum().backward()
        places.add(routed[0].weight.grad.data_ptr())
    torch.testing.assert_close(gradients(routed), gradients(stock))
    assert len(places) == 1


@pytest.mark.parametrize("run", [lambda model, input: model(input), recomputed], ids=["kept", "checkpointed"])
def test_the_two_halves_of_a_split_backward_add_up_to_one_backward(run, models):
    stock, routed, router = models
    whole, deferred = flops(run(stock, INPUT).sum().backward), []
    with router.routing(deferred.append):
        first_half = flops(run(routed, INPUT).sum().backward)
    assert routed[0].weight.grad is None

    weight_flops = 2 * 14 * (6 * 4 + 2 * 4 * 4)
    assert flops(lambda: [gradient.accumulate() for gradient in deferred]) == weight_flops == whole - first_half
    torch.testing.assert_close(gradients(routed), gradients(stock))


def test_a_hook_on_a_weight_still_sees_its_gradient(models):
    _, routed, _ = models
    routed[0].weight.register_hook(torch.zeros_like)
    routed(INPUT).sum().backward()
    assert not routed[0].weight.grad.any()


def test_a_float32_gradient_is_summed_with_no_temporary_of_its_size():
    linear = nn.Linear(64, 48, bias=False)
    WeightGradientRouter().take_over(linear)
    with Operators() as seen:
        for _ in range(2):
            with torch.autocast("cpu"):
                output = linear(torch.randn(5, 64))
            output.sum().backward()
    made = [name for name, shape in seen.made if shape.numel() == linear.weight.numel()]
    assert made == ["_to_copy", "zeros_like", "_to_copy"]  # the weight in bf16, and `.grad` itself


def test_layers_that_read_one_input_keep_one_cast_of_it_until_it_changes():
    linears, x, saved = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), torch.randn(5, 4, requires_grad=True) * 1, []
    WeightGradientRouter().take_over(linears)
    with torch.autocast("cpu", torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x):
        linears[0](x), linears[1](x), linears[2](x.mul_(2))
    first, second, third = saved
    assert first.data_ptr() == second.data_ptr() and torch.equal(third, 2 * first)
