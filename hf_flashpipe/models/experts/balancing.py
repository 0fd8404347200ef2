"""The loss that keeps a mixture of experts' routers from favouring some experts (Switch Transformer).

It is `experts * sum(load * probability)`, where both are means over all tokens and layers. So it doesn't add up over
micro-batches. But the load has no gradient: once a first pass has found it, the rest does add up.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_flashpipe.distributed.ranks import gather_objects
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import Family
from hf_flashpipe.runtime.layers.recompute import is_recomputing

ARGUMENTS = ("output_router_logits", "router_aux_loss_coef")
# The coefficient again, under a name that the wrapper which TRL puts around a forward doesn't drop.
COEFFICIENT = "balancing_coefficient"
TURN_IT_OFF = "Train without it: set output_router_logits to false, or TRL's router_aux_loss_coef to 0."
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts")


class BalancingLoss:
    """The routers' load-balancing loss for one batch."""

    def __init__(self, coefficient: float, experts_per_token: int, scale: float = 1.0) -> None:
        self.coefficient = coefficient
        self._experts_per_token = experts_per_token
        self._scale = scale  # of its gradient alone
        self.value = torch.zeros(())  # without the coefficient, once it is settled
        self._sums: list[Tensor] = []  # each (3, experts): the tokens routed, their probabilities, and all the tokens
        self._slope: Tensor | None = None  # of the loss, by an expert's probability for one token in one layer

    @classmethod
    def asked_of(cls, model: PreTrainedModel, inputs: dict[str, Any]) -> "BalancingLoss | None":
        """Takes its arguments out of `inputs`."""
        family, config = Family.of(model), model.config.get_text_config()
        given = {name: value for name in ARGUMENTS if (value := inputs.pop(name, None)) is not None}
        is_on, coefficient = (given.get(name, getattr(config, name, 0)) for name in ARGUMENTS)
        coefficient = inputs.pop(COEFFICIENT, coefficient)
        if is_on and family.balancing_fault:
            if not coefficient:
                return None
            raise FlashPipeError(f"The routers' balancing loss can't be exact: {family.balancing_fault}. {TURN_IT_OFF}")
        return cls(coefficient, experts_per_token(config)) if is_on and family.routers else None

    def scaled(self, scale: float) -> "BalancingLoss":
        """For another run of the same batch."""
        return BalancingLoss(self.coefficient, self._experts_per_token, scale)

    def attach(self, output: Tensor, router_logits: Sequence[Tensor], real: Tensor) -> Tensor:
        """Count these tokens. Once settled, make the backward of `output` give their share of the gradient instead."""
        if self._slope is None and is_recomputing():  # they are counted already
            return output
        weights, total = real.flatten().float(), output.new_zeros((), dtype=torch.float32)
        for logits in router_logits:
            probabilities = logits.flatten(end_dim=-2).softmax(-1)
            summed = (probabilities.float() * weights[:, None]).sum(0)
            if self._slope is not None:
                total = total + (summed * self._slope).sum()
                continue
            chosen = probabilities.topk(self._experts_per_token).indices
            routed = torch.zeros_like(probabilities, dtype=torch.float32).scatter_(1, chosen, 1) * weights[:, None]
            self._sums.append(torch.stack([routed.sum(0), summed, weights.sum().expand_as(summed)]).detach())
        return _WithLoss.apply(output, total) if total.requires_grad else output

    def settle(self, device: torch.device) -> Tensor:
        """Collective, after the first pass. Returns what is added to the step's loss."""
        own = [torch.stack(self._sums).sum(0).cpu()] if self._sums else []
        return self.settle_on([sums for held in gather_objects(own) for sums in held], device)

    def settle_on(self, sums: Sequence[Tensor] | None, device: torch.device) -> Tensor:
        """By default, on what was counted here."""
        routed, probabilities, tokens = torch.stack([*(sums or self._sums)]).sum(0).to(device)
        slope = len(routed) * routed / tokens / tokens
        self.value = (slope * probabilities).sum()
        self._slope = self._scale * self.coefficient * slope if self.coefficient else None
        self._sums = []
        return self.coefficient * self.value


class _WithLoss(torch.autograd.Function):
    """A pipeline scales its gradients afterwards, so the loss's own is always 1."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, loss: Tensor) -> Tensor:
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, Tensor]:
        return output_grad, output_grad.new_ones((), dtype=torch.float32)


@contextlib.contextmanager
def recording_logits(model: nn.Module, routers: Sequence[tuple[str, int]]) -> Iterator[list[Tensor]]:
    recorded, wants_gradients = list[Tensor](), torch.is_grad_enabled()

    def record(place: int, _: nn.Module, __: object, results: Any) -> None:
        if torch.is_grad_enabled() == wants_gradients:
            recorded.append(results[place] if isinstance(results, tuple) else results)

    with contextlib.ExitStack() as hooks:
        for name, place in routers:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(functools.partial(record, place)))
        yield recorded
    if len(recorded) != len(routers):
        raise FlashPipeError(
            "The routers' balancing loss needs their logits, which torch.compile and checkpointing with "
            f"use_reentrant=True hide. Leave those out. Or else: {TURN_IT_OFF}"
        )


def experts_per_token(config: PreTrainedConfig) -> int:
    found = next(filter(None, (getattr(config, name, None) for name in _EXPERTS_PER_TOKEN)), 1)
    return found if isinstance(found, int) else max(found)
