"""The forward over whole causal rows with specialised warps: some load tiles through TMA while others multiply.

Triton's passes for that take one loop, and no mask that is read from memory. So this is a kernel of its own, and not
a setting of the general one.
"""

import triton
import triton.language as tl

from hf_flashpipe.kernels.triton.common import LOG2_E, locate_program, select_head


@triton.jit
def _describe_head(
    tensor: tl.tensor,
    strides: tl.tuple,
    row: tl.tensor,
    head: tl.tensor,
    length: int,
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tl.tensor_descriptor:
    """Made on the device: Hopper's pass can't split a tile between warp groups under a descriptor from the host."""
    first = select_head(tensor, strides, row, head)
    return tl.make_tensor_descriptor(first, [length, DIM], [strides[2], 1], [TOKENS, PADDED_DIM])


@triton.jit(do_not_specialize=["length", "heads", "group"])
def specialised_forward_kernel(
    queries: tl.tensor,
    query_strides: tl.tuple,
    keys: tl.tensor,
    key_strides: tl.tuple,
    values: tl.tensor,
    value_strides: tl.tuple,
    outputs: tl.tensor,
    output_strides: tl.tuple,
    log_sum_exps: tl.tensor,
    length: int,
    heads: int,
    group: int,
    scale: float,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    row, head, first_query = locate_program(length, heads, OUTER, LAST_FIRST=True)
    query_tiles = _describe_head(queries, query_strides, row, head, length, OUTER, DIM, PADDED_DIM)
    key_tiles = _describe_head(keys, key_strides, row, head // group, length, INNER, DIM, PADDED_DIM)
    value_tiles = _describe_head(values, value_strides, row, head // group, length, INNER, DIM, PADDED_DIM)
    output_tiles = _describe_head(outputs, output_strides, row, head, length, OUTER, DIM, PADDED_DIM)

    # Counted back from the tile's end. For its second warp group, Hopper's pass moves both a range and the coordinate
    # of a load by half a tile, so `first_query + tl.arange` would move twice.
    end_query = first_query + OUTER
    positions = end_query + (tl.arange(0, OUTER) - OUTER)
    query, factor = query_tiles.load([first_query, 0]), scale * LOG2_E
    weighted_values = tl.zeros([OUTER, PADDED_DIM], tl.float32)
    row_max = tl.full([OUTER], float("-inf"), tl.float32)
    row_sum = tl.zeros([OUTER], tl.float32)
    for first in tl.range(0, tl.minimum(end_query, length), INNER, warp_specialize=True):
        scores = tl.dot(query, tl.trans(key_tiles.load([first, 0])))
        scores = tl.where(first + tl.arange(0, INNER)[None, :] <= positions[:, None], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * factor)  # finite, as every query sees the first key
        weights = tl.exp2(scores * factor - new_max[:, None])
        decay = tl.exp2(row_max - new_max)
        row_sum = row_sum * decay + tl.sum(weights, 1)
        value = value_tiles.load([first, 0])
        weighted_values = tl.dot(weights.to(value.dtype), value, weighted_values * decay[:, None])
        row_max = new_max

    output_tiles.store([first_query, 0], (weighted_values / row_sum[:, None]).to(query.dtype))
    per_query = (row * heads + head) * length + positions
    tl.store(log_sum_exps + per_query, row_max + tl.log2(row_sum), mask=positions < length)
