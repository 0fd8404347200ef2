"""Cuts the model that transformers built down to one stage, in place.

Modules of other stages become placeholders. The model's own forward still runs, so rotary embeddings, windows and
parameter names stay the family's.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hf_flashpipe.kernels.loss import chunked_cross_entropy
from hf_flashpipe.models.batches import Microbatch
from hf_flashpipe.models.families import EMBEDDING, HEAD, module_names


class OnAnotherStage(nn.Module):
    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden


def is_on_another_stage(parameter: Tensor) -> bool:
    """Whether a cut removed this parameter from its model."""
    return getattr(parameter, "flashpipe_on_another_stage", False)


class ModelStage:
    """The part of `model` that is named in `modules`."""

    def __init__(self, model: Any, modules: Collection[str], device: torch.device) -> None:
        self.model, self.device = model, device
        self.is_first, self.is_last = EMBEDDING in modules, HEAD in modules
        self.activation_dtype: torch.dtype = model.get_input_embeddings().weight.dtype
        self.autocast_dtype: torch.dtype | None = None
        self.recompute_layers = False

        tied = not set(model.get_submodule(EMBEDDING).parameters()).isdisjoint(model.get_submodule(HEAD).parameters())
        self._shares_embedding = tied and self.is_first != self.is_last
        # A tied head keeps the idle embedding beside it, so that their weight keeps the checkpoint's name.
        kept = {*modules, EMBEDDING} if tied and self.is_last else modules
        layers, whole = model.config.num_hidden_layers, set(model.parameters())
        for name in module_names(range(layers), layers):
            if name not in kept:
                model.set_submodule(name, OnAnotherStage())
        for parameter in whole - set(model.parameters()):
            parameter.flashpipe_on_another_stage = True
        for layer in model.model.layers:
            if not isinstance(layer, OnAnotherStage):
                layer.forward = functools.partial(self._run_layer, layer, layer.forward)

    @property
    def tied_parameters(self) -> list[nn.Parameter]:
        """Those that both the first and the last stage hold, if this is one of two such stages."""
        return list(self.model.get_submodule(EMBEDDING).parameters()) if self._shares_embedding else []

    def empty_activation(self, microbatch: Microbatch) -> Tensor:
        shape = (*microbatch.input_ids.shape, self.model.config.hidden_size)
        return torch.empty(shape, dtype=self.activation_dtype, device=self.device)

    def forward(self, microbatch: Microbatch, activation: Tensor | None) -> Tensor:
        with self._autocast():
            output = self.model.model(
                input_ids=microbatch.input_ids if activation is None else None,
                inputs_embeds=activation,
                position_ids=microbatch.position_ids,
                attention_mask=microbatch.layout,
                use_cache=False,
                return_dict=True,
            ).last_hidden_state
        return output if self.is_last else output.to(self.activation_dtype)

    def loss(self, microbatch: Microbatch, output: Tensor) -> tuple[Tensor, Tensor | None]:
        loss, gradient = chunked_cross_entropy(
            self._logits,
            output.detach()[0, microbatch.labelled],
            microbatch.targets,
            vocabulary=self.model.config.vocab_size,
            weight=microbatch.loss_weight,
        )
        if gradient is None:
            return loss, None
        return loss, torch.zeros_like(output).index_copy_(1, microbatch.labelled, gradient[None])

    def _logits(self, hidden: Tensor) -> Tensor:
        with self._autocast():
            return self.model.get_submodule(HEAD)(hidden)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None)

    def _run_layer(self, layer: Any, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        # transformers' own checkpointing, where the user turned it on, acts in training mode only.
        checkpoints_itself = layer.gradient_checkpointing and layer.training
        if self.recompute_layers and torch.is_grad_enabled() and not checkpoints_itself:
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        return forward(*args, **kwargs)
