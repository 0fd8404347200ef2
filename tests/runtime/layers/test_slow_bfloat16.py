import copy

import pytest
import torch
from torch import nn

from hf_flashpipe.models.chunk import ModelChunk
from hf_flashpipe.models.families import Family
from hf_flashpipe.runtime.layers import slow_bfloat16
from hf_flashpipe.runtime.layers.linear import WeightGradientRouter
from tests.tiny import accepted, tiny_model


@pytest.fixture
def linear(monkeypatch):
    monkeypatch.setattr(slow_bfloat16, "cpu_lacks_bfloat16", lambda: True)
    monkeypatch.setattr(slow_bfloat16, "_WEIGHTS_PER_BLOCK", 100)
    torch.manual_seed(0)
    layer = nn.Linear(16, 20, dtype=torch.bfloat16)
    WeightGradientRouter().take_over(layer)
    return layer


def test_values_and_gradients_are_those_of_float32(linear):
    wide = nn.Linear(16, 20)
    wide.load_state_dict(linear.state_dict())
    input, output_grad = torch.randn(2, 7, 16, requires_grad=True), torch.randn(2, 7, 20)
    torch.testing.assert_close(linear(input), wide(input))
    ours, exact = [], []
    for layer, gradients in ((linear, ours), (wide, exact)):
        input.grad = None
        layer(input).backward(output_grad)
        gradients += [tensor.grad for tensor in (input, *layer.parameters())]
    for gradient, expected in zip(ours, exact, strict=True):
        torch.testing.assert_close(gradient, expected.to(gradient.dtype))


def test_a_frozen_layer_keeps_no_input_for_the_backward(linear):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        output = linear.requires_grad_(False)(torch.randn(7, 16, dtype=torch.bfloat16, requires_grad=True))
    assert output.dtype == torch.bfloat16 and not saved


def test_a_copy_that_is_trained_in_float32_uses_its_own_weight(linear):
    trained, input = copy.deepcopy(linear).float(), torch.randn(7, 16, dtype=torch.bfloat16)
    nn.init.zeros_(trained.weight)
    torch.testing.assert_close(trained(input), trained.bias.expand(7, 20))


@pytest.mark.parametrize(("dtype", "wrapped"), [(torch.bfloat16, True), (torch.float32, False)], ids=str)
def test_compiling_keeps_the_wrappers_only_where_they_widen(dtype, wrapped, linear):
    model = tiny_model(num_hidden_layers=1).to(dtype)
    WeightGradientRouter().take_over(model)
    ModelChunk(accepted(model), Family.of(model).modules(), model.device).compile_layers(backend="eager")
    assert ("forward" in vars(model.model.layers[0].mlp.up_proj)) == wrapped
