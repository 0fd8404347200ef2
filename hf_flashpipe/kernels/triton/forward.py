"""FlashAttention-2's forward: a program owns a tile of queries and folds key tiles into an online softmax."""

import triton
import triton.language as tl

from hf_flashpipe.kernels.triton.common import (
    SIZES,
    any_visible,
    count_edges,
    dropout_factor,
    load_inner,
    load_ranges,
    load_tile,
    locate_edge,
    locate_program,
    multiply,
    plan_walk,
    score,
    seen_span,
    select_head,
    store_tile,
)


@triton.jit
def _fold_keys(
    state: tl.tuple,
    owned: tl.tuple,
    walked: tl.tuple,
    scale: float,
    softcap: "float | None",
    dropout_p: float,
    seed: "tl.tensor | None",
    first: tl.tensor,
    wanted: "tl.tensor | None",
    visible: "tl.tensor | None",
    INNER: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tuple:
    weighted_values, row_max, row_sum = state
    query, query_positions, row_and_head = owned
    keys, values = walked

    key = load_inner(keys, first, wanted, INNER, DIM, query.shape[1])
    scores, factor, _ = score(query, key, scale, softcap)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1) * factor)
    shift = new_max
    if visible is not None:
        shift = tl.where(new_max == float("-inf"), 0.0, new_max)  # no key seen yet: avoid -inf - -inf
    weights = tl.exp2(scores * factor - shift[:, None])
    decay = tl.exp2(row_max - shift)
    row_sum = row_sum * decay + tl.sum(weights, 1)

    if seed is not None:
        key_positions = first + tl.arange(0, INNER)
        weights *= dropout_factor(seed, dropout_p, row_and_head, query_positions[:, None], key_positions[None, :])
    value = load_inner(values, first, wanted, INNER, DIM, query.shape[1])
    return multiply(weights, value, weighted_values * decay[:, None]), new_max, row_sum


@triton.jit
def _share_of_keys(start: tl.tensor, end: tl.tensor, INNER: tl.constexpr) -> tl.tuple:
    """Shares are cut from the keys that are seen, not from all: a static cache may be mostly unused."""
    seen_start, seen_end = seen_span(start, end)
    first_tile = seen_start // INNER
    tiles = tl.cdiv(tl.cdiv(seen_end, INNER) - first_tile, tl.num_programs(1))
    share_start = (first_tile + tl.program_id(1) * tiles) * INNER
    return tl.maximum(start, share_start), tl.minimum(end, share_start + tiles * INNER)


@triton.jit(do_not_specialize=SIZES)
def forward_kernel(
    queries: tl.tensor,
    query_strides: tl.tuple,
    keys: tl.tensor,
    key_strides: tl.tuple,
    values: tl.tensor,
    value_strides: tl.tuple,
    outputs: tl.tensor,
    output_strides: tl.tuple,
    log_sum_exps: tl.tensor,
    keys_of_query: tl.tensor,
    hidden_before: "tl.tensor | None",
    key_descriptor: "tl.tensor_descriptor | None",
    value_descriptor: "tl.tensor_descriptor | None",
    query_length: int,
    key_length: int,
    heads: int,
    group: int,
    scale: float,
    softcap: "float | None",
    dropout_p: float,
    seed: "tl.tensor | None",
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
    SPLIT: tl.constexpr = False,
) -> None:
    """With SPLIT, the second grid axis shares out the keys, and each share's result goes to rows of its own."""
    # Under a causal mask the last queries see the most keys, so they start first.
    row, head, first_query = locate_program(query_length, heads, OUTER, LAST_FIRST=True)
    positions = first_query + tl.arange(0, OUTER)
    start, end = load_ranges(keys_of_query, row, positions, query_length)
    result_row = row
    if SPLIT:
        start, end = _share_of_keys(start, end, INNER)
        result_row = row * tl.num_programs(1) + tl.program_id(1)
    if hidden_before is not None:
        hidden_before += row * (key_length + 1)
    walk = plan_walk(start, end, positions < query_length, hidden_before, key_length, INNER)

    queries = select_head(queries, query_strides, row, head)
    query = load_tile(queries, query_strides, first_query, start < end, OUTER, DIM, PADDED_DIM)
    owned = (query, positions, row * heads + head)
    walked = (
        (keys, key_strides, key_descriptor, row, head // group),
        (values, value_strides, value_descriptor, row, head // group),
    )

    state = (
        tl.zeros([OUTER, PADDED_DIM], tl.float32),
        tl.full([OUTER], float("-inf"), tl.float32),
        tl.zeros([OUTER], tl.float32),
    )
    for first in range(walk[2], walk[3], INNER):
        state = _fold_keys(state, owned, walked, scale, softcap, dropout_p, seed, first, None, None, INNER, DIM)
    for index in tl.range(count_edges(walk, INNER), disable_licm=True):
        edge, wanted, visible = locate_edge(index, walk, start, end, hidden_before, INNER)
        if hidden_before is None or any_visible(visible):
            state = _fold_keys(state, owned, walked, scale, softcap, dropout_p, seed, edge, wanted, visible, INNER, DIM)

    weighted_values, row_max, row_sum = state
    saw_keys = row_sum != 0
    row_sum = tl.where(saw_keys, row_sum, 1.0)
    outputs = select_head(outputs, output_strides, result_row, head)
    store_tile(outputs, output_strides, first_query, query_length, weighted_values * (1.0 / row_sum)[:, None], DIM)
    log_sum_exp = tl.where(saw_keys, row_max + tl.log2(row_sum), float("-inf") if SPLIT else 0.0)
    per_query = (result_row * heads + head) * query_length + positions
    tl.store(log_sum_exps + per_query, log_sum_exp, mask=positions < query_length)


@triton.jit(do_not_specialize=["query_length", "heads", "shares"])
def merge_kernel(
    share_outputs: tl.tensor,
    share_log_sum_exps: tl.tensor,
    outputs: tl.tensor,
    output_strides: tl.tuple,
    log_sum_exps: tl.tensor,
    query_length: int,
    heads: int,
    shares: int,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAX_SHARES: tl.constexpr,
) -> None:
    """A program per query: weigh the results of its shares, (batch, shares, heads, queries), by their sums."""
    row, head, position = locate_program(query_length, heads, 1, LAST_FIRST=False)
    share, dims = tl.arange(0, MAX_SHARES), tl.arange(0, PADDED_DIM)
    per_share = ((row * shares + share) * heads + head) * query_length + position
    log_sum_exp = tl.load(share_log_sum_exps + per_share, mask=share < shares, other=float("-inf"))
    in_bounds = (share < shares)[:, None] & (dims < DIM)[None, :]
    parts = tl.load(share_outputs + per_share[:, None] * DIM + dims[None, :], mask=in_bounds, other=0.0)

    saw_keys = tl.max(log_sum_exp) != float("-inf")
    shift = tl.where(saw_keys, tl.max(log_sum_exp), 0.0)
    weights = tl.exp2(log_sum_exp - shift)
    total = tl.where(saw_keys, tl.sum(weights), 1.0)
    output = tl.sum(parts * weights[:, None], 0, keep_dims=True) / total
    store_tile(select_head(outputs, output_strides, row, head), output_strides, position, query_length, output, DIM)
    tl.store(log_sum_exps + (row * heads + head) * query_length + position, shift + tl.log2(total))
