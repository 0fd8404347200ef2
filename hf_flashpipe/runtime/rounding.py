"""Updates bfloat16 weights in float32, and rounds them back at random.

With 8 bits of precision, a weight that is rounded to the nearest loses every update below 1/512 of itself. Rounded up
or down with the right odds, it keeps each of them on average (Zamirai et al., 2020).
"""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hf_flashpipe.planner.optimizers import WIDENED_WEIGHTS
from hf_flashpipe.torch_private import step_without_hooks

_DROPPED = 2**16  # the values of float32's lower half, which bfloat16 lacks
_UPDATES = "rounded_updates"  # kept in the parameter groups, so that every checkpoint has it


def round_stochastically_(wide: Tensor, seed: int) -> Tensor:
    """To values that bfloat16 holds exactly.

    The noise is a row's number XOR a column's, so it is cheap to draw on the host, and the same on every kind of card.
    """
    bits = wide.view(torch.int32).view(-1, wide.shape[-1] if wide.ndim else 1)
    noise = torch.randint(_DROPPED, (sum(bits.shape),), generator=torch.Generator().manual_seed(seed), dtype=bits.dtype)
    by_row, by_column = noise.to(bits.device).split(list(bits.shape))
    bits.add_(by_row[:, None] ^ by_column).bitwise_and_(-_DROPPED)
    return wide


class RoundedUpdates:
    """The optimizer's state is that of float32 weights."""

    def __init__(self, optimizer: Optimizer, names: Callable[[], Mapping[Tensor, str]]) -> None:
        self._names = names
        self._narrow = dict[Tensor, Tensor]()
        optimizer.register_load_state_dict_pre_hook(self._present_as_float32)
        optimizer.register_load_state_dict_post_hook(self._restore)
        for name in ("train", "eval"):  # in which a schedule-free optimizer moves the weights towards its state
            if callable(method := getattr(optimizer, name, None)):
                setattr(optimizer, name, functools.partial(self._call_widened, optimizer, method))

    def narrow_weights(self, optimizer: Optimizer) -> list[Tensor]:
        """Those in bfloat16 that are trained."""
        names = self._names()
        return [p for p in parameters_of(optimizer) if p.dtype == torch.bfloat16 and p.requires_grad and p in names]

    def apply(self, optimizer: Optimizer) -> list[Tensor]:
        """Updates the bfloat16 weights that have a gradient, a few at a time, and returns them."""
        seeds = {weight: seed for weight, seed in self._next_seeds(optimizer).items() if weight.grad is not None}
        with without_gradients(parameters_of(optimizer)) as gradients:
            for weights in _in_turns(seeds):
                with self._widened({weight: seeds[weight] for weight in weights}, gradients):
                    step_without_hooks(optimizer)
        return list(seeds)

    @contextlib.contextmanager
    def all_widened(self, optimizer: Optimizer) -> Iterator[None]:
        """Around the step of an optimizer that may need all its weights at once."""
        seeds = self._next_seeds(optimizer)
        with without_gradients(seeds) as gradients, self._widened(seeds, gradients):
            yield

    def _call_widened(self, optimizer: Optimizer, method: Callable[[], None]) -> None:
        seeds = self._seeds(optimizer)
        with without_gradients(seeds), self._widened(seeds, {}):
            method()

    def _next_seeds(self, optimizer: Optimizer) -> dict[Tensor, int]:
        for group in optimizer.param_groups:
            group[_UPDATES] = group.get(_UPDATES, 0) + 1
        return self._seeds(optimizer)

    def _seeds(self, optimizer: Optimizer) -> dict[Tensor, int]:
        """By name, so that all copies of a weight round alike."""
        names = self._names()
        updates = {weight: group.get(_UPDATES, 0) for group in optimizer.param_groups for weight in group["params"]}
        return {p: zlib.crc32(f"{names[p]} {updates[p]}".encode()) for p in self.narrow_weights(optimizer)}

    @contextlib.contextmanager
    def _widened(self, seeds: Mapping[Tensor, int], gradients: Mapping[Tensor, Tensor]) -> Iterator[None]:
        """The weights have no gradient before and after."""
        self._narrow = {weight: weight.data for weight in seeds}
        try:
            for weight in seeds:
                weight.data = weight.data.to(torch.float32, memory_format=torch.contiguous_format)
                weight.grad = gradients[weight].float() if weight in gradients else None
            yield
            for weight, narrow in self._narrow.items():
                weight.grad = None  # which makes room for the noise
                narrow.copy_(round_stochastically_(weight.data, seeds[weight]))
        finally:
            self._restore()

    def _present_as_float32(self, optimizer: Optimizer, _: object) -> None:
        """torch casts a loaded state to its weight's dtype."""
        self._narrow = {weight: weight.data for weight in self.narrow_weights(optimizer)}
        for weight in self._narrow:
            weight.data = weight.new_empty((), dtype=torch.float32).expand_as(weight)

    def _restore(self, *_: Any) -> None:
        for weight, narrow in self._narrow.items():
            weight.data = narrow
        self._narrow = {}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@contextlib.contextmanager
def without_gradients(parameters: Iterable[Tensor]) -> Iterator[dict[Tensor, Tensor]]:
    """An optimizer passes over a parameter that has none."""
    gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    try:
        for parameter in gradients:
            parameter.grad = None
        yield gradients
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


def _in_turns(weights: Iterable[Tensor]) -> list[list[Tensor]]:
    turns, size = list[list[Tensor]](), WIDENED_WEIGHTS
    for weight in weights:
        if (size := size + weight.numel()) > WIDENED_WEIGHTS:
            turns.append([])
            size = weight.numel()
        turns[-1].append(weight)
    return turns
