"""Attention for a slice of a document, whose queries also see the keys of the slices before it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_flashpipe.kernels.backends import blockwise
from hf_flashpipe.kernels.backends.choice import untimed_backward
from hf_flashpipe.kernels.backends.interface import Saved, Scoring, Sums
from hf_flashpipe.kernels.earlier_keys import EarlierKeys, Reach
from hf_flashpipe.kernels.mask import Mask
from hf_flashpipe.kernels.ops import Keep, log_base
from hf_flashpipe.kernels.sinks import add_sinks_, sinks_gradient


class SliceMask(NamedTuple):
    """Takes the place of a `Mask` in one layer."""

    earlier: EarlierKeys
    reach: Reach
    build: Callable[[], Mask]  # a mask is as long as its keys, so one for each slice would grow with their square


class SliceAttention(torch.autograd.Function):
    """It is no operator, as `attention` is, because it writes to buffers that outlive the call."""

    @staticmethod
    def forward(ctx: Any, mask: SliceMask, scoring: Scoring, backend: str, keep: Keep | None, *inputs: Any) -> Tensor:
        query, key, value, sinks = inputs
        kept = mask.earlier.store(mask.reach, (key, value))

        def attend() -> tuple[Tensor, ...]:
            keys, values = mask.earlier.read(mask.reach, kept)
            with torch.autocast(query.device.type, enabled=False):
                output, log_sum_exp = _forward(backend)(query, keys, values, mask.build(), scoring)
                if sinks is not None:
                    add_sinks_(output, log_sum_exp, sinks, log_base(backend))
            return output, log_sum_exp

        output, log_sum_exp = attend() if keep is None else keep(attend)
        ctx.mask, ctx.scoring, ctx.backend = mask, scoring, backend
        ctx.save_for_backward(query, output, log_sum_exp, sinks, *kept)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, output, log_sum_exp, sinks, *kept = ctx.saved_tensors
        earlier, reach, build_mask = ctx.mask
        ctx.mask = None  # the graph may outlive the buffers' use
        keys = earlier.read(reach, kept)
        sums, saved = earlier.sums(reach, keys), [output_grad, query, *keys, output, log_sum_exp]
        with torch.autocast(query.device.type, enabled=False):
            query_grad = _backward(ctx.backend, saved, build_mask(), ctx.scoring, sums)
        # Copies, which Liger may rotate in place and a deferred weight gradient may keep.
        own = (total[:, :, reach.start - reach.first_key :].to(query.dtype, copy=True) for total in sums)
        base = log_base(ctx.backend)
        sinks_grad = None if sinks is None else sinks_gradient(output_grad, output, log_sum_exp, sinks, base)
        return None, None, None, None, query_grad, *own, sinks_grad


def _forward(backend: str) -> Callable[[Tensor, Tensor, Tensor, Mask, Scoring], tuple[Tensor, Tensor]]:
    if backend == "torch":
        return blockwise.slice_forward
    from hf_flashpipe.kernels.triton.backend import forward  # on first use, because triton exists on Linux only

    return forward


def _backward(backend: str, saved: Saved, mask: Mask, scoring: Scoring, sums: Sums) -> Tensor:
    if backend == "torch":
        return blockwise.slice_backward(saved, mask, scoring, sums)
    from hf_flashpipe.kernels.triton.backend import atomic_backward, split_backward

    return (atomic_backward if untimed_backward() == "atomic" else split_backward)(saved, mask, scoring, sums=sums)[0]
