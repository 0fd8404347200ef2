"""Runs one chunk of a transformers model, through the model's own forward."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers import PreTrainedModel

from hf_flashpipe.layers.embedding import AddingRowsInPlace
from hf_flashpipe.layers.patching import unwrap_forwards, wrap_forward
from hf_flashpipe.layers.recompute import recomputed, selectively_recomputed
from hf_flashpipe.layers.slow_bfloat16 import needs_widening
from hf_flashpipe.models.batches import Microbatch
from hf_flashpipe.models.families import Family, embedding_weight
from hf_flashpipe.planner.costs import Recomputation
from hf_flashpipe.runtime.cut_model import OnAnotherStage
from hf_flashpipe.torch_private import allowing_side_effects

_SKIPPED = OnAnotherStage()
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_MOST_WIDENING = 10  # by a base layer. An adapter's second product widens far more, and is cheap to repeat


class ModelChunk:
    """The part of `model` that is named in `modules`. `held` names those of all the chunks on this rank."""

    def __init__(
        self, model: PreTrainedModel, modules: Sequence[str], device: torch.device, held: Collection[str] = ()
    ) -> None:
        family = Family.of(model.config)
        self.model, self.modules, self.device, self._family = model, modules, device, family
        self.activation_dtype = embedding_weight(model).dtype
        self._beside_embedding = family.embedding in (*modules, *held)
        self._other_chunks = [name for name in held if name not in (*modules, family.embedding, family.head)]
        self._layers = [model.get_submodule(name) for name in modules if name in family.layers]
        self._forwards: list[Callable[..., Tensor]] = [layer.forward for layer in self._layers]
        self._selective = [functools.partial(selectively_recomputed, forward) for forward in self._forwards]
        self._compiled = False
        self._running = Recomputation()  # the family's forward can't hand it to the layers
        for index, layer in enumerate(self._layers):
            wrap_forward(layer, functools.partial(self._run_layer, index))

    @property
    def head(self) -> nn.Module | None:
        return self.model.get_submodule(self._family.head) if self._family.head in self.modules else None

    def compile_layers(self, **options: Any) -> None:
        """Layers of one kind share their graphs, for every length."""
        for layer in self._layers:
            if not any(map(needs_widening, layer.parameters())):
                unwrap_forwards(layer)  # each wrapped module would need a graph of its own
        if not self._compiled:
            compiler = functools.partial(torch.compile, **{"dynamic": True, **options})
            selectively = allowing_side_effects(compiler(_selectively_traced))
            self._selective = [functools.partial(selectively, forward) for forward in self._forwards]
            self._forwards = list(map(compiler, self._forwards))
        self._compiled = True

    def parameters(self) -> list[nn.Parameter]:
        modules = (self.model.get_submodule(name) for name in self.modules if name != self._family.head)
        return [parameter for module in modules for parameter in module.parameters()]

    def head_parameters(self) -> list[nn.Parameter]:
        embedding = set(self.model.get_submodule(self._family.embedding).parameters() if self._beside_embedding else ())
        return [] if self.head is None else [p for p in self.head.parameters() if p not in embedding]

    def empty_input(self, microbatch: Microbatch) -> Tensor:
        shape = (*microbatch.input_ids.shape, self.model.config.hidden_size)
        return torch.empty(shape, dtype=self.activation_dtype, device=self.device)

    empty_output = empty_input

    def forward(self, microbatch: Microbatch, activation: Tensor | None, recomputation: Recomputation) -> Tensor:
        if self._compiled:  # else the first layer would build them, and so need a graph of its own
            for window in {None, getattr(self.model.config, "sliding_window", None)}:
                microbatch.mask_spec.mask(True, window, None, None)
        if activation is None:
            with AddingRowsInPlace():
                activation = self.model.get_submodule(self._family.embedding)(microbatch.input_ids)
        self._running = recomputation
        with self._without_other_chunks():
            output = self.model.base_model(
                inputs_embeds=activation,
                position_ids=microbatch.position_ids,
                attention_mask=microbatch.mask_spec,
                use_cache=False,
                return_dict=True,
            ).last_hidden_state
        return output.to(self.activation_dtype) if self.head is None else output

    @contextlib.contextmanager
    def _without_other_chunks(self) -> Iterator[None]:
        others = {name: self.model.get_submodule(name) for name in self._other_chunks}
        for name in others:
            self.model.set_submodule(name, _SKIPPED)
        try:
            yield
        finally:
            for name, module in others.items():
                self.model.set_submodule(name, module)

    def _run_layer(self, index: int, layer: nn.Module, _: object, *args: Any, **kwargs: Any) -> Tensor:
        # transformers' own checkpointing, where the user turned it on, acts in training mode only.
        checkpoints_itself = layer.gradient_checkpointing and layer.training
        is_exempt = self.model.base_model.gradient_checkpointing and not layer.gradient_checkpointing  # every_n_layers
        if checkpoints_itself or is_exempt or not torch.is_grad_enabled() or index >= sum(self._running):
            return self._forwards[index](*args, **kwargs)
        if index < self._running.layers:
            return recomputed(self._forwards[index], *args, **kwargs)
        return self._selective[index](*args, **kwargs)


def _keep_if_costly(_: object, operator: object, *args: Any, **__: Any) -> bool:
    if operator in _PRODUCTS:
        depth, width = args[-1].shape
        return bool(width <= _MOST_WIDENING * depth)
    return operator is torch.ops.flashpipe.attention.default


_keeping_the_costly = functools.partial(create_selective_checkpoint_contexts, _keep_if_costly)


def _selectively_traced(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """The compiler follows torch's own selective checkpoint, and leaves none of its cost in the graph."""
    return checkpoint(forward, *args, use_reentrant=False, context_fn=_keeping_the_costly, **kwargs)
