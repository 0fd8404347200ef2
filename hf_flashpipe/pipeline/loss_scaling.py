"""fp16's loss scale is one for all stages: if any gradient overflows, all of them skip the update and lower it."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from hf_flashpipe.distributed.ranks import gather_scalars

Overflows = dict[torch.device, Tensor]  # as `GradScaler` keeps them: 1 where a gradient is not finite


def unscale_on_stages(
    unscale: Callable[[Any], Overflows], parameters: Iterable[Tensor], device: torch.device
) -> Overflows:
    """Collective. `unscale` is the scaler's own method, which takes an optimizer. `parameters` are this rank's."""
    found = unscale(SimpleNamespace(param_groups=[{"params": list(parameters)}]))
    own = sum((flag.to(device) for flag in found.values()), torch.zeros((), device=device))
    return {device: gather_scalars(own).max()}
