"""Carries the state of recurrent and convolutional layers from slice to slice, and its gradient back.

These layers already continue from a cache when they generate. transformers' own overwrites its state in place, which
no backward survives, so they are handed another.
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.models.caches import CACHE_NAMES
from hf_flashpipe.runtime.layers.context import running_slice

_States = dict[tuple[str, int], Tensor]  # by kind and number


def carry_states(layer: nn.Module) -> None:
    """In each of its modules that has a convolution and takes a cache.

    Call it before every slice, as a layer kernel may have replaced such a module's forward since the last.
    """
    for mixer in layer.children():
        is_wrapped = getattr(mixer.forward, "func", None) is _forward
        if is_wrapped or not any(isinstance(module, nn.Conv1d) for module in mixer.modules()):
            continue
        if names := set(CACHE_NAMES).intersection(inspect.signature(mixer.forward).parameters):
            mixer.forward = functools.partial(_forward, names.pop(), mixer, mixer.forward)


def _forward(cache_name: str, mixer: nn.Module, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if running_slice() is None:
        return stock(*args, **kwargs)
    others = {name: value for name, value in kwargs.items() if name not in CACHE_NAMES}
    return _continue(mixer, lambda cache: stock(*args, **others, **{cache_name: cache}))


@torch.compiler.disable
def _continue(mixer: nn.Module, run: Callable[["_SliceCache"], Tensor]) -> Tensor:
    running = running_slice()
    assert running is not None
    place, context = running.microbatch.slice, running.context
    by_column: dict[int, _States] = context.carried.setdefault(mixer, {})
    cache = _SliceCache(by_column[place.start] if place.document_start < place.start else {})
    output = run(cache)
    if not context.has_backward:
        by_column.clear()
    if place.stop not in by_column:  # else this is a recomputation, and they have their gradient
        by_column[place.stop] = {
            name: state.detach().clone().requires_grad_(context.has_backward) for name, state in cache.after.items()
        }
    return _HandOn.apply(output, by_column[place.stop], *cache.after.values())


class _HandOn(torch.autograd.Function):
    """Passes a layer's output through. Its backward gives the new states the gradients that the next slice found."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, copies: _States, *_: Tensor) -> Tensor:
        ctx.copies = copies
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [copy.grad for copy in ctx.copies.values()]
        ctx.copies.clear()
        return output_grad, None, *gradients


class _SliceCache:
    """As much of transformers' `Cache`, and of one of its layers, as such a module uses."""

    record_past = True  # which keeps it from the kernels that write to the state

    def __init__(self, before: _States) -> None:
        self.before = before
        self.after: _States = {}

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return bool(self.before)

    def is_recording_past(self, layer_idx: int) -> bool:
        return self.record_past

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.before.get(("conv", state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.before.get(("recurrent", state_idx))

    def update_conv_state(self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        earlier = self.get_conv_state(layer_idx, state_idx)
        joined = inputs if earlier is None else torch.cat([earlier, inputs], -1)
        self.after["conv", state_idx] = joined[..., -conv_kernel_size:]
        return joined

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.after["recurrent", state_idx] = state
        return state

    # Older releases of transformers read the states from the cache's layers.

    @property
    def layers(self) -> dict[int, "_SliceCache"]:
        return defaultdict(lambda: self)

    @property
    def conv_states(self) -> dict[int, Tensor]:
        return {number: state for (kind, number), state in self.before.items() if kind == "conv"}

    @property
    def recurrent_states(self) -> dict[int, Tensor]:
        return {number: state for (kind, number), state in self.before.items() if kind == "recurrent"}
