import copy
from collections import Counter
from unittest import mock

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from hf_flashpipe.runtime.layers import fused_lora
from hf_flashpipe.runtime.layers.products import WeightCasts
from hf_flashpipe.runtime.layers.recompute import recomputed
from tests.kernels.reference import DEVICE
from tests.observers import Operators
from tests.tiny import relative_error


def adapted(dtype=torch.float32, **fields):
    """Stock PEFT's layer and a fused copy, with float32 adapters as PEFT makes them."""
    torch.manual_seed(0)
    stock = nn.Sequential(nn.Linear(24, 40)).to(DEVICE, dtype)
    config = LoraConfig(r=4, lora_alpha=12, target_modules=["0"], init_lora_weights=False, **fields)
    inject_adapter_in_model(config, stock)
    for adapters in (stock[0].lora_A, stock[0].lora_B):
        adapters.to(torch.promote_types(dtype, torch.float32))
    fused = copy.deepcopy(stock)
    fused_lora.fuse_lora(fused, WeightCasts())
    return stock, fused


def results(model, dtype=torch.float32, autocast=False):
    generator = torch.Generator().manual_seed(1)
    input = torch.randn(2, 9, 24, generator=generator).bfloat16().to(DEVICE, dtype).requires_grad_()
    torch.manual_seed(2)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        output = model(input)
    wanted = [input, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    output_grad = torch.randn(output.shape, generator=generator).bfloat16().to(output)
    gradients = torch.autograd.grad(output, wanted, output_grad, materialize_grads=True)
    return [output, *gradients]


def is_fused(output):
    return "AdaptedProduct" in output.grad_fn.name()


@pytest.mark.parametrize("fields", [{}, {"use_rslora": True}, {"bias": "all"}], ids=str)
def test_the_output_and_every_gradient_are_peft_s(fields):
    """In float64, as the order of a float32 sum depends on the CPU."""
    stock, fused = (results(layer, torch.float64) for layer in adapted(torch.float64, **fields))
    assert is_fused(fused[0]) and not is_fused(stock[0])
    torch.testing.assert_close(fused, stock)


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's own dropout draws in another order")
def test_dropout_drops_what_peft_s_does_and_only_in_training():
    stock, fused = adapted(lora_dropout=0.3)
    dropped = results(fused)
    assert max(map(relative_error, dropped, results(stock))) <= 1e-5
    torch.testing.assert_close(results(fused.eval()), results(stock.eval()))
    assert is_fused(dropped[0]) and not torch.allclose(dropped[0], results(fused)[0])


@pytest.mark.parametrize("autocast", [False, True])
def test_in_bfloat16_it_errs_no_more_than_twice_as_much_as_peft(autocast):
    stock, fused = adapted(torch.bfloat16)
    exact = results(copy.deepcopy(stock).double(), torch.float64)
    ours, theirs = (results(model, torch.bfloat16, autocast) for model in (fused, stock))
    for own, peft, truth in zip(ours, theirs, exact, strict=True):
        assert own.dtype == peft.dtype
        assert relative_error(own, truth) <= max(2 * relative_error(peft, truth), 1e-5)


@pytest.mark.parametrize("autocast", [False, True])
def test_it_keeps_the_input_itself_and_the_low_rank_product(autocast):
    _, fused = adapted(torch.bfloat16)
    input, saved = torch.randn(9, 24, device=DEVICE).bfloat16().requires_grad_(), []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor),
        torch.autocast(DEVICE, torch.bfloat16, enabled=autocast),
    ):
        fused(input)
    assert saved[0].data_ptr() == input.data_ptr() and [tensor.shape for tensor in saved] == [(9, 24), (9, 4)]


def test_a_checkpoint_does_not_repeat_its_last_base_product():
    def products(run):
        output = run(torch.randn(9, 24, device=DEVICE, requires_grad=True))
        with Operators() as seen:
            output.sum().backward()
        return Counter(shape for name, shape in seen.made if "mm" in name)

    _, fused = adapted()
    assert products(lambda input: recomputed(fused, input)) - products(fused) == {(9, 4): 1}


def add_an_adapter(model):
    torch.manual_seed(3)
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["0"], init_lora_weights=False), model, "second")
    model[0].set_adapter(["default", "second"])


def doubled(module, args, output):
    return 2 * output


LEFT_TO_PEFT = {
    "DoRA": ({"use_dora": True}, lambda model: None),
    "a bias on the adapter": ({"lora_bias": True}, lambda model: None),
    "two adapters": ({}, add_an_adapter),
    "disabled": ({}, lambda model: model[0].enable_adapters(False)),
    "merged": ({}, lambda model: model[0].merge()),
    "a trained base": ({}, lambda model: model.requires_grad_()),
    "a hook on the base": ({}, lambda model: model[0].base_layer.register_forward_hook(doubled)),
    "a hook on the adapter": ({}, lambda model: model[0].lora_A["default"].register_forward_hook(doubled)),
}


@pytest.mark.parametrize("case", LEFT_TO_PEFT)
@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_what_it_does_not_cover_is_left_to_peft_even_if_it_comes_later(case):
    fields, change = LEFT_TO_PEFT[case]
    models = adapted(**fields)
    for model in models:
        change(model)
    stock, fused = map(results, models)
    assert not is_fused(fused[0])
    torch.testing.assert_close(fused, stock, rtol=0, atol=0)


def test_the_base_weight_is_read_through_its_product_alone():
    """A 4-bit layer needs no more than a `Product` of its own."""
    stock, fused = adapted()
    weight = fused[0].base_layer.weight.detach().clone()
    fused[0].base_layer.weight.data.fill_(torch.nan)
    product = mock.Mock(
        forward=lambda rows, onto: onto + rows @ weight.T, input_gradient=lambda grad, onto: onto + grad @ weight
    )
    with mock.patch.object(fused_lora, "product_with", return_value=product):
        torch.testing.assert_close(results(fused), results(stock))
