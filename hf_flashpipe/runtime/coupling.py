"""Finds out whether an optimizer's update of one weight depends on the others, which a stage doesn't have.

Prodigy and D-Adaptation work out one step size from all weights. No list of names would be complete, so it is tried.
"""

import collections
import copy
import enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hf_flashpipe.distributed.ranks import private_randomness
from hf_flashpipe.runtime.updates import treats_parameters_apart
from hf_flashpipe.torch_private import tree_leaves, without_optimizer_hooks

_STEPS, _SHAPE = 20, (4, 4)


class Coupling(enum.Enum):
    NONE = enum.auto()
    BY_POSITION = enum.auto()  # as in GrokAdamW, where a weight's momentum depends on how many precede it
    BY_GRADIENT = enum.auto()
    UNKNOWN = enum.auto()


def empty_copy(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """An optimizer of the same class and attributes, with these groups, and with no state and no hooks."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(plain_attributes(optimizer), param_groups=groups, state=collections.defaultdict(dict))
    return twin


def plain_attributes(optimizer: Optimizer) -> dict[str, Any]:
    own = without_optimizer_hooks(vars(optimizer))
    left_out = ("param_groups", "state", "step", "train", "eval", "flashpipe_on_stage")
    return {name: value for name, value in own.items() if name not in left_out}


def find_coupling(optimizer: Optimizer, device: torch.device) -> Coupling:
    if treats_parameters_apart(optimizer):
        return Coupling.NONE
    if any(isinstance(leaf, Optimizer | nn.Module | Tensor) for leaf in tree_leaves(plain_attributes(optimizer))):
        return Coupling.UNKNOWN  # a trial would change what it refers to
    try:
        (calm, attributes), (noisy, _), (alone, attributes_alone) = (
            _trial(optimizer, device, noise) for noise in (0.0, 100.0, None)
        )
    except Exception:  # it may need a closure, or a model's own shapes
        return Coupling.UNKNOWN
    if not torch.equal(calm, noisy):
        return Coupling.BY_GRADIENT
    if not torch.equal(calm, alone):
        return Coupling.BY_POSITION
    # It may keep something for each weight outside its `state`, where no stage could share it with the others.
    return Coupling.NONE if attributes == attributes_alone else Coupling.UNKNOWN


def _trial(optimizer: Optimizer, device: torch.device, noise: float | None) -> tuple[Tensor, str]:
    """Step a weight beside another, whose gradient has this much noise, or is absent.

    Returns the weight, and the optimizer's attributes as text.
    """
    other, weight = (nn.Parameter(torch.zeros(_SHAPE, device=device)) for _ in range(2))
    settings: dict[str, Any] = {
        key: {} if key == "state" else value for key, value in optimizer.param_groups[0].items()
    }
    trial: Any = empty_copy(optimizer, [])
    vars(trial).update(copy.deepcopy(plain_attributes(optimizer)))
    trial.param_groups = [copy.deepcopy(settings | {"params": []}) | {"params": [other, weight], "lr": 1.0}]
    with private_randomness(0, device):
        getattr(trial, "train", lambda: None)()
        for step in range(_STEPS):
            weight.grad = torch.linspace(-1, 2 + step % 3, weight.numel(), device=device).view(_SHAPE)
            other.grad = None if noise is None else torch.full_like(other, 1 + noise * (-1) ** step)
            trial.step()
    return weight.detach(), repr(plain_attributes(trial))
