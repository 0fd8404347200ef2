"""Attention as a `torch.library` operator, so that autograd and `torch.compile` treat either backend as one step."""

import importlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hf_flashpipe.kernels.interface import Scoring, empty_heads, empty_per_query
from hf_flashpipe.kernels.mask import Mask
from hf_flashpipe.kernels.sinks import add_sinks_, sinks_gradient

Keep = Callable[[Callable[[], tuple[Tensor, ...]]], tuple[Tensor, ...]]  # gives a function's results, perhaps old ones
_LOG_BASES = {"triton": 2.0, "torch": math.e, "cudnn": math.e}  # of the log-sum-exp


def _backend(name: str) -> ModuleType:
    """Imported on first use, because triton exists on Linux only."""
    return importlib.import_module(
        "hf_flashpipe.kernels." + ("triton.backend" if name == "triton" else f"{name}_backend")
    )


@torch.library.custom_op("flashpipe::attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys_of_query: Tensor,
    queries_of_key: Tensor,
    hidden_keys_before: Tensor | None,
    hidden_queries_before: Tensor | None,
    scale: float,
    softcap: float | None,
    dropout_p: float,
    seed: Tensor | None,
    backend: str,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """An operator takes flat arguments: the inputs, a `Mask`, a `Scoring`, the backend's name and the sinks."""
    mask = Mask(keys_of_query, queries_of_key, hidden_keys_before, hidden_queries_before)
    with torch.autocast(query.device.type, enabled=False):
        output, log_sum_exp = _backend(backend).forward(
            query, key, value, mask, Scoring(scale, softcap, dropout_p, seed)
        )
        if sinks is not None:
            add_sinks_(output, log_sum_exp, sinks, _LOG_BASES[backend])
    return output, log_sum_exp


@torch.library.custom_op("flashpipe::attention_backward", mutates_args=())
def attention_backward(
    saved: list[Tensor],
    keys_of_query: Tensor,
    queries_of_key: Tensor,
    hidden_keys_before: Tensor | None,
    hidden_queries_before: Tensor | None,
    scale: float,
    softcap: float | None,
    dropout_p: float,
    seed: Tensor | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    mask = Mask(keys_of_query, queries_of_key, hidden_keys_before, hidden_queries_before)
    with torch.autocast(saved[0].device.type, enabled=False):
        return _backend(backend).backward(saved, mask, Scoring(scale, softcap, dropout_p, seed))


@attention.register_fake
def _attention_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty_heads(query), empty_per_query(query)


@attention_backward.register_fake
def _attention_backward_shapes(saved: list[Tensor], *_: Any) -> tuple[Tensor, ...]:
    return tuple(empty_heads(tensor) for tensor in saved[1:4])


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, *mask, ctx.scale, ctx.softcap, ctx.dropout_p, seed, ctx.backend, sinks = inputs
    ctx.save_for_backward(query, key, value, *output, *mask, seed, sinks)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, output_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, output, log_sum_exp, *mask, seed, sinks = ctx.saved_tensors
    scoring = Scoring(ctx.scale, ctx.softcap, ctx.dropout_p, seed)
    grads = attention_backward([output_grad, query, key, value, output, log_sum_exp], *mask, *scoring, ctx.backend)
    base = _LOG_BASES[ctx.backend]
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
