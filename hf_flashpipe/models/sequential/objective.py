"""A user's loss function, as a sum over micro-batches."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hf_flashpipe.models.sequential.chunk import LossFunction, Rows
from hf_flashpipe.runtime.batch import Score

_OVER_CLASSES = (nn.functional.cross_entropy, nn.functional.nll_loss)


@dataclass(frozen=True)
class RowMean:
    """`loss_fn` gives the mean over rows, but its cross-entropies divide by the weights of the labels that count.

    `denominators` are those of the whole step, one for each such call.
    """

    loss_fn: LossFunction
    denominators: Sequence[float] = ()

    def score(self, head: nn.Module, output: Tensor, microbatch: Rows, autocast: torch.autocast) -> Score:
        share = 1.0 if getattr(self.loss_fn, "reduction", None) == "sum" else microbatch.loss_weight
        denominators = iter(self.denominators)

        def over_the_step(summed: Callable[[], Tensor], _: object) -> Tensor:
            return summed() / (next(denominators) * share)

        output = output.detach().requires_grad_(torch.is_grad_enabled())
        with autocast, _ReplacingClassMeans(over_the_step):
            loss = self.loss_fn(head(output), microbatch.targets.to(output.device)) * share
        return Score(loss.detach(), torch.autograd.grad(loss, output)[0] if output.requires_grad else None)


@torch.no_grad()
def find_denominators(loss_fn: LossFunction, output: Tensor, targets: Tensor) -> list[float]:
    """By a call on a stand-in for the output, as `loss_fn` may reshape the labels or hide its class weights."""
    found = []

    def note(_: object, weights: Callable[[], Tensor]) -> Tensor:
        found.append(float(weights().sum()))
        return output.new_zeros(())

    with _ReplacingClassMeans(note):
        loss_fn(output, targets)
    return found


class _ReplacingClassMeans(TorchFunctionMode):
    """`replacement` is given ways to compute the sum of the losses, and the weights of the labels."""

    def __init__(self, replacement: Callable[[Callable[[], Tensor], Callable[[], Tensor]], Tensor]) -> None:
        super().__init__()
        self._replacement = replacement

    def __torch_function__(self, function: Any, types: Iterable[type], args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if function not in _OVER_CLASSES or options["reduction"] != "mean" or args[1].is_floating_point():
            return function(*args, **options)

        def weights() -> Tensor:
            labels = args[1][args[1] != options["ignore_index"]]
            return torch.ones_like(labels) if options["weight"] is None else options["weight"][labels.long()]

        return self._replacement(lambda: function(*args, **options | {"reduction": "sum"}), weights)
