"""Launches the Triton kernels."""

import contextlib
from typing import Any

import torch
import triton
from torch import Tensor

from hf_flashpipe.kernels.layout import empty_heads, empty_per_query
from hf_flashpipe.kernels.mask import Mask
from hf_flashpipe.kernels.scoring import Scoring
from hf_flashpipe.kernels.tiles import Tile, choose_tiles
from hf_flashpipe.kernels.triton_backward import key_value_gradient_kernel, query_gradient_kernel
from hf_flashpipe.kernels.triton_forward import forward_kernel

INTERPRETED = not isinstance(forward_kernel, triton.JITFunction)

_MAX_TOKEN_STRIDE = 2**31 // 256  # offsets inside a tile are int32


def forward(query: Tensor, key: Tensor, value: Tensor, mask: Mask, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp in base 2."""
    output, log_sum_exp = empty_heads(query), empty_per_query(query)
    tile = choose_tiles(query.shape[3], query.dtype).forward
    rest = [log_sum_exp, mask.keys_of_query, mask.hidden_keys_before]
    _launch(forward_kernel, tile, query, [query, key, value, output], rest, scoring)
    return output, log_sum_exp


def backward(
    output_grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    mask: Mask,
    scoring: Scoring,
) -> tuple[Tensor, Tensor, Tensor]:
    query_grad, key_grad, value_grad = empty_heads(query), empty_heads(key), empty_heads(value)
    delta = empty_per_query(query)
    tiles = choose_tiles(query.shape[3], query.dtype)
    inputs, output_grad = [_addressable(tensor) for tensor in (query, key, value)], _addressable(output_grad)

    rest = [log_sum_exp, delta, mask.keys_of_query, mask.hidden_keys_before]
    heads = [*inputs, output, output_grad, query_grad]
    _launch(query_gradient_kernel, tiles.query_gradient, query, heads, rest, scoring)

    rest = [log_sum_exp, delta, mask.queries_of_key, mask.hidden_queries_before]
    heads = [*inputs, output_grad, key_grad, value_grad]
    _launch(key_value_gradient_kernel, tiles.key_value_gradient, key, heads, rest, scoring)
    return query_grad, key_grad, value_grad


def _addressable(tensor: Tensor) -> Tensor:
    if tensor.stride(3) == 1 and tensor.stride(2) <= _MAX_TOKEN_STRIDE:
        return tensor
    return empty_heads(tensor).copy_(tensor)


def _launch(
    kernel: Any, tile: Tile, outer: Tensor, heads: list[Tensor], rest: list[Tensor | None], scoring: Scoring
) -> None:
    """Run one program per tile of `outer`. `heads` are the 4-D tensors, query and key first."""
    query, key = heads[:2]
    programs = outer.shape[0] * outer.shape[1] * triton.cdiv(outer.shape[2], tile.outer)
    with_strides = [item for tensor in map(_addressable, heads) for item in (tensor, tensor.stride()[:3])]
    with torch.cuda.device(query.device) if query.is_cuda else contextlib.nullcontext():
        kernel[(programs,)](
            *with_strides,
            *rest,
            query.shape[2],
            key.shape[2],
            *scoring,
            HEADS=query.shape[1],
            GROUP=query.shape[1] // key.shape[1],
            DIM=query.shape[3],
            PADDED_DIM=max(16, triton.next_power_of_2(query.shape[3])),
            OUTER=tile.outer,
            INNER=tile.inner,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
