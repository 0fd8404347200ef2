"""Every process runs the head on its own rows. Its gradients are kept out of `.grad` until they have been averaged."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from hf_flashpipe.distributed.ranks import count_ranks


class HeadGradients:
    """Weights go by their names within the head. `on_gradient` is called inside the backward."""

    def __init__(self, on_gradient: Callable[[], None]) -> None:
        self.collected: dict[str, Tensor] = {}
        self._on_gradient = on_gradient
        self._weights: dict[str, Tensor] = {}
        self._hooks = contextlib.ExitStack()

    def collect_from(self, weights: Mapping[str, Tensor]) -> None:
        """From now on, and from no others."""
        self._hooks.close()
        self._weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
        for name, weight in self._weights.items():
            with torch.enable_grad():
                node = get_gradient_edge(weight).node
            hook = node.register_prehook(functools.partial(self._take, name))
            self._hooks.callback(lambda hook=hook, _=node: hook.remove())  # type: ignore[misc] # a node that is dropped loses its hooks
            if type(weight) is torch.nn.Parameter:  # or our linear layers would write to `.grad` themselves
                self._hooks.enter_context(weight.register_hook(lambda _: None))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Around a schedule, in which the stages use the same weights."""
        weights = self._weights
        self.collect_from({})
        try:
            yield
        finally:
            self.collect_from(weights)

    def sum_on(self, holder: int, names: Collection[str], share: float) -> dict[str, Tensor]:
        """Collective. On `holder`, the sum of each rank's gradients times its `share`. Elsewhere, nothing."""
        sums = {}
        for name in sorted(names):
            own = self.collected.pop(name, None)
            total = torch.zeros_like(self._weights[name]) if own is None else (own * share).contiguous()
            if count_ranks() > 1:
                dist.reduce(total, holder)
            if count_ranks() == 1 or dist.get_rank() == holder:
                sums[name] = total
        return sums

    def _take(self, name: str, gradients: tuple[Tensor | None, ...]) -> tuple[None]:
        if (gradient := gradients[0]) is not None:
            gradient = gradient.detach()
            self.collected[name] = self.collected[name] + gradient if name in self.collected else gradient
            self._on_gradient()
        return (None,)
