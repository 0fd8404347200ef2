"""Whatever takes the place of a layer's own forward: the hub's kernels, and over them Liger's."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_flashpipe.models.layer_kernels.hub import use_hub_kernels, wanted_hub_kernels
from hf_flashpipe.models.layer_kernels.liger import liger_parts, use_liger

_HUB, _LIGER = "the hub's {}", "Liger's {}"


@dataclass(frozen=True)
class LayerKernels:
    hub: Mapping[str, Any] = field(default_factory=dict)  # as `kernels` takes them
    liger: tuple[str, ...] = ()
    compiles: bool = False  # whether the layers will be compiled, which not every hub kernel allows

    @classmethod
    def wanted_by(
        cls, model: PreTrainedModel, device: torch.device, liger: Mapping[str, bool] | None, *, compiles: bool
    ) -> Self:
        """`liger` are its options, if it is to be used."""
        parts = () if liger is None else tuple(liger_parts(model, liger))
        return cls(wanted_hub_kernels(model, device), parts, compiles)

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        return vars(model).get("flashpipe_layer_kernels", cls())

    @property
    def names(self) -> list[str]:
        return [*map(_HUB.format, self.hub), *map(_LIGER.format, self.liger)]

    def only(self, names: Collection[str]) -> Self:
        hub = {name: choices for name, choices in self.hub.items() if _HUB.format(name) in names}
        return replace(self, hub=hub, liger=tuple(name for name in self.liger if _LIGER.format(name) in names))

    def apply_to(self, model: PreTrainedModel, device: torch.device) -> None:
        if self.hub or self.of(model).hub or model.use_kernels:
            use_hub_kernels(model, dict(self.hub), device, compiles=self.compiles)
        use_liger(model, self.liger)
        vars(model)["flashpipe_layer_kernels"] = self
