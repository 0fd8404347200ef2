"""Runs one stage of a transformers model, through the model's own forward."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from hf_flashpipe.kernels.loss import chunked_cross_entropy
from hf_flashpipe.models.batches import Microbatch
from hf_flashpipe.models.families import EMBEDDING, HEAD, NORM
from hf_flashpipe.runtime.cut_model import OnAnotherStage
from hf_flashpipe.runtime.embedding import AddingRowsInPlace
from hf_flashpipe.runtime.patching import unwrap_forwards
from hf_flashpipe.runtime.recompute import checkpointed, selectively_checkpointed
from hf_flashpipe.runtime.torch_private import allowing_side_effects

_SKIPPED = OnAnotherStage()
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_MOST_WIDENING = 10  # by a base layer. An adapter's second product widens far more, and is cheap to repeat


class ModelStage:
    """The part of `model` that is named in `modules`. `held` names those of all the stages on this rank."""

    def __init__(self, model: Any, modules: Sequence[str], device: torch.device, held: Collection[str] = ()) -> None:
        self.model, self.modules, self.device = model, modules, device
        self.is_first, self.is_last = EMBEDDING in modules, HEAD in modules
        self.activation_dtype: torch.dtype = model.get_input_embeddings().weight.dtype
        self.autocast_dtype: torch.dtype | None = None
        self.recomputed_layers = self.selective_layers = 0
        self._beside_embedding = self.is_first or EMBEDDING in held
        self._other_chunks = [name for name in held if name not in (*modules, EMBEDDING, HEAD)]
        self._forwards: list[Callable[..., Tensor]] = []
        self._selective: list[Callable[..., Tensor]] = []  # the same, under selective recomputation
        self._compiled = False
        for index, name in enumerate(name for name in modules if name not in (EMBEDDING, NORM, HEAD)):
            layer = model.get_submodule(name)
            self._forwards.append(layer.forward)
            self._selective.append(functools.partial(selectively_checkpointed, layer.forward))
            layer.forward = functools.partial(self._run_layer, index, layer)

    def compile_layers(self, **options: Any) -> None:
        """Takes `torch.compile`'s keywords. Layers of one kind share their graphs, for every length."""
        for name in set(self.modules) - {HEAD}:
            unwrap_forwards(self.model.get_submodule(name))  # each wrapped module would need a graph of its own
        if not self._compiled:
            compiler = functools.partial(torch.compile, **{"dynamic": True, **options})
            selectively = allowing_side_effects(compiler(_selectively_traced))
            self._selective = [functools.partial(selectively, forward) for forward in self._forwards]
            self._forwards = list(map(compiler, self._forwards))
        self._compiled = True

    def parameters(self) -> list[nn.Parameter]:
        return [p for name in self.modules if name != HEAD for p in self.model.get_submodule(name).parameters()]

    def loss_parameters(self) -> list[nn.Parameter]:
        if not self.is_last:
            return []
        embedding = set(self.model.get_submodule(EMBEDDING).parameters() if self._beside_embedding else ())
        return [parameter for parameter in self.model.get_submodule(HEAD).parameters() if parameter not in embedding]

    def empty_input(self, microbatch: Microbatch) -> Tensor:
        shape = (*microbatch.input_ids.shape, self.model.config.hidden_size)
        return torch.empty(shape, dtype=self.activation_dtype, device=self.device)

    empty_output = empty_input

    def forward(self, microbatch: Microbatch, activation: Tensor | None) -> Tensor:
        if self._compiled:  # else the first layer would build them, and so need a graph of its own
            for window in {None, getattr(self.model.config, "sliding_window", None)}:
                microbatch.layout.mask(True, window, None, None)
        with self._autocast(), self._without_other_chunks():
            output = self.model.model(
                inputs_embeds=self._embed(microbatch.input_ids) if activation is None else activation,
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
            softcap=getattr(self.model.config, "final_logit_softcapping", None),
        )
        if gradient is None:
            return loss, None
        return loss, torch.zeros_like(output).index_copy_(1, microbatch.labelled, gradient[None])

    def _embed(self, input_ids: Tensor) -> Tensor:
        with AddingRowsInPlace():
            return self.model.get_submodule(EMBEDDING)(input_ids)

    def _logits(self, hidden: Tensor) -> Tensor:
        with self._autocast():
            return self.model.get_submodule(HEAD)(hidden)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None)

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

    def _run_layer(self, index: int, layer: Any, *args: Any, **kwargs: Any) -> Tensor:
        forward = self._forwards[index]
        # transformers' own checkpointing, where the user turned it on, acts in training mode only.
        checkpoints_itself = layer.gradient_checkpointing and layer.training
        if checkpoints_itself or not torch.is_grad_enabled() or index >= self.recomputed_layers + self.selective_layers:
            return forward(*args, **kwargs)
        if index < self.recomputed_layers:
            return checkpointed(forward, *args, **kwargs)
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
