"""Device functions that the forward and backward kernels share.

Each program owns one tile of tokens (the outer side) and walks tiles of the other, inner side. Inner tiles that
every outer token sees whole are *dense* and need no mask. Those around them are *edge* tiles. Loops other than
the dense one set `disable_licm`: addresses hoisted out of them would stay live across it, and spill registers.
"""

import triton
import triton.language as tl

# Triton would compile a kernel anew for a size that is 1 or a multiple of 16.
SIZES = ("query_length", "key_length", "heads", "group")
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def locate_program(length: int, heads: int, OUTER: tl.constexpr, LAST_FIRST: tl.constexpr) -> tl.tuple:
    """This program's batch row, head and first token. One grid axis, as the other two stop at 65,535."""
    tiles = tl.cdiv(length, OUTER)
    tile = tl.program_id(0) % tiles
    if LAST_FIRST:
        tile = tiles - 1 - tile
    row_and_head = (tl.program_id(0) // tiles).to(tl.int64)
    return row_and_head // heads, row_and_head % heads, tile * OUTER


@triton.jit
def select_head(tensor: tl.tensor, strides: tl.tuple, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tensor + row * strides[0] + head * strides[1]


@triton.jit
def _tile_pointers(
    head: tl.tensor, strides: tl.tuple, first: tl.tensor, TOKENS: tl.constexpr, PADDED_DIM: tl.constexpr
) -> tl.tensor:
    # Only the scalar offset can pass 2^31, so only it pays for 64 bits.
    offsets = tl.arange(0, TOKENS)[:, None] * strides[2] + tl.arange(0, PADDED_DIM)[None, :]
    return head + tl.cast(first, tl.int64) * strides[2] + offsets


@triton.jit
def load_tile(
    head: tl.tensor,
    strides: tl.tuple,
    first: tl.tensor,
    wanted: "tl.tensor | None",
    TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tl.tensor:
    """Tokens that are not `wanted` read as zeros: padding and a cache's unused tail may hold NaN."""
    pointers = _tile_pointers(head, strides, first, TOKENS, PADDED_DIM)
    in_head = tl.arange(0, PADDED_DIM)[None, :] < DIM
    if wanted is not None:
        tile = tl.load(pointers, mask=wanted[:, None] & in_head, other=0.0)
    elif DIM < PADDED_DIM:
        tile = tl.load(pointers, mask=in_head, other=0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def load_inner(
    source: tl.tuple,
    first: tl.tensor,
    wanted: "tl.tensor | None",
    INNER: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tl.tensor:
    """`source` is a tensor, its strides, its TMA descriptor or None, a row and a head. TMA can't skip tokens."""
    if wanted is None and source[2] is not None:
        tile = source[2].load([source[3].to(tl.int32), source[4].to(tl.int32), first, 0]).reshape(INNER, PADDED_DIM)
    else:
        head = select_head(source[0], source[1], source[3], source[4])
        tile = load_tile(head, source[1], first, wanted, INNER, DIM, PADDED_DIM)
    return tile


@triton.jit
def store_tile(
    head: tl.tensor, strides: tl.tuple, first: tl.tensor, length: int, tile: tl.tensor, DIM: tl.constexpr
) -> None:
    pointers = _tile_pointers(head, strides, first, tile.shape[0], tile.shape[1])
    in_bounds = (first + tl.arange(0, tile.shape[0]) < length)[:, None] & (tl.arange(0, tile.shape[1]) < DIM)[None, :]
    tl.store(pointers, tile.to(head.dtype.element_ty), mask=in_bounds)


@triton.jit
def add_tile(
    head: tl.tensor, strides: tl.tuple, first: tl.tensor, wanted: "tl.tensor | None", tile: tl.tensor, DIM: tl.constexpr
) -> None:
    """Atomically. Nothing reads the sums before the kernel has ended, so the adds need no order."""
    pointers = _tile_pointers(head, strides, first, tile.shape[0], tile.shape[1])
    in_head = tl.arange(0, tile.shape[1])[None, :] < DIM
    if wanted is not None:
        tl.atomic_add(pointers, tile, mask=wanted[:, None] & in_head, sem="relaxed")
    elif tile.shape[1] > DIM:
        tl.atomic_add(pointers, tile, mask=in_head, sem="relaxed")
    else:
        tl.atomic_add(pointers, tile, sem="relaxed")


@triton.jit
def load_ranges(ranges: tl.tensor, row: tl.tensor, tokens: tl.tensor, length: int) -> tl.tuple:
    starts = ranges + row * 2 * length + tokens
    return tl.load(starts, mask=tokens < length, other=0), tl.load(starts + length, mask=tokens < length, other=0)


@triton.jit
def seen_span(start: tl.tensor, end: tl.tensor) -> tl.tuple:
    seen_end = tl.max(tl.where(start < end, end, 0))
    return tl.min(tl.where(start < end, start, seen_end)), seen_end


@triton.jit
def plan_walk(
    start: tl.tensor,
    end: tl.tensor,
    in_bounds: tl.tensor,
    hidden_before: "tl.tensor | None",
    inner_length: int,
    INNER: tl.constexpr,
) -> tl.tuple:
    """The span of inner tokens that any outer token sees, and the span of dense tiles inside it."""
    seen_start, seen_end = seen_span(start, end)
    dense_start = tl.cdiv(tl.max(tl.where(in_bounds, start, 0)), INNER) * INNER
    dense_end = tl.min(tl.where(in_bounds, end, inner_length)) // INNER * INNER
    has_dense = dense_start < dense_end
    if hidden_before is not None:
        hidden_at_start = tl.load(hidden_before + dense_start, mask=has_dense, other=0)
        has_dense &= tl.load(hidden_before + dense_end, mask=has_dense, other=0) == hidden_at_start
    return seen_start, seen_end, tl.where(has_dense, dense_start, 0), tl.where(has_dense, dense_end, 0)


@triton.jit
def count_edges(walk: tl.tuple, INNER: tl.constexpr) -> tl.tensor:
    seen_start, seen_end, dense_start, dense_end = walk
    return tl.cdiv(seen_end, INNER) - seen_start // INNER - (dense_end - dense_start) // INNER


@triton.jit
def locate_edge(
    index: tl.tensor,
    walk: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    hidden_before: "tl.tensor | None",
    INNER: tl.constexpr,
) -> tl.tuple:
    """An edge tile's first token, which of its tokens to load, and which (outer, inner) pairs are visible."""
    seen_start, seen_end, dense_start, dense_end = walk
    first = (seen_start // INNER + index) * INNER
    first = tl.multiple_of(tl.where(first < dense_start, first, first + dense_end - dense_start), INNER)
    tokens = first + tl.arange(0, INNER)
    wanted = (tokens >= seen_start) & (tokens < seen_end)
    visible = (tokens[None, :] >= start[:, None]) & (tokens[None, :] < end[:, None])
    if hidden_before is not None:
        before = tl.load(hidden_before + tokens, mask=wanted, other=0)
        wanted &= tl.load(hidden_before + tokens + 1, mask=wanted, other=0) == before
        visible &= wanted[None, :]
    return first, wanted, visible


@triton.jit
def any_visible(visible: tl.tensor) -> tl.tensor:
    return tl.max(visible.to(tl.int32)) > 0


@triton.jit
def multiply(left: tl.tensor, right: tl.tensor, accumulator: "tl.tensor | None" = None) -> tl.tensor:
    # Triton's default would round float32 inputs to TF32. Half-precision inputs ignore the setting.
    return tl.dot(left.to(right.dtype), right, accumulator, input_precision="ieee")


@triton.jit
def score(outer: tl.tensor, inner: tl.tensor, scale: float, softcap: "float | None") -> tl.tuple:
    """Scores, the positive factor that takes them to base 2, and the slope of the soft cap at each.

    Masks and maxima come before the factor, so that it costs nothing: it joins the exponent's multiply-add.
    """
    scores, factor, slope = multiply(outer, tl.trans(inner)), scale * LOG2_E, 1.0
    if softcap is not None:
        scores = 1.0 - 2.0 / (tl.exp2(scores * (2.0 * factor / softcap)) + 1.0)  # tanh
        factor, slope = softcap * LOG2_E, 1.0 - scores * scores
    return scores, factor, slope


@triton.jit
def dropout_factor(
    seed: tl.tensor, dropout_p: float, row_and_head: tl.tensor, queries: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """0 or 1 / (1 - p). The draw depends on the pair alone, so every kernel and tiling sees the same one."""
    zeros = (queries + keys) * 0
    stream = zeros + row_and_head.to(tl.int32)
    bits, _, _, _ = tl.philox(tl.load(seed), queries + zeros, keys + zeros, stream, zeros)
    return tl.where(tl.uint_to_uniform_float(bits) >= dropout_p, 1.0 / (1.0 - dropout_p), 0.0)
