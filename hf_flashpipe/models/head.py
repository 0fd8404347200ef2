"""From final hidden states to logits, through the model's own forward, which may scale either."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from hf_flashpipe.models.families import Family

CAP = "final_logit_softcapping"


class _OnlyHidden(BaseModelOutput):
    def __getattr__(self, name: str) -> Any:
        """Each family asks its backbone for other optional results."""
        if name.startswith("_"):
            raise AttributeError(name)
        return None


class Head(nn.Module):
    """Its logits lack the soft cap, which the loss kernel applies in their own memory."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self._model, self._family = [model], Family.of(model)  # in a list, or it would become a child

    def forward(self, hidden: Tensor) -> Tensor:
        [model], uncapped = self._model, {CAP: None} if self._family.caps_logits else {}
        with overriding(model.config.get_text_config(), **uncapped):
            return logits_of(model, self._family, hidden[None]).squeeze(0)


def logits_of(model: Any, family: Family, hidden: Tensor) -> Tensor:
    """`hidden` is (rows, tokens, width)."""
    result = _OnlyHidden(last_hidden_state=hidden)
    with overriding(model.get_submodule(family.backbone), forward=lambda *_, **__: result):
        return type(model).forward(model, inputs_embeds=hidden, return_dict=True).logits


def logit_cap(model: PreTrainedModel) -> float | None:
    return getattr(model.config.get_text_config(), CAP) if Family.of(model).caps_logits else None


@contextlib.contextmanager
def overriding(owner: object, **attributes: object) -> Iterator[None]:
    earlier = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(earlier)
