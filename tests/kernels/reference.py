"""Textbook attention under a spelled-out mask: the oracle for both backends."""

import importlib.util

import pytest
import torch

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="triton exists on Linux only")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="looks inside Triton's interpreter")
BACKENDS = ["torch", pytest.param("triton", marks=needs_triton)]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def visibility(queries, keys, *, causal=False, window=None, document_ids=None, **_):
    """(batch or 1, queries, keys)"""
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    visible = torch.ones(1, queries, keys, dtype=torch.bool)
    if causal:
        visible = visible & (distance >= 0)
    if window is not None:
        visible = visible & (distance < window)
    if document_ids is not None:
        own = document_ids[:, keys - queries :, None]
        visible = visible & (own == document_ids[:, None, :]) & (own >= 0)
    return visible


def plain_attention(query, key, value, *, scale=None, softcap=None, kept=1.0, **mask):
    visible = visibility(query.shape[2], key.shape[2], **mask)[:, None].to(query.device)
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = query @ key.mT * (query.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    weights = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible
    return (weights * kept) @ value


def random_inputs(queries, keys=None, *, batch=1, heads=2, key_heads=1, dim=16, dtype=torch.float32, seed=0):
    """Query, key, value and a gradient for the output."""
    generator = torch.Generator().manual_seed(seed)
    query_shape, key_shape = (batch, heads, queries, dim), (batch, key_heads, keys or queries, dim)
    shapes = (query_shape, key_shape, key_shape, query_shape)
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]


def output_and_gradients(attention, inputs, **options):
    *leaves, output_grad = inputs
    leaves = [tensor.detach().requires_grad_() for tensor in leaves]
    output = attention(*leaves, **options)
    return [output.detach(), *torch.autograd.grad(output, leaves, output_grad)]


def exact_results(inputs, **options):
    return output_and_gradients(plain_attention, [tensor.double() for tensor in inputs], **options)


def assert_exact(results, inputs, **options):
    """Float32 is held to 1e-5. Half precision may err twice as much as plain PyTorch, or thrice in gradients."""
    plain = output_and_gradients(plain_attention, inputs, **options)
    rows = zip(("output", "query", "key", "value"), results, plain, exact_results(inputs, **options), strict=True)
    for name, ours, theirs, exact in rows:
        assert ours.dtype == theirs.dtype
        allowed = 1e-5 * max(1.0, exact.abs().max())
        if ours.dtype != torch.float32 and exact.any():  # a lone key's zero gradient has no rounding to compare
            allowed = (2 if name == "output" else 3) * (theirs - exact).abs().max()
        assert (ours - exact).abs().max() <= allowed, name


def documents(*rows):
    """Document ids from (id, length) runs."""
    return torch.tensor([[id_ for id_, length in row for _ in range(length)] for row in rows])
