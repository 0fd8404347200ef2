"""The losses of DPO (Rafailov et al., 2023) with its variants, and of KTO (Ethayarajh et al., 2024), by TRL's names."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import logsigmoid

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.validation import Amount, Rate, Record, must_be, one_of


@dataclass(frozen=True)
class _Pairs:
    """Each tensor is (pairs, 2), with the chosen answer first."""

    settings: "DPO"
    log_probs: Tensor
    log_ratios: Tensor  # to the reference model's
    tokens: Tensor
    mean_chosen_tokens: Tensor  # (pairs,), over the whole batch

    @property
    def rewards(self) -> Tensor:
        return self.settings.beta * self.log_ratios

    @property
    def margin(self) -> Tensor:
        return self.rewards[:, 0] - self.rewards[:, 1]

    @property
    def gap_per_token(self) -> Tensor:
        return -(self.log_ratios / self.tokens.clamp(min=1)).diff()[:, 0]


def _robust(pairs: _Pairs) -> Tensor:
    flipped = pairs.settings.label_smoothing
    return (flipped * logsigmoid(-pairs.margin) - (1 - flipped) * logsigmoid(pairs.margin)) / (1 - 2 * flipped)


def _exo(pairs: _Pairs) -> Tensor:
    """The divergence of the model's preference from the smoothed label."""
    sides = (pairs.margin, 1 - pairs.settings.label_smoothing), (-pairs.margin, pairs.settings.label_smoothing)
    return torch.stack([margin.sigmoid() * (logsigmoid(margin) - math.log(share)) for margin, share in sides]).sum(0)


def _discopop(pairs: _Pairs) -> Tensor:
    blend = (pairs.margin / pairs.settings.discopop_tau).sigmoid()
    return torch.lerp(-logsigmoid(pairs.margin), (-pairs.margin).exp(), blend)


_PAIR_LOSSES: dict[str, Callable[[_Pairs], Tensor]] = {
    "sigmoid": lambda p: -logsigmoid(p.margin),
    "sigmoid_norm": lambda p: -logsigmoid(p.settings.beta * p.gap_per_token),
    "hinge": lambda p: (1 - p.margin).relu(),
    "ipo": lambda p: (p.gap_per_token - 0.5 / p.settings.beta).square(),
    "robust": _robust,
    "exo_pair": _exo,
    "nca_pair": lambda p: -logsigmoid(p.rewards[:, 0]) - logsigmoid(-p.rewards).mean(1),
    "bco_pair": lambda p: -logsigmoid(p.rewards[:, 0]) - logsigmoid(-p.rewards[:, 1]),
    "sppo_hard": lambda p: ((p.rewards[:, 0] - 0.5).square() + (p.rewards[:, 1] + 0.5).square()) / p.settings.beta**2,
    "apo_zero": lambda p: (-p.rewards[:, 0]).sigmoid() + p.rewards[:, 1].sigmoid(),
    "apo_down": lambda p: p.rewards[:, 0].sigmoid() + (-p.margin).sigmoid(),
    "discopop": _discopop,
    "sft": lambda p: -p.log_probs[:, 0] / p.mean_chosen_tokens,
}
DPO_LOSSES = tuple(_PAIR_LOSSES)


@dataclass(frozen=True)
class DPO(Record):
    """The fields are `DPOConfig`'s."""

    beta: Rate = 0.1
    loss_type: Sequence[Annotated[str, one_of(*DPO_LOSSES)]] = ("sigmoid",)
    loss_weights: Sequence[Amount] | None = None
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5), must_be("a number from 0 to below 0.5")] = 0.0
    discopop_tau: Rate = 0.05

    def __post_init__(self) -> None:
        if not self.loss_type or len(self.loss_weights or self.loss_type) != len(self.loss_type):
            raise FlashPipeError("loss_type must name at least one loss, and loss_weights give a weight for each.")
        if "exo_pair" in self.loss_type and not self.label_smoothing:
            raise FlashPipeError("label_smoothing is 0, but exo_pair needs some, such as 0.001.")

    @staticmethod
    def data(reference: Tensor, tokens: Tensor) -> Tensor:
        """For a `SequenceObjective`. Both are by row: all chosen answers, then all rejected ones."""
        reference, tokens = reference.view(2, -1), tokens.view(2, -1).float()
        return torch.stack([reference, tokens, tokens[0].mean().clamp(min=1 / len(tokens[0])).expand_as(tokens)], -1)

    def __call__(self, log_probs: Tensor, data: Tensor) -> Tensor:
        reference, tokens, mean_chosen_tokens = data.unbind(-1)
        pairs = _Pairs(self, log_probs, log_probs - reference, tokens, mean_chosen_tokens[:, 0])
        weights = self.loss_weights or [1.0] * len(self.loss_type)
        return torch.stack(
            [w * _PAIR_LOSSES[name](pairs) for name, w in zip(self.loss_type, weights, strict=True)]
        ).sum(0)


@dataclass(frozen=True)
class KTO(Record):
    """The fields are `KTOConfig`'s."""

    beta: Rate = 0.1
    desirable_weight: Amount = 1.0
    undesirable_weight: Amount = 1.0

    @staticmethod
    def data(reference: Tensor, desirable: Tensor, divergence: Tensor) -> Tensor:
        """For a `SequenceObjective`. `divergence` is the batch's estimate of that from the reference model."""
        return torch.stack([reference + divergence, desirable.float()], -1)[None]

    def __call__(self, log_probs: Tensor, data: Tensor) -> Tensor:
        gain, desirable = self.beta * (log_probs[:, 0] - data[:, 0, 0]), data[:, 0, 1] > 0
        return torch.where(
            desirable, self.desirable_weight * (-gain).sigmoid(), self.undesirable_weight * gain.sigmoid()
        )
