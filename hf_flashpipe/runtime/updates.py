"""Who updates which weight. Replicas share them out, so each holds only its part of the optimizer's state.

That is the first stage of ZeRO (Rajbhandari et al., 2020), with whole tensors as the shards.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from hf_flashpipe import trace
from hf_flashpipe.distributed.network import Network
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.runtime.rounding import RoundedUpdates, parameters_of, without_gradients

# Others may couple their parameters, as Prodigy does, or change them outside a step, as schedule-free ones do.
_BY_PARAMETER = ("torch.optim.", "bitsandbytes.optim.", "torchao.optim.", "transformers.optimization")


def treats_parameters_apart(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith(_BY_PARAMETER) and not isinstance(optimizer, torch.optim.LBFGS)


class Updates:
    """Of one model's weights on this rank. Those in bfloat16 are rounded stochastically."""

    def __init__(self, network: Network, *, shards: bool = True) -> None:
        self.names: Mapping[Tensor, str] = {}
        self._network = network
        self._shards = shards and network.replica_count > 1
        self._optimizers: dict[Optimizer, RoundedUpdates] = {}
        self._owners: dict[Tensor, int] = {}  # as replicas
        self._step = contextlib.ExitStack()

    def take_over(self, optimizer: Optimizer) -> None:
        self._optimizers[optimizer] = rounding = RoundedUpdates(optimizer, lambda: self.names)
        if isinstance(optimizer, torch.optim.LBFGS) and rounding.narrow_weights(optimizer):
            raise FlashPipeError(
                "LBFGS runs the model inside its step, so updates of bfloat16 weights can't be rounded stochastically, "
                "and most would be lost. Load the model in float32, and leave flashpipe.dtype out."
            )
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)

    def owners(self) -> Mapping[Tensor, int]:
        """The replica that updates each shared-out weight. The largest go first, each to the one with the least."""
        sharded = list(filter(treats_parameters_apart, self._optimizers if self._shards else ()))
        trained = [p for optimizer in sharded for p in parameters_of(optimizer) if p.requires_grad and p in self.names]
        if new := [parameter for parameter in trained if parameter not in self._owners]:
            loads = [0] * self._network.replica_count
            for parameter in [*self._owners, *sorted(new, key=lambda parameter: -parameter.numel())]:
                owner = self._owners.setdefault(parameter, loads.index(min(loads)))
                loads[owner] += parameter.numel()
                if owner != self._network.replica:
                    for optimizer in sharded:
                        optimizer.state.pop(parameter, None)
        return self._owners

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        owners, rounding = self.owners(), self._optimizers[optimizer]
        rounds = bool(rounding.narrow_weights(optimizer))
        if not (owners or rounds):
            return None
        if closure := (args[1] if len(args) > 1 else kwargs.get("closure")):  # its gradients are needed now
            with torch.enable_grad():
                loss = closure()
        own = self._network.replica
        self._step = contextlib.ExitStack()
        self._step.enter_context(without_gradients(p for p in parameters_of(optimizer) if owners.get(p, own) != own))
        if rounds and treats_parameters_apart(optimizer):
            self._step.enter_context(without_gradients(rounding.apply(optimizer)))
        elif rounds:
            self._step.enter_context(rounding.all_widened(optimizer))
        return ((optimizer,), kwargs | {"closure": lambda: loss}) if closure else None

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._step.close()
        shared, group = [p for p in parameters_of(optimizer) if p in self._owners], self._network.replicas
        if not shared:
            return
        with trace.span("sync", "updated weights"):
            for work in [dist.broadcast(p.data, group=group, group_src=self._owners[p], async_op=True) for p in shared]:
                work.wait()
