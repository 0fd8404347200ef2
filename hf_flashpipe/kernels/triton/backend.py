"""Launches the Triton kernels."""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.backends.interface import Saved, Scoring, Sums, empty_heads, empty_per_query, token_by_token
from hf_flashpipe.kernels.choices import choices_for
from hf_flashpipe.kernels.mask import Mask
from hf_flashpipe.kernels.tiles import Tile, Tiles, architecture_of, choose_tiles, smaller_tiles
from hf_flashpipe.kernels.triton.backward import delta_kernel, key_value_gradient_kernel, query_gradient_kernel
from hf_flashpipe.kernels.triton.forward import forward_kernel, merge_kernel
from hf_flashpipe.kernels.triton.specialised import specialised_forward_kernel

INTERPRETED = not isinstance(forward_kernel, triton.JITFunction)

_MAX_TOKEN_STRIDE = 2**31 // 256  # offsets inside a tile are int32
MAX_DECODED_QUERIES = 16
_MIN_KEYS_PER_SHARE, _MAX_SHARES = 256, 64
_DELTAS_PER_PROGRAM = 32
_UNFORCED: Mapping[str, Tile] = {}


class Card(NamedTuple):
    architecture: str
    multiprocessors: int


@functools.cache
def describe_card(device: torch.device) -> Card:
    """The interpreter acts as an H100, whose tiles take the most code paths."""
    if INTERPRETED:
        return Card("sm_90", 132)
    with torch.cuda.device(device):
        target = triton.runtime.driver.active.get_current_target()
    properties = torch.cuda.get_device_properties(device)
    return Card(architecture_of(target.backend, target.arch), properties.multi_processor_count)


def forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, scoring: Scoring, forced: Mapping[str, Tile] = _UNFORCED
) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp in base 2. `forced` gives kernels a tile in place of the table's."""
    query, key, value = map(_addressable, (query, key, value))
    output, log_sum_exp = empty_heads(query), empty_per_query(query)

    def launch(tile: Tile) -> None:
        rest = [log_sum_exp, mask.keys_of_query, mask.hidden_keys_before, *_describe(tile, key, value)]
        _launch(forward_kernel, tile, query, [query, key, value, output], rest, scoring)

    with _on_device_of(query):
        # Dropout is drawn by head and position, which decoding renumbers.
        if query.shape[2] <= MAX_DECODED_QUERIES and scoring.seed is None:
            decode = functools.partial(_decode, query, key, value, output, log_sum_exp, mask, scoring)
            _fit_and_launch("decode", decode, query, scoring, forced)
        else:
            _fit_and_launch("forward", launch, query, scoring, forced)
    return output, log_sum_exp


def specialised_forward(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, scoring: Scoring, forced: Mapping[str, Tile] = _UNFORCED
) -> tuple[Tensor, Tensor]:
    """As `forward`, where each row is one causal document and `scoring` only scales. The mask is not read."""
    query, key, value = (tensor if _is_aligned(tensor) else token_by_token(tensor) for tensor in (query, key, value))
    output, log_sum_exp = empty_heads(query), empty_per_query(query)
    batch, heads, length, dim = query.shape

    def launch(tile: Tile) -> None:
        # For the descriptors that the kernel makes.
        triton.set_allocator(lambda size, *_: query.new_empty(size, dtype=torch.int8))
        specialised_forward_kernel[(batch * heads * triton.cdiv(length, tile.outer),)](
            *(item for tensor in (query, key, value, output) for item in (tensor, tensor.stride()[:3])),
            log_sum_exp,
            length,
            heads,
            heads // key.shape[1],
            scoring.scale,
            DIM=dim,
            PADDED_DIM=_padded(dim),
            OUTER=tile.outer,
            INNER=tile.inner,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    with _on_device_of(query):  # in a context of its own, so that the program's allocator stays as it is
        contextvars.copy_context().run(_fit_and_launch, "specialised_forward", launch, query, scoring, forced)
    return output, log_sum_exp


def split_backward(
    saved: Saved, mask: Mask, scoring: Scoring, forced: Mapping[str, Tile] = _UNFORCED, sums: Sums | None = None
) -> tuple[Tensor, ...]:
    saved = _addressable_heads(saved)
    output_grad, query, key, value, output, log_sum_exp = saved
    query_grad, deltas = empty_heads(query), empty_per_query(query)

    def launch(tile: Tile) -> None:
        heads = [query, key, value, output, output_grad, query_grad]
        rest = [log_sum_exp, deltas, mask.keys_of_query, mask.hidden_keys_before, *_describe(tile, key, value)]
        _launch(query_gradient_kernel, tile, query, heads, rest, scoring)

    with _on_device_of(query):
        _fit_and_launch("query_gradient", launch, query, scoring, forced)
        return query_grad, *_walk_by_keys(saved, deltas, None, sums, mask, scoring, forced)


def atomic_backward(
    saved: Saved, mask: Mask, scoring: Scoring, forced: Mapping[str, Tile] = _UNFORCED, sums: Sums | None = None
) -> tuple[Tensor, ...]:
    saved = _addressable_heads(saved)
    output_grad, query, _, _, output, _ = saved
    batch, heads, queries, dim = query.shape
    query_sums, deltas = query.new_zeros(query.shape, dtype=torch.float32), empty_per_query(query)
    with _on_device_of(query):
        delta_kernel[(batch * heads * triton.cdiv(queries, _DELTAS_PER_PROGRAM),)](
            output,
            output.stride()[:3],
            output_grad,
            output_grad.stride()[:3],
            deltas,
            mask.keys_of_query,
            queries,
            heads,
            DIM=dim,
            PADDED_DIM=_padded(dim),
            OUTER=_DELTAS_PER_PROGRAM,
        )
        key_grad, value_grad = _walk_by_keys(saved, deltas, query_sums, sums, mask, scoring, forced)
    return torch.mul(query_sums, scoring.scale, out=empty_heads(query)), key_grad, value_grad


def _walk_by_keys(
    saved: Saved,
    deltas: Tensor,
    query_sums: Tensor | None,
    sums: Sums | None,
    mask: Mask,
    scoring: Scoring,
    forced: Mapping[str, Tile],
) -> tuple[Tensor, Tensor]:
    """The gradients of the keys and the values. Gradients are added to `query_sums` and `sums`, where given."""
    output_grad, query, key, value, _, log_sum_exp = saved
    key_grad, value_grad = sums or (empty_heads(key), empty_heads(value))
    of_queries = [None, None] if query_sums is None else [query_sums, query_sums.stride()[:3]]

    def launch(tile: Tile) -> None:
        heads = [query, key, value, output_grad, key_grad, value_grad]
        rest = [*of_queries, log_sum_exp, deltas, mask.queries_of_key, mask.hidden_queries_before]
        rest += _describe(tile, query, output_grad)
        _launch(key_value_gradient_kernel, tile, key, heads, rest, scoring, ADDS=sums is not None)

    _fit_and_launch("key_value_gradient" if query_sums is None else "all_gradients", launch, query, scoring, forced)
    return key_grad, value_grad


def _fit_and_launch(
    kernel: str, launch: Callable[[Tile], None], query: Tensor, scoring: Scoring, forced: Mapping[str, Tile]
) -> None:
    """Only a launch shows whether a tile fits the card. Where it doesn't, the largest that does is remembered."""
    if kernel in forced:
        return launch(forced[kernel])
    choices, wanted = choices_for(query.device), getattr(tiles_for(query.device, query.shape[3], query.dtype), kernel)
    features = ", soft cap" * (scoring.softcap is not None) + ", dropout" * (scoring.seed is not None)
    key = f"{kernel} at {tuple(wanted)} for head size {query.shape[3]}, {query.dtype}{features}"
    first = choices.smaller.get(key, wanted)
    for tile in itertools.chain([first], smaller_tiles(first)):
        try:
            launch(tile)
        except OutOfResources as error:
            shortage = f"needs {error.required} of {error.name}, and the card has {error.limit}"
            continue
        if tile != first:
            choices.remember_smaller(key, tile)
        return None
    raise FlashPipeError(f"Even the smallest tile of {key} {shortage}. Set FLASHPIPE_BACKEND=torch.")


def _decode(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    mask: Mask,
    scoring: Scoring,
    tile: Tile,
) -> None:
    """A few queries can't fill a GPU, so the keys are shared out over programs and the results merged.

    The heads of a group are stacked into one tile of queries, so that their keys are read once.
    """
    (batch, heads, queries, dim), (_, key_heads, keys, _) = query.shape, key.shape
    stacked = query.reshape(batch, key_heads, -1, dim)
    ranges = mask.keys_of_query.repeat(1, 1, heads // key_heads)
    programs = batch * key_heads * triton.cdiv(stacked.shape[2], tile.outer)
    to_fill_the_card = triton.cdiv(2 * describe_card(query.device).multiprocessors, programs)
    shares = min(to_fill_the_card, triton.cdiv(keys, _MIN_KEYS_PER_SHARE), _MAX_SHARES)

    share_outputs = query.new_empty((batch * shares, *stacked.shape[1:]), dtype=torch.float32)
    share_log_sum_exps = empty_per_query(share_outputs)
    rest = [share_log_sum_exps, ranges, mask.hidden_keys_before, *_describe(tile, key, value)]
    _launch(forward_kernel, tile, stacked, [stacked, key, value, share_outputs], rest, scoring, shares, SPLIT=True)
    merge_kernel[(batch * heads * queries,)](
        share_outputs,
        share_log_sum_exps,
        output,
        output.stride()[:3],
        log_sum_exp,
        queries,
        heads,
        shares,
        DIM=dim,
        PADDED_DIM=_padded(dim),
        MAX_SHARES=_MAX_SHARES,
    )


def _launch(
    kernel: Any,
    tile: Tile,
    outer: Tensor,
    heads: list[Tensor],
    rest: list[Any],
    scoring: Scoring,
    shares: int = 1,
    **constants: bool,
) -> None:
    """Run one program per tile of `outer` and share. `heads` are the 4-D tensors, query and key first."""
    query, key = heads[:2]
    programs = outer.shape[0] * outer.shape[1] * triton.cdiv(outer.shape[2], tile.outer)
    kernel[programs, shares](
        *(item for tensor in heads for item in (tensor, tensor.stride()[:3])),
        *rest,
        query.shape[2],
        key.shape[2],
        query.shape[1],
        query.shape[1] // key.shape[1],
        *scoring,
        DIM=query.shape[3],
        PADDED_DIM=_padded(query.shape[3]),
        OUTER=tile.outer,
        INNER=tile.inner,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **constants,
    )


def tiles_for(device: torch.device, head_dim: int, dtype: torch.dtype) -> Tiles:
    return choose_tiles(describe_card(device).architecture, head_dim, dtype, choices_for(device).tiles)


def _on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def _padded(dim: int) -> int:
    return max(16, triton.next_power_of_2(dim))


def _addressable(tensor: Tensor) -> Tensor:
    if tensor.stride(3) == 1 and tensor.stride(2) <= _MAX_TOKEN_STRIDE:
        return tensor
    return empty_heads(tensor).copy_(tensor)


def _addressable_heads(saved: Saved) -> Saved:
    return [*map(_addressable, saved[:-1]), saved[-1]]


def _is_aligned(tensor: Tensor) -> bool:
    """To the 16 bytes that TMA needs."""
    has_aligned_strides = all(step and step * tensor.itemsize % 16 == 0 for step in tensor.stride()[:3])
    return tensor.stride(3) == 1 and has_aligned_strides and tensor.data_ptr() % 16 == 0


def _describe(tile: Tile, *tensors: Tensor) -> list[Any]:
    """A TMA descriptor for each tensor, or Nones if the tile wants none or a tensor isn't aligned."""
    aligned = tile.tma and all(map(_is_aligned, tensors))
    block = [1, 1, tile.inner, _padded(tensors[0].shape[3])]
    return [TensorDescriptor.from_tensor(tensor, block) if aligned else None for tensor in tensors]
