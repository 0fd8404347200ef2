"""What the kernels really do, seen from inside Triton's interpreter."""

from collections import Counter

import numpy as np
import pytest
import torch

from hf_flashpipe import flash_attention
from hf_flashpipe.kernels.reference import output_and_gradients, visibility
from hf_flashpipe.kernels.tiles import Tile, Tiles
from tests.kernels.reference import (
    documents,
    interpreted,
    random_inputs,
)

interpreter = pytest.importorskip("triton.runtime.interpreter")
tl = pytest.importorskip("triton.language")
pytestmark = interpreted

MASKS = {
    "causal": {"causal": True},
    "window": {"causal": True, "window": 70},
    "packed": {"causal": True, "document_ids": documents([(0, 100), (1, 28), (2, 172)])},
    "padded": {"document_ids": documents([(-1, 70), (0, 130), (-1, 100)])},
    "hole": {"causal": True, "document_ids": documents([(0, 50), (-1, 150), (0, 100)])},
}


def spy(monkeypatch, method, observe):
    original = getattr(interpreter.InterpreterBuilder, method)

    def observed(builder, *args, **kwargs):
        observe(*args)
        return original(builder, *args, **kwargs)

    monkeypatch.setattr(interpreter.InterpreterBuilder, method, observed)


def tiles_with_a_visible_pair(visible, outer, inner):
    return sum(bool(tile.any()) for band in visible.split(outer) for tile in band.split(inner, dim=1))


@pytest.fixture(params=["split", "atomic"])
def backward(request, monkeypatch):
    monkeypatch.setenv("FLASHPIPE_BACKWARD", request.param)
    return request.param


@pytest.mark.parametrize("mask", MASKS)
def test_a_visible_tile_takes_seven_products_or_five_and_a_hidden_one_none(mask, backward, monkeypatch):
    tile = Tile(outer=64, inner=32, warps=4, stages=1)
    monkeypatch.setattr("hf_flashpipe.kernels.triton.backend.choose_tiles", lambda *_: Tiles(*[tile] * 5))
    products = []
    spy(monkeypatch, "create_dot", lambda *_: products.append(1))
    visible = visibility(300, 300, **MASKS[mask])[0]
    by_query, by_key = (tiles_with_a_visible_pair(side, tile.outer, tile.inner) for side in (visible, visible.T))

    query, key, value, output_grad = random_inputs(300, heads=1)
    output = flash_attention(query.requires_grad_(), key, value, backend="triton", **MASKS[mask])
    assert len(products) == 2 * by_query
    products.clear()
    output.backward(output_grad)
    assert len(products) == {"split": 3 * by_query + 4 * by_key, "atomic": 5 * by_key}[backward]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("queries", [3, 203])
def test_no_kernel_reads_or_writes_outside_its_tensors(mask, queries, backward, monkeypatch):
    spans = []
    launch = interpreter.GridExecutor._init_args_hst

    def record_spans(executor, *arguments):
        args, kwargs = launch(executor, *arguments)
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        spans[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        return args, kwargs

    def assert_inside(pointers, wanted):
        addresses = pointers.data[np.broadcast_to(wanted.data, pointers.data.shape).astype(bool)]
        assert not addresses.size or any(low <= addresses.min() and addresses.max() < high for low, high in spans)

    monkeypatch.setattr(interpreter.GridExecutor, "_init_args_hst", record_spans)
    spy(monkeypatch, "create_masked_load", lambda pointers, wanted, *_: assert_inside(pointers, wanted))
    spy(monkeypatch, "create_masked_store", lambda pointers, _, wanted, *__: assert_inside(pointers, wanted))
    spy(monkeypatch, "create_atomic_rmw", lambda _, pointers, __, wanted, *___: assert_inside(pointers, wanted))
    inputs = random_inputs(queries, 300, heads=1, dim=24, dtype=torch.float16)
    output_and_gradients(flash_attention, inputs, backend="triton", **MASKS[mask])
    assert spans


def test_a_deterministic_torch_gets_no_atomic_add_even_if_that_backward_is_forced(monkeypatch):
    adds, inputs = [], random_inputs(40)
    spy(monkeypatch, "create_atomic_rmw", lambda *_: adds.append(1))
    monkeypatch.setenv("FLASHPIPE_BACKWARD", "atomic")
    output_and_gradients(flash_attention, inputs, backend="triton")
    assert adds
    adds.clear()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with pytest.warns(UserWarning, match="gives way to split"):
        output_and_gradients(flash_attention, inputs, backend="triton")
    assert not adds


def test_decoding_shares_the_seen_keys_out_evenly_and_reads_them_once_per_group(monkeypatch):
    products = Counter()
    spy(monkeypatch, "create_dot", lambda *_: products.update([interpreter.interpreter_builder.grid_idx]))
    query, key, value, _ = random_inputs(1, 2048, heads=4)
    flash_attention(query, key, value, causal=True, window=1024, backend="triton")
    assert list(products.values()) == [2 * 1024 // 32 // 8] * 8  # two products per tile of 32, in 8 shares
