"""Attention as a `torch.library` operator, so that autograd and `torch.compile` treat any kernel as one step."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hf_flashpipe.kernels.backends import blockwise
from hf_flashpipe.kernels.backends.choice import takes_the_fastest, untimed_backward
from hf_flashpipe.kernels.backends.interface import Saved, Scoring, empty_heads, empty_per_query
from hf_flashpipe.kernels.mask import Mask
from hf_flashpipe.kernels.sinks import add_sinks_, sinks_gradient

if TYPE_CHECKING:
    from hf_flashpipe.kernels.candidates import Direction

Keep = Callable[[Callable[[], tuple[Tensor, ...]]], tuple[Tensor, ...]]  # gives a function's results, perhaps old ones


def log_base(backend: str) -> float:
    """Of its log-sum-exp."""
    return math.e if backend == "torch" else 2.0


def _run(direction: "Direction", backend: str, inputs: Saved, mask: Mask, scoring: Scoring) -> Any:
    """`backend` is "torch", "triton" or "fastest"."""
    if backend == "torch":
        if direction == "forward":
            return blockwise.forward(inputs[0], inputs[1], inputs[2], mask, scoring)
        return blockwise.backward(inputs, mask, scoring)

    # Imported on first use, because triton exists on Linux only.
    from hf_flashpipe.kernels.candidates import CANDIDATES
    from hf_flashpipe.kernels.selection import selector

    if backend == "fastest" and takes_the_fastest("auto"):  # asked again: a graph or a forward may be older than that
        query, key = inputs[:2] if direction == "forward" else inputs[1:3]
        name = selector.choose(direction, query, key, mask, scoring)
    else:
        name = "Triton" if direction == "forward" else f"Triton {untimed_backward()}"
    return tuple(CANDIDATES[direction][name].run(inputs, mask, scoring))


@torch.library.custom_op("flashpipe::attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys_of_query: Tensor,
    queries_of_key: Tensor,
    hidden_keys_before: Tensor | None,
    hidden_queries_before: Tensor | None,
    boundaries: Tensor | None,
    whole_rows: bool,
    scale: float,
    softcap: float | None,
    dropout_p: float,
    seed: Tensor | None,
    backend: str,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """An operator takes flat arguments: the inputs, a `Mask`, a `Scoring`, the backend's name and the sinks."""
    mask = Mask(keys_of_query, queries_of_key, hidden_keys_before, hidden_queries_before, boundaries, whole_rows)
    scoring = Scoring(scale, softcap, dropout_p, seed)
    with torch.autocast(query.device.type, enabled=False):
        output, log_sum_exp = _run("forward", backend, (query, key, value), mask, scoring)
        if sinks is not None:
            add_sinks_(output, log_sum_exp, sinks, log_base(backend))
    return output, log_sum_exp


@torch.library.custom_op("flashpipe::attention_backward", mutates_args=())
def attention_backward(
    saved: list[Tensor],
    keys_of_query: Tensor,
    queries_of_key: Tensor,
    hidden_keys_before: Tensor | None,
    hidden_queries_before: Tensor | None,
    boundaries: Tensor | None,
    whole_rows: bool,
    scale: float,
    softcap: float | None,
    dropout_p: float,
    seed: Tensor | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    mask = Mask(keys_of_query, queries_of_key, hidden_keys_before, hidden_queries_before, boundaries, whole_rows)
    with torch.autocast(saved[0].device.type, enabled=False):
        return _run("backward", backend, saved, mask, Scoring(scale, softcap, dropout_p, seed))


@attention.register_fake
def _attention_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty_heads(query), empty_per_query(query)


@attention_backward.register_fake
def _attention_backward_shapes(saved: list[Tensor], *_: Any) -> tuple[Tensor, ...]:
    return tuple(empty_heads(tensor) for tensor in saved[1:4])


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, *mask, ctx.whole_rows, ctx.scale, ctx.softcap, ctx.dropout_p, seed, ctx.backend, sinks = inputs
    ctx.save_for_backward(query, key, value, *output, *mask, seed, sinks)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, output_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, output, log_sum_exp, *ranges, seed, sinks = ctx.saved_tensors
    mask = [*ranges, ctx.whole_rows]
    scoring = Scoring(ctx.scale, ctx.softcap, ctx.dropout_p, seed)
    grads = attention_backward([output_grad, query, key, value, output, log_sum_exp], *mask, *scoring, ctx.backend)
    base = log_base(ctx.backend)
    sinks_grad = None if sinks is None else sinks_gradient(output_grad, output, log_sum_exp, sinks, base)
    return *grads, *[None] * (len(mask) + len(scoring) + 1), sinks_grad


attention.register_autograd(_backward, setup_context=_save_for_backward)


class KeptAttention(torch.autograd.Function):
    """`attention`, whose results come through the `Keep` that precedes its arguments."""

    @staticmethod
    def forward(ctx: Any, keep: Keep, *inputs: Any) -> tuple[Tensor, Tensor]:
        output, log_sum_exp = keep(lambda: attention(*inputs))
        _save_for_backward(ctx, inputs, (output, log_sum_exp))
        return output, log_sum_exp

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_backward(ctx, *grads)
