"""Times a layer's attention by itself, so that the planner can price documents and slices of any length."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from hf_flashpipe.kernels.attention import masked_attention
from hf_flashpipe.kernels.mask import Mask
from hf_flashpipe.kernels.slice_attention import SliceMask
from hf_flashpipe.kernels.tuning.timing import median_seconds
from hf_flashpipe.models.batches import Microbatch
from hf_flashpipe.models.slices.places import cut_rows
from hf_flashpipe.planner.estimate import Heads, LayerShape
from hf_flashpipe.planner.profile import Layer
from hf_flashpipe.planner.slices import count_pairs
from hf_flashpipe.runtime.layers.context import Context

_SLICE_TOKENS = {True: 256, False: 1024}  # by whether the device is a CPU
_EARLIER_SLICES = 7  # that the timed one follows
_ROUNDS = 3


def with_attention(
    layers: Sequence[Layer], microbatches: Sequence[Microbatch], shape: LayerShape, dtype: torch.dtype
) -> list[Layer]:
    """`layers` are one layer's profiles, one for each of the micro-batches."""
    pair_ms, pair_backward_ms, parts = 0.0, 0.0, [(0.0, 0.0)] * len(layers)
    if shape.heads.queries:
        device = microbatches[0].input_ids.device
        time = functools.partial(_time, shape.heads, dtype, device)
        specs = (replace(microbatch.mask_spec, window=shape.window) for microbatch in microbatches)
        parts = [time(spec.keys, spec.mask(True, None, None)) for spec in specs]
        tokens = _SLICE_TOKENS[device.type == "cpu"]
        pairs = count_pairs((_EARLIER_SLICES + 1) * tokens, None) - count_pairs(_EARLIER_SLICES * tokens, None)
        mask = _mask_of_a_late_slice(shape.heads, tokens, dtype, device)
        pair_ms, pair_backward_ms = (total / pairs for total in time(tokens, mask))

    def completed(layer: Layer, forward: float, backward: float) -> Layer:
        halves = layer.halves and (completed(layer.halves[0], forward, backward), layer.halves[1])
        return replace(
            layer,
            attention_ms=min(forward, layer.forward_ms),
            attention_backward_ms=min(backward, layer.backward_ms - layer.weight_backward_ms),
            pair_ms=pair_ms,
            pair_backward_ms=pair_backward_ms,
            halves=halves,
            **shape.carried(dtype.itemsize),
        )

    return [completed(layer, *part) for layer, part in zip(layers, parts, strict=True)]


def _mask_of_a_late_slice(heads: Heads, tokens: int, dtype: torch.dtype, device: torch.device) -> SliceMask:
    row = torch.zeros(1, (_EARLIER_SLICES + 1) * tokens, dtype=torch.long)
    layer, context = nn.Identity(), Context(has_backward=True)
    places = cut_rows(row, row == 0, [_EARLIER_SLICES * tokens, tokens], device)
    earlier, late = (place.mask_for(layer, None, context) for place in places)
    keys = _random_heads(heads.keys, heads.dim, earlier.reach.stop, dtype, device).detach()
    earlier.earlier.store(earlier.reach, (keys, keys))
    return late


def _time(
    heads: Heads, dtype: torch.dtype, device: torch.device, tokens: int, mask: Mask | SliceMask
) -> tuple[float, float]:
    """The milliseconds of the forward, and of the backward."""
    inputs = [
        _random_heads(count, heads.dim, tokens, dtype, device) for count in (heads.queries, heads.keys, heads.keys)
    ]
    query, key, value = inputs
    forward: Callable[[], Tensor] = functools.partial(masked_attention, query, key, value, mask)

    def both() -> object:
        return torch.autograd.grad(forward(), inputs, query.detach())

    both()  # compiles the kernels
    seconds = median_seconds({"forward": forward, "both": both}, _ROUNDS, device, least_seconds=0)
    return 1000 * seconds["forward"], 1000 * max(0.0, seconds["both"] - seconds["forward"])


def _random_heads(count: int, dim: int, tokens: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(1, tokens, count, dim, dtype=dtype, device=device).transpose(1, 2).requires_grad_()
