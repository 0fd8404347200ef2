"""Attention without Triton, one block at a time.

On a CPU each block goes through torch's fused attention. That has neither dropout nor soft-capping, so with those,
or on another device, the scores of one strip at a time are spelled out.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from hf_flashpipe.kernels.backends.blocks import Block, cut_blocks
from hf_flashpipe.kernels.backends.interface import Saved, Scoring, Sums, empty_heads, empty_per_query
from hf_flashpipe.kernels.mask import Mask
from hf_flashpipe.torch_private import fused_cpu_attention, fused_cpu_attention_backward

_SPAN = 2048  # the earlier keys that a slice reads at a time, which bounds what is widened


def forward(query: Tensor, key: Tensor, value: Tensor, mask: Mask, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """The output, and each query's natural log-sum-exp."""
    dtype, method = query.dtype, _choose_method(query, scoring)
    query, key, value = map(_widen, (query, key, value))
    output, log_sum_exp = _Sum(empty_heads, query), _Sum(empty_per_query, query)
    for block in cut_blocks(mask, strips_only=isinstance(method, _Spelled)):
        parts = method.forward(block, block.of_queries(query), block.of_keys(key), block.of_keys(value))
        output.add(block.rows, block.queries, parts[0])
        log_sum_exp.add(block.rows, block.queries, parts[1])
    return output.total().to(dtype), log_sum_exp.total()


def backward(saved: Saved, mask: Mask, scoring: Scoring) -> tuple[Tensor, Tensor, Tensor]:
    (output_grad, query, key, value, output), log_sum_exp = map(_widen, saved[:-1]), saved[-1]
    dtype, method = saved[1].dtype, _choose_method(query, scoring)
    query_grad, key_grad, value_grad = (_Sum(empty_heads, tensor) for tensor in (query, key, value))
    for block in cut_blocks(mask, strips_only=isinstance(method, _Spelled)):
        query_part, key_part, value_part = method.backward(
            block,
            *map(block.of_queries, (output_grad, query)),
            *map(block.of_keys, (key, value)),
            *map(block.of_queries, (output, log_sum_exp)),
        )
        query_grad.add(block.rows, block.queries, query_part)
        key_grad.add(block.rows, block.keys, key_part)
        value_grad.add(block.rows, block.keys, value_part)
    return query_grad.total().to(dtype), key_grad.total().to(dtype), value_grad.total().to(dtype)


def slice_forward(query: Tensor, key: Tensor, value: Tensor, mask: Mask, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """As `forward`, where the queries follow many keys. Most of those need no mask, so they are taken apart."""
    dtype, method, query = query.dtype, _choose_method(query, scoring), _widen(query)
    output, log_sum_exp = empty_heads(query).zero_(), empty_per_query(query).fill_(-torch.inf)
    for block in _slice_blocks(mask, method):
        keys = (_widen(block.of_keys(tensor)) for tensor in (key, value))
        part, part_log_sum_exp = method.forward(block, block.of_queries(query), *keys)
        total = torch.logaddexp(block.of_queries(log_sum_exp), part_log_sum_exp)
        weight = (part_log_sum_exp - total).exp_()[..., None]
        output[block.rows, :, block.queries] = block.of_queries(output).lerp_(part, weight)
        log_sum_exp[block.rows, :, block.queries] = total
    return output.to(dtype), log_sum_exp.masked_fill_(log_sum_exp.isneginf(), 0)


def slice_backward(saved: Saved, mask: Mask, scoring: Scoring, sums: Sums) -> Tensor:
    """The queries' gradient. Those of the keys and the values are added to `sums`."""
    output_grad, query, key, value, output, log_sum_exp = saved
    dtype, method = query.dtype, _choose_method(query, scoring)
    output_grad, query, output = map(_widen, (output_grad, query, output))
    query_grad = _Sum(empty_heads, query)
    for block in _slice_blocks(mask, method):
        query_part, *parts = method.backward(
            block,
            *map(block.of_queries, (output_grad, query)),
            *(_widen(block.of_keys(tensor)) for tensor in (key, value)),
            *map(block.of_queries, (output, log_sum_exp)),
        )
        query_grad.add(block.rows, block.queries, query_part)
        for total, part in zip(sums, parts, strict=True):
            _add(total, block.rows, block.keys, part)
    return query_grad.total().to(dtype)


def _slice_blocks(mask: Mask, method: "_Fused | _Spelled") -> Iterator[Block]:
    keys = mask.queries_of_key.shape[2]
    earlier = keys - mask.keys_of_query.shape[2]
    spans = [range(start, min(start + _SPAN, earlier)) for start in range(0, earlier, _SPAN)]
    return cut_blocks(mask, strips_only=isinstance(method, _Spelled), spans=[*spans, range(earlier, keys)])


def _add(total: Tensor, rows: slice, tokens: slice | Tensor, part: Tensor) -> None:
    if isinstance(tokens, slice):
        total[rows, :, tokens].add_(part)
    else:
        total[rows].index_add_(2, tokens, part)


class _Sum:
    """Adds up the blocks' results. Dense attention is one block, whose result is taken without a copy."""

    def __init__(self, empty: Callable[[Tensor], Tensor], like: Tensor) -> None:
        self._layout = empty(like.to("meta"))
        self._device = like.device
        self._tensor: Tensor | None = None

    def add(self, rows: slice, tokens: slice | Tensor, part: Tensor) -> None:
        if self._tensor is None and (part.shape, part.stride()) == (self._layout.shape, self._layout.stride()):
            self._tensor = part
        else:
            _add(self.total(), rows, tokens, part)

    def total(self) -> Tensor:
        if self._tensor is None:
            layout = self._layout
            self._tensor = layout.new_empty_strided(layout.shape, layout.stride(), device=self._device).zero_()
        return self._tensor


def _widen(tensor: Tensor) -> Tensor:
    """At least float32, with a head's elements adjacent, which the fused kernel assumes without checking.

    In half precision that kernel sums gradients too coarsely, and many CPUs only emulate the arithmetic.
    """
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _choose_method(query: Tensor, scoring: Scoring) -> "_Fused | _Spelled":
    if query.is_cpu and scoring.softcap is None and scoring.seed is None:
        return _Fused(scoring.scale)
    return _Spelled(scoring, query.device)


class _Fused:
    def __init__(self, scale: float) -> None:
        self.scale = scale

    def forward(self, block: Block, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return fused_cpu_attention(*inputs, **self._options(block, inputs[0].dtype))

    def backward(self, block: Block, *saved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return fused_cpu_attention_backward(*saved, **self._options(block, saved[0].dtype))

    def _options(self, block: Block, dtype: torch.dtype) -> dict[str, Any]:
        bias = None if block.visible is None else torch.where(block.visible, 0.0, -torch.inf).to(dtype)
        return {"dropout_p": 0.0, "is_causal": block.causal, "attn_mask": bias, "scale": self.scale}


class _Spelled:
    """Both passes meet the strips in the same order, so one seeded generator replays the dropout."""

    def __init__(self, scoring: Scoring, device: torch.device) -> None:
        self.scoring = scoring
        self.generator = None if scoring.seed is None else torch.Generator(device).manual_seed(int(scoring.seed))

    def forward(self, block: Block, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = inputs
        scores, _ = self._scores(block, _by_group(query, key), key)
        log_sum_exp = scores.logsumexp(-1, keepdim=True)
        output = ((scores - log_sum_exp).exp() * self._dropout_factor(scores)) @ value
        return output.reshape(query.shape), log_sum_exp.reshape(query.shape[:3])

    def backward(self, block: Block, *saved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        output_grad, query, key, value, output, log_sum_exp = saved
        shape = query.shape
        output_grad, query, output, log_sum_exp = (
            _by_group(tensor, key) for tensor in (output_grad, query, output, log_sum_exp[..., None])
        )
        scores, slope = self._scores(block, query, key)
        weights, kept = (scores - log_sum_exp).exp(), self._dropout_factor(scores)
        delta = (output * output_grad).sum(-1, keepdim=True)
        product_grad = weights * (output_grad @ value.mT * kept - delta) * slope
        return (product_grad @ key).reshape(shape), product_grad.mT @ query, (weights * kept).mT @ output_grad

    def _scores(self, block: Block, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor | float]:
        """Masked scores, and their derivative by the query-key product."""
        assert block.visible is not None
        scale, softcap = self.scoring.scale, self.scoring.softcap
        scores = query @ key.mT * scale
        slope: Tensor | float = scale
        if softcap is not None:
            tanh = torch.tanh(scores / softcap)
            scores, slope = tanh * softcap, (1 - tanh * tanh) * scale
        group = query.shape[2] // block.visible.shape[0]
        return scores.masked_fill_(~block.visible.repeat(group, 1), -torch.inf), slope

    def _dropout_factor(self, scores: Tensor) -> Tensor | float:
        if self.generator is None:
            return 1.0
        keep = 1 - self.scoring.dropout_p
        return torch.empty_like(scores).bernoulli_(keep, generator=self.generator) / keep


def _by_group(tensor: Tensor, key: Tensor) -> Tensor:
    """Stack the query heads that share a key head along the tokens, so that keys are never repeated."""
    return tensor.reshape(*key.shape[:2], -1, tensor.shape[3])
