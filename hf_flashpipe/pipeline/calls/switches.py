"""What a user may turn on and off between a call and its backward, which must run the layers as the call did."""

import contextlib
from collections.abc import Iterator

from torch import nn

from hf_flashpipe.models.weights.peft_private import ADAPTER_SWITCHES

_OF_A_MODULE = ("training", "gradient_checkpointing", *ADAPTER_SWITCHES)


class Switches:
    """Each module's mode and adapters, and which parameters are trained, as they are now."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules = [
            (own, {name: own[name] for name in _OF_A_MODULE if name in own}) for own in map(vars, model.modules())
        ]
        self._trained = [(parameter, parameter.requires_grad) for parameter in model.parameters()]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        present = Switches(self._model)
        self._apply()
        try:
            yield
        finally:
            present._apply()

    def _apply(self) -> None:
        for attributes, switches in self._modules:
            attributes.update(switches)
        for parameter, is_trained in self._trained:
            parameter.requires_grad_(is_trained)
