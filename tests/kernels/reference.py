"""Inputs for the attention tests, and the check against the reference."""

import importlib.util

import pytest
import torch

from hf_flashpipe.kernels.reference import deviations

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="triton exists on Linux only")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="looks inside Triton's interpreter")
BACKENDS = ["torch", pytest.param("triton", marks=needs_triton)]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random_inputs(
    queries, keys=None, *, batch=1, heads=2, key_heads=1, dim=16, value_dim=None, dtype=torch.float32, seed=0
):
    """Query, key, value and a gradient for the output."""
    generator = torch.Generator().manual_seed(seed)
    query_shape, key_shape = (batch, heads, queries, dim), (batch, key_heads, keys or queries, dim)
    shapes = (query_shape, key_shape, *((*shape[:3], value_dim or dim) for shape in (key_shape, query_shape)))
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]


def assert_exact(results, inputs, **options):
    assert {result.dtype for result in results} == {inputs[0].dtype}
    for name, error, allowed in deviations(results, inputs, **options):
        assert error <= allowed, name


def documents(*rows):
    """Document ids from (id, length) runs."""
    return torch.tensor([[id_ for id_, length in row for _ in range(length)] for row in rows])
