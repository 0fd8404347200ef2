"""FlashAttention-2's forward: a program owns a tile of queries and folds key tiles into an online softmax."""

import triton
import triton.language as tl

from hf_flashpipe.kernels.triton_common import (
    any_visible,
    count_edges,
    dropout_factor,
    load_ranges,
    load_tile,
    locate_edge,
    locate_program,
    multiply,
    plan_walk,
    score,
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
    keys, key_strides, values, value_strides = walked

    key = load_tile(keys, key_strides, first, wanted, INNER, DIM, query.shape[1])
    scores, _ = score(query, key, scale, softcap)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    shift = new_max
    if visible is not None:
        shift = tl.where(new_max == float("-inf"), 0.0, new_max)  # no key seen yet: avoid -inf - -inf
    weights = tl.exp2(scores - shift[:, None])
    decay = tl.exp2(row_max - shift)
    row_sum = row_sum * decay + tl.sum(weights, 1)

    if seed is not None:
        key_positions = first + tl.arange(0, INNER)
        weights *= dropout_factor(seed, dropout_p, row_and_head, query_positions[:, None], key_positions[None, :])
    value = load_tile(values, value_strides, first, wanted, INNER, DIM, query.shape[1])
    return multiply(weights, value, weighted_values * decay[:, None]), new_max, row_sum


@triton.jit(do_not_specialize=["query_length", "key_length"])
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
    query_length: int,
    key_length: int,
    scale: float,
    softcap: "float | None",
    dropout_p: float,
    seed: "tl.tensor | None",
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    OUTER: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    # Under a causal mask the last queries see the most keys, so they start first.
    row, head, first_query = locate_program(query_length, HEADS, OUTER, LAST_FIRST=True)
    positions = first_query + tl.arange(0, OUTER)
    start, end = load_ranges(keys_of_query, row, positions, query_length)
    if hidden_before is not None:
        hidden_before += row * (key_length + 1)
    walk = plan_walk(start, end, positions < query_length, hidden_before, key_length, INNER)

    queries = select_head(queries, query_strides, row, head)
    query = load_tile(queries, query_strides, first_query, start < end, OUTER, DIM, PADDED_DIM)
    owned = (query, positions, row * HEADS + head)
    keys = select_head(keys, key_strides, row, head // GROUP)
    values = select_head(values, value_strides, row, head // GROUP)
    walked = (keys, key_strides, values, value_strides)

    state = (
        tl.zeros([OUTER, PADDED_DIM], tl.float32),
        tl.full([OUTER], float("-inf"), tl.float32),
        tl.zeros([OUTER], tl.float32),
    )
    for first in range(walk[2], walk[3], INNER):
        state = _fold_keys(state, owned, walked, scale, softcap, dropout_p, seed, first, None, None, INNER, DIM)
    for index in range(count_edges(walk, INNER)):
        edge, wanted, visible = locate_edge(index, walk, start, end, hidden_before, INNER)
        if hidden_before is None or any_visible(visible):
            state = _fold_keys(state, owned, walked, scale, softcap, dropout_p, seed, edge, wanted, visible, INNER, DIM)

    weighted_values, row_max, row_sum = state
    saw_keys = row_sum != 0
    row_sum = tl.where(saw_keys, row_sum, 1.0)
    outputs = select_head(outputs, output_strides, row, head)
    store_tile(outputs, output_strides, first_query, query_length, weighted_values * (1.0 / row_sum)[:, None], DIM)
    log_sum_exp = tl.where(saw_keys, row_max + tl.log2(row_sum), 0.0)
    tl.store(log_sum_exps + (row * HEADS + head) * query_length + positions, log_sum_exp, mask=positions < query_length)
