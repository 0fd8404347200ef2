"""Attention a slice at a time, against textbook attention over the whole row."""

import pytest
import torch
from torch import nn

from hf_flashpipe.kernels.attention import masked_attention
from hf_flashpipe.kernels.backends import blockwise
from hf_flashpipe.kernels.backends.interface import Scoring
from hf_flashpipe.kernels.mask import build_mask
from hf_flashpipe.kernels.reference import output_and_gradients
from hf_flashpipe.models.slices.places import cut_rows
from hf_flashpipe.runtime.layers.context import Context
from tests.kernels.reference import BACKENDS, DEVICE, assert_exact, documents, needs_triton, random_inputs
from tests.observers import PeakBytes

LAYER = nn.Identity()


def in_slices(inputs, sizes, *, window=None, document_ids=None, has_backward=True, **options):
    """The output, and the three gradients."""
    ids = torch.zeros(len(inputs[0]), sum(sizes), dtype=torch.long) if document_ids is None else document_ids
    context, passes = Context(has_backward), []
    for place, *own in zip(cut_rows(ids, ids >= 0, sizes, DEVICE), *(t.split(sizes, 2) for t in inputs), strict=True):
        leaves = [tensor.detach().requires_grad_(has_backward) for tensor in own[:3]]
        passes.append((masked_attention(*leaves, place.mask_for(LAYER, window, context), **options), leaves, own[3]))
    gradients = [torch.autograd.grad(*one) for one in reversed(passes) if has_backward][::-1]
    outputs = [output.detach() for output, *_ in passes]
    return [torch.cat(parts, 2) for parts in (outputs, *zip(*gradients, strict=True))]


CASES = {
    "plain": {},
    "narrow window": {"window": 9},
    "window over several slices": {"window": 50},
    "wide window": {"window": 120},
    "capped, with sinks": {"softcap": 2.0, "sinks": torch.tensor([0.5, -1.0], device=DEVICE)},
    "packed": {"document_ids": documents([(0, 70), (1, 30), (2, 100)], [(0, 10), (1, 190)]), "window": 45},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_slices_give_the_whole_row_s_output_and_gradients(case, backend, monkeypatch):
    monkeypatch.setattr(blockwise, "_SPAN", 64)
    inputs, options = random_inputs(200, batch=1 + (case == "packed"), value_dim=8), CASES[case]
    assert_exact(in_slices(inputs, [70, 45, 1, 20, 64], backend=backend, **options), inputs, causal=True, **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_in_half_precision_many_slices_add_no_error(backend, monkeypatch):
    monkeypatch.setenv("FLASHPIPE_BACKWARD", "atomic")
    inputs = random_inputs(240, heads=1, dtype=torch.float16)
    assert_exact(in_slices(inputs, [20] * 12, backend=backend), inputs, causal=True)


def test_dropout_has_the_gradients_of_the_weights_that_it_kept(monkeypatch):
    monkeypatch.setattr(blockwise, "_SPAN", 8)
    query, key, value, output_grad = random_inputs(30, dtype=torch.float64)

    def run(key):
        torch.manual_seed(0)
        return in_slices([query, key, value, output_grad], [12, 10, 8], dropout_p=0.4, backend="torch")

    step = 1e-6 * torch.randn_like(key)
    change = ((run(key + step)[0] - run(key - step)[0]) * output_grad).sum() / 2
    torch.testing.assert_close(change, (run(key)[2] * step).sum(), rtol=1e-6, atol=0)


def held_bytes(slices, **options):
    """The most that attention holds, beside its inputs and results, for slices of 64 tokens."""
    query, key, value, output_grad = (tensor.cpu() for tensor in random_inputs(64, heads=1, dim=64))
    ids, context = torch.zeros(1, 64 * slices, dtype=torch.long), Context(options["has_backward"])
    places = cut_rows(ids, ids == 0, [64] * slices, "cpu")
    with PeakBytes() as memory:
        for place in places:
            masked_attention(query, key, value, place.mask_for(LAYER, options["window"], context))
        for place in reversed(places * context.has_backward):  # as after a recomputation
            mask = place.mask_for(LAYER, options["window"], context)
            output_and_gradients(masked_attention, [query, key, value, output_grad], mask=mask)
    return memory.peak


@pytest.mark.parametrize(
    ("window", "has_backward", "copies"),
    [(None, True, 2), (None, False, 1), (17, True, 0.25), (17, False, 0), (129, True, 1), (129, False, 0)],
)
def test_each_further_token_costs_its_key_and_value_while_they_can_be_seen(window, has_backward, copies, monkeypatch):
    monkeypatch.setattr(blockwise, "_SPAN", 128)
    few, many = (held_bytes(slices, window=window, has_backward=has_backward) for slices in (12, 24))
    assert (many - few) / (12 * 64) / (2 * 64 * 4) == pytest.approx(copies, abs=0.03)


def test_a_slice_at_a_million_tokens_sees_the_first_key_and_its_own():
    tokens, (query, key, value, output_grad) = 2**20, (tensor.cpu() for tensor in random_inputs(4, heads=1, dim=8))
    ids, context = torch.zeros(1, tokens + 4, dtype=torch.long), Context(has_backward=True)
    first, last = (place.mask_for(LAYER, None, context) for place in cut_rows(ids, ids == 0, [tokens, 4], "cpu"))
    earlier = [torch.randn(1, 1, tokens, 8, generator=torch.Generator().manual_seed(seed)) for seed in (1, 2)]
    earlier[0][:, :, 0] = key[:, :, 0] = 6 * query[:, :, 0]  # so that these two stand out among so many
    first.earlier.store(first.reach, earlier)
    output, query_grad, *own = output_and_gradients(masked_attention, [query, key, value, output_grad], mask=last)
    gradients = [torch.cat(pair, 2) for pair in zip(first.earlier.sums(first.reach, earlier), own, strict=True)]
    inputs = [query, *(torch.cat(pair, 2) for pair in zip(earlier, (key, value), strict=True)), output_grad]
    assert_exact([output, query_grad, *gradients], inputs, causal=True)


@needs_triton
@pytest.mark.parametrize("backward", ["split_backward", "atomic_backward"])
def test_the_kernels_add_to_sums_whose_offsets_pass_32_bits(backward):
    from hf_flashpipe.kernels.triton import backend

    query, key, value, output_grad = random_inputs(20, 300, heads=1)
    mask = build_mask(torch.arange(280, 300, device=DEVICE)[None], 300, causal=True)
    saved = [output_grad, query, key, value, *backend.forward(query, key, value, mask, Scoring(0.25))]
    spread = torch.empty_strided((2, 1, 1, 300, 16), (16, 0, 0, 2**23, 1), device=DEVICE).fill_(1)
    assert spread.untyped_storage().nbytes() > 4 * 2**31
    getattr(backend, backward)(saved, mask, Scoring(0.25), sums=list(spread))
    torch.testing.assert_close(list(spread - 1), list(getattr(backend, backward)(saved, mask, Scoring(0.25))[1:]))
