"""FlashAttention-2's backward, with the weights recomputed from the saved log-sum-exp.

Split, one kernel owns query tiles and one owns key tiles. Each gradient has a single writer, so the result is the
same on every run, but both compute the scores and their gradient: seven products a tile.

Atomic, the kernel that owns key tiles also adds its share of the queries' gradient to a float32 sum, in no fixed
order: five products a tile.
"""

import triton
import triton.language as tl

from hf_flashpipe.kernels.triton.common import (
    SIZES,
    add_tile,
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
    select_head,
    store_tile,
)


@triton.jit
def _add_query_gradient(
    query_grad: tl.tensor,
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
) -> tl.tensor:
    query, output_grad, log_sum_exp, delta, query_positions, row_and_head = owned
    keys, values = walked
    key = load_inner(keys, first, wanted, INNER, DIM, query.shape[1])
    value = load_inner(values, first, wanted, INNER, DIM, query.shape[1])

    scores, factor, slope = score(query, key, scale, softcap)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    weights = tl.exp2(scores * factor - log_sum_exp[:, None])
    weight_grad = multiply(output_grad, tl.trans(value))
    if seed is not None:
        key_positions = first + tl.arange(0, INNER)
        weight_grad *= dropout_factor(seed, dropout_p, row_and_head, query_positions[:, None], key_positions[None, :])
    return multiply(weights * (weight_grad - delta[:, None]) * slope, key, query_grad)


@triton.jit(do_not_specialize=SIZES)
def query_gradient_kernel(
    queries: tl.tensor,
    query_strides: tl.tuple,
    keys: tl.tensor,
    key_strides: tl.tuple,
    values: tl.tensor,
    value_strides: tl.tuple,
    outputs: tl.tensor,
    output_strides: tl.tuple,
    output_grads: tl.tensor,
    output_grad_strides: tl.tuple,
    query_grads: tl.tensor,
    query_grad_strides: tl.tuple,
    log_sum_exps: tl.tensor,
    deltas: tl.tensor,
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
) -> None:
    """Also writes `deltas`, each query's output times that output's gradient, for the key kernel."""
    row, head, first_query = locate_program(query_length, heads, OUTER, LAST_FIRST=True)
    positions = first_query + tl.arange(0, OUTER)
    in_bounds = positions < query_length
    start, end = load_ranges(keys_of_query, row, positions, query_length)
    if hidden_before is not None:
        hidden_before += row * (key_length + 1)
    walk = plan_walk(start, end, in_bounds, hidden_before, key_length, INNER)

    queries = select_head(queries, query_strides, row, head)
    outputs = select_head(outputs, output_strides, row, head)
    output_grads = select_head(output_grads, output_grad_strides, row, head)
    query = load_tile(queries, query_strides, first_query, start < end, OUTER, DIM, PADDED_DIM)
    output = load_tile(outputs, output_strides, first_query, start < end, OUTER, DIM, PADDED_DIM)
    output_grad = load_tile(output_grads, output_grad_strides, first_query, start < end, OUTER, DIM, PADDED_DIM)

    per_query = (row * heads + head) * query_length + positions
    delta = tl.sum(output.to(tl.float32) * output_grad.to(tl.float32), 1)
    tl.store(deltas + per_query, delta, mask=in_bounds)
    log_sum_exp = tl.load(log_sum_exps + per_query, mask=in_bounds, other=0.0)
    owned = (query, output_grad, log_sum_exp, delta, positions, row * heads + head)
    walked = (
        (keys, key_strides, key_descriptor, row, head // group),
        (values, value_strides, value_descriptor, row, head // group),
    )

    grad = tl.zeros([OUTER, PADDED_DIM], tl.float32)
    for first in range(walk[2], walk[3], INNER):
        grad = _add_query_gradient(grad, owned, walked, scale, softcap, dropout_p, seed, first, None, None, INNER, DIM)
    for index in tl.range(count_edges(walk, INNER), disable_licm=True):
        edge, wanted, visible = locate_edge(index, walk, start, end, hidden_before, INNER)
        if hidden_before is None or any_visible(visible):
            grad = _add_query_gradient(
                grad, owned, walked, scale, softcap, dropout_p, seed, edge, wanted, visible, INNER, DIM
            )

    query_grads = select_head(query_grads, query_grad_strides, row, head)
    store_tile(query_grads, query_grad_strides, first_query, query_length, grad * scale, DIM)


@triton.jit(do_not_specialize=["query_length", "heads"])
def delta_kernel(
    outputs: tl.tensor,
    output_strides: tl.tuple,
    output_grads: tl.tensor,
    output_grad_strides: tl.tuple,
    deltas: tl.tensor,
    keys_of_query: tl.tensor,
    query_length: int,
    heads: int,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    OUTER: tl.constexpr,
) -> None:
    """The `deltas` of the atomic backward, which has no query kernel to write them."""
    row, head, first_query = locate_program(query_length, heads, OUTER, LAST_FIRST=False)
    positions = first_query + tl.arange(0, OUTER)
    start, end = load_ranges(keys_of_query, row, positions, query_length)
    outputs = select_head(outputs, output_strides, row, head)
    output_grads = select_head(output_grads, output_grad_strides, row, head)
    output = load_tile(outputs, output_strides, first_query, start < end, OUTER, DIM, PADDED_DIM)
    output_grad = load_tile(output_grads, output_grad_strides, first_query, start < end, OUTER, DIM, PADDED_DIM)
    delta = tl.sum(output.to(tl.float32) * output_grad.to(tl.float32), 1)
    tl.store(deltas + (row * heads + head) * query_length + positions, delta, mask=positions < query_length)


@triton.jit
def _add_key_value_gradient(
    grads: tl.tuple,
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
    """Scores are (keys, queries) here, so only the queries' gradient needs a transpose."""
    key_grad, value_grad = grads
    key, value, key_positions = owned
    queries, output_grads, query_sums, log_sum_exps, deltas, row_and_head = walked
    query = load_inner(queries, first, wanted, INNER, DIM, key.shape[1])
    output_grad = load_inner(output_grads, first, wanted, INNER, DIM, key.shape[1])
    query_positions = first + tl.arange(0, INNER)

    scores, factor, slope = score(key, query, scale, softcap)
    if visible is None:
        log_sum_exp = tl.load(log_sum_exps + query_positions)
        delta = tl.load(deltas + query_positions)
    else:
        log_sum_exp = tl.load(log_sum_exps + query_positions, mask=wanted, other=0.0)
        delta = tl.load(deltas + query_positions, mask=wanted, other=0.0)
        scores = tl.where(visible, scores, float("-inf"))
    weights = tl.exp2(scores * factor - log_sum_exp[None, :])

    kept = 1.0
    if seed is not None:
        kept = dropout_factor(seed, dropout_p, row_and_head, query_positions[None, :], key_positions[:, None])
    value_grad = multiply(weights * kept, output_grad, value_grad)
    weight_grad = multiply(value, tl.trans(output_grad)) * kept
    score_grad = (weights * (weight_grad - delta[None, :]) * slope).to(query.dtype)
    key_grad = multiply(score_grad, query, key_grad)
    if query_sums[0] is not None:
        head = select_head(query_sums[0], query_sums[1], query_sums[2], query_sums[3])
        add_tile(head, query_sums[1], first, wanted, multiply(tl.trans(score_grad), key), DIM)
    return key_grad, value_grad


@triton.jit(do_not_specialize=SIZES)
def key_value_gradient_kernel(
    queries: tl.tensor,
    query_strides: tl.tuple,
    keys: tl.tensor,
    key_strides: tl.tuple,
    values: tl.tensor,
    value_strides: tl.tuple,
    output_grads: tl.tensor,
    output_grad_strides: tl.tuple,
    key_grads: tl.tensor,
    key_grad_strides: tl.tuple,
    value_grads: tl.tensor,
    value_grad_strides: tl.tuple,
    query_sums: "tl.tensor | None",
    query_sum_strides: "tl.tuple | None",
    log_sum_exps: tl.tensor,
    deltas: tl.tensor,
    queries_of_key: tl.tensor,
    hidden_before: "tl.tensor | None",
    query_descriptor: "tl.tensor_descriptor | None",
    output_grad_descriptor: "tl.tensor_descriptor | None",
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
    ADDS: tl.constexpr = False,
) -> None:
    """Given `query_sums`, it adds the queries' gradient to them, without its scale.

    With ADDS, `key_grads` and `value_grads` are sums too, which later slices of the document have begun.
    """
    row, key_head, first_key = locate_program(key_length, heads // group, OUTER, LAST_FIRST=False)
    positions = first_key + tl.arange(0, OUTER)
    start, end = load_ranges(queries_of_key, row, positions, key_length)
    if hidden_before is not None:
        hidden_before += row * (query_length + 1)
    walk = plan_walk(start, end, positions < key_length, hidden_before, query_length, INNER)

    keys = select_head(keys, key_strides, row, key_head)
    values = select_head(values, value_strides, row, key_head)
    key = load_tile(keys, key_strides, first_key, start < end, OUTER, DIM, PADDED_DIM)
    value = load_tile(values, value_strides, first_key, start < end, OUTER, DIM, PADDED_DIM)
    owned = (key, value, positions)

    grads = (tl.zeros([OUTER, PADDED_DIM], tl.float32), tl.zeros([OUTER, PADDED_DIM], tl.float32))
    for member in tl.range(group, disable_licm=True):
        head = key_head * group + member
        row_and_head = row * heads + head
        walked = (
            (queries, query_strides, query_descriptor, row, head),
            (output_grads, output_grad_strides, output_grad_descriptor, row, head),
            (query_sums, query_sum_strides, row, head),
            log_sum_exps + row_and_head * query_length,
            deltas + row_and_head * query_length,
            row_and_head,
        )
        for first in range(walk[2], walk[3], INNER):
            grads = _add_key_value_gradient(
                grads, owned, walked, scale, softcap, dropout_p, seed, first, None, None, INNER, DIM
            )
        for index in tl.range(count_edges(walk, INNER), disable_licm=True):
            edge, wanted, visible = locate_edge(index, walk, start, end, hidden_before, INNER)
            if hidden_before is None or any_visible(visible):
                grads = _add_key_value_gradient(
                    grads, owned, walked, scale, softcap, dropout_p, seed, edge, wanted, visible, INNER, DIM
                )

    key_grads = select_head(key_grads, key_grad_strides, row, key_head)
    value_grads = select_head(value_grads, value_grad_strides, row, key_head)
    if ADDS:  # atomic adds take no registers to load into. Each sum has one writer, so they keep their order
        add_tile(key_grads, key_grad_strides, first_key, positions < key_length, grads[0] * scale, DIM)
        add_tile(value_grads, value_grad_strides, first_key, positions < key_length, grads[1], DIM)
    else:
        store_tile(key_grads, key_grad_strides, first_key, key_length, grads[0] * scale, DIM)
        store_tile(value_grads, value_grad_strides, first_key, key_length, grads[1], DIM)
