"""Runs one chunk of a transformers model, through the model's own forward."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers import PreTrainedModel

from hf_flashpipe.models.balancing import recording_logits
from hf_flashpipe.models.batches import Microbatch
from hf_flashpipe.models.families import Family, decoder_of, embedding_weight
from hf_flashpipe.models.head import Head, overriding
from hf_flashpipe.models.masks import MaskSpec
from hf_flashpipe.models.padded_rows import (
    HIDDEN_STATES,
    LAST_HIDDEN_STATE,
    ROUTER_LOGITS,
    PaddedRows,
    recording_inputs,
)
from hf_flashpipe.models.placeholders import ChunkEnded, Entrance, Exit, placeholder, placeholders_beside, substituting
from hf_flashpipe.models.slices.recurrence import carry_states
from hf_flashpipe.planner.costs import Recomputation
from hf_flashpipe.runtime.activations import Activation, Exports
from hf_flashpipe.runtime.layers.compiled_linear import route_when_compiled
from hf_flashpipe.runtime.layers.context import running_slice
from hf_flashpipe.runtime.layers.embedding import AddingRowsInPlace
from hf_flashpipe.runtime.layers.linear import WeightGradientRouter
from hf_flashpipe.runtime.layers.patching import unwrap_forwards, wrap_forward
from hf_flashpipe.runtime.layers.recompute import recomputed, selectively_recomputed
from hf_flashpipe.runtime.layers.slow_bfloat16 import needs_widening
from hf_flashpipe.torch_private import allowing_side_effects

RUNS_A_CHUNK = "flashpipe_runs_a_chunk"  # set on the decoder meanwhile

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_MOST_WIDENING = 10  # by a base layer. An adapter's second product widens far more, and is cheap to repeat


class ModelChunk:
    """The part of `model` that is named in `modules`. `held` names those of all the chunks on this rank."""

    def __init__(
        self, model: PreTrainedModel, modules: Sequence[str], device: torch.device, held: Collection[str] = ()
    ) -> None:
        family = Family.of(model)
        self.model, self.modules, self.device, self._family = model, modules, device, family
        self.head = Head(model) if family.head in modules else None
        self.activation_dtype = embedding_weight(model).dtype
        self._decoder = decoder_of(model)
        self._config = model.config.get_text_config()
        self._beside_embedding = family.embedding in (*modules, *held)
        prefixes = tuple(f"{name}." for name in family.submodules(modules))
        self._routers = [(name, place) for name, place in family.routers if f"{name}.".startswith(prefixes)]
        self._pieces = list(filter(None, map(family.layer_of, modules)))
        self._placeholders = self._placeholders_for(held)
        self._entrance = self._open_ends()
        self._layers = [model.get_submodule(family.layers[index]) for index, _ in self._pieces]
        self._forwards: list[Callable[..., Tensor]] = [layer.forward for layer in self._layers]
        self._selective = [functools.partial(selectively_recomputed, forward) for forward in self._forwards]
        self._for_slices = self._forwards
        self._compiled = False
        self._running = Recomputation()  # the family's forward can't hand it to the layers
        for index, layer in enumerate(self._layers):
            wrap_forward(layer, functools.partial(self._run_layer, index))

    def compile_layers(self, router: WeightGradientRouter | None = None, /, **options: Any) -> None:
        """Layers of one kind share their graphs, for every length."""
        for layer in self._layers:
            if not any(map(needs_widening, layer.parameters())):
                unwrap_forwards(layer)  # each wrapped module would need a graph of its own
                if router is not None:
                    route_when_compiled(layer, router)
        if not self._compiled:
            compiler = functools.partial(torch.compile, **{"dynamic": True, **options})
            selectively = allowing_side_effects(compiler(_selectively_traced))
            self._selective = [functools.partial(selectively, forward) for forward in self._forwards]
            # A slice's attention stays outside the graphs.
            self._for_slices = [compiler(forward, fullgraph=False) for forward in self._forwards]
            self._forwards = list(map(compiler, self._forwards))
        self._compiled = True

    def parameters(self) -> list[nn.Parameter]:
        names = (name for name in self.modules if name not in (*self._family.non_text_modules, self._family.head))
        return [p for name in self._family.submodules(names) for p in self.model.get_submodule(name).parameters()]

    def head_parameters(self) -> list[nn.Parameter]:
        embedding = set(self.model.get_submodule(self._family.embedding).parameters() if self._beside_embedding else ())
        own = () if self.head is None else self.model.get_submodule(self._family.head).parameters()
        return [parameter for parameter in own if parameter not in embedding]

    def empty_input(self, microbatch: Microbatch | PaddedRows) -> Tensor:
        shape = (*microbatch.input_ids.shape, self._config.hidden_size)
        return torch.empty(shape, dtype=self.activation_dtype, device=self.device)

    empty_output = empty_input

    def forward(self, microbatch: Microbatch, activation: Tensor | None, recomputation: Recomputation) -> Tensor:
        spec = microbatch.mask_spec
        positions = microbatch.position_ids
        self._running = recomputation
        if self._compiled and self._family.packs:  # else the first layer would build them, and need a graph of its own
            for window in {None, vars(self._config).get("sliding_window")}:
                replace(spec, window=window).mask(True, None, None)
        if activation is None:
            activation = self._embed(microbatch.input_ids, microbatch.noise)
        with substituting(self.model, {**self._placeholders, **microbatch.rotary_tables}):
            if self._family.packs:
                output = self._run_decoder(microbatch, activation, positions, spec, spec.real_keys)
            else:
                output = self._run_in_rows(microbatch, activation)
        return output.to(self.activation_dtype) if self.head is None else output

    def export(
        self, rows: PaddedRows, activation: Tensor | None, recomputation: Recomputation
    ) -> tuple[Activation, Exports]:
        """Padding runs too, as the caller may read its hidden states."""
        family, self._running = self._family, recomputation
        begun = [index for index, half in self._pieces if not half and HIDDEN_STATES in rows.extras]
        routers = self._routers if ROUTER_LOGITS in rows.extras else []
        hidden = self._embed(rows.input_ids, rows.noise or None) if activation is None else activation
        with (
            substituting(self.model, {**self._placeholders, **rows.rotary_tables}),
            recording_inputs(self.model, [family.layers[index] for index in begun]) as inputs,
            recording_logits(self.model, routers) as logits,
        ):
            output = self._call_decoder(hidden, use_cache=False, **rows.arguments)
        exports = {(HIDDEN_STATES, index): tensor for index, tensor in zip(begun, inputs, strict=True)}
        exports |= {(ROUTER_LOGITS, family.routers.index(one)): own for one, own in zip(routers, logits, strict=True)}
        if self.head is None:
            return output.to(self.activation_dtype), exports
        return (), exports | {LAST_HIDDEN_STATE: output}

    def infer(self, input_ids: Tensor, activation: Tensor | None, **options: Any) -> Tensor:
        """Rows as they are, with the decoder's own keywords."""
        hidden = self.model.get_submodule(self._family.embedding)(input_ids) if activation is None else activation
        with substituting(self.model, self._placeholders):
            output = self._call_decoder(hidden, **options)
        return output.to(self.activation_dtype) if self.head is None else output

    def _embed(self, input_ids: Tensor, noise: Tensor | float | None) -> Tensor:
        with AddingRowsInPlace():
            embedded = self.model.get_submodule(self._family.embedding)(input_ids)
        if torch.is_grad_enabled() and getattr(self._decoder, "gradient_checkpointing", False):
            embedded.requires_grad_()  # or a reentrant checkpoint would give its layer no gradients
        return embedded if noise is None else embedded + torch.empty_like(embedded).uniform_(-1, 1).mul_(noise)

    def _placeholders_for(self, held: Collection[str]) -> dict[str, nn.Module]:
        """Of the rank's other chunks. The rest of the model is gone for good."""
        family = self._family
        others = [
            name
            for name in held
            if name not in (*self.modules, *family.non_text_modules, family.embedding, family.head)
        ]
        present = {
            *family.submodules(others),
            *(family.layers[n] for n, _ in filter(None, map(family.layer_of, others))),
        }
        return {name: one for name, one in placeholders_beside(self.model, self.modules).items() if name in present}

    def _open_ends(self) -> Entrance | None:
        """The layers on either side let the activation in and out, past whatever the model does around its loop."""
        layers, entrance = self._family.layers, None
        is_at_the_end = not {*self._family.after, self._family.head}.isdisjoint(self.modules)
        own = [index for index, _ in self._pieces]
        start, stop = (own[0], own[-1] + 1) if own else (len(layers) * is_at_the_end,) * 2
        if start:
            entrance = self._placeholders[layers[start - 1]] = placeholder(self.model, layers[start - 1], Entrance)
        if stop < len(layers):
            self._placeholders[layers[stop]] = placeholder(self.model, layers[stop], Exit)
        return entrance

    def _run_in_rows(self, microbatch: Microbatch, activation: Tensor) -> Tensor:
        assert microbatch.unpacking is not None
        real_keys, positions, outputs = microbatch.mask_spec.real_keys, microbatch.position_ids, []
        for rows in microbatch.unpacking.groups:
            real = rows.filled if real_keys is None else rows.filled & rows.of(real_keys)
            # No real token sees padding on its right. With no mask for it, attention can take the kernels for whole
            # rows, and transformers doesn't wait for the device to learn whether the mask is all ones.
            is_masked = real_keys is not None or self._family.needs_padding_mask
            mask = real.long() if is_masked else MaskSpec.of_whole_rows(len(real), real.shape[1], real.device)
            outputs.append(self._run_decoder(microbatch, rows.of(activation), rows.of(positions), mask, real))
        return microbatch.unpacking.pack(outputs)

    def _run_decoder(
        self, microbatch: Microbatch, hidden: Tensor, positions: Tensor, mask: object, real: Tensor | None
    ) -> Tensor:
        with recording_logits(self.model, self._routers if microbatch.balancing else ()) as router_logits:
            output = self._call_decoder(hidden, position_ids=positions, attention_mask=mask, use_cache=False)
        if microbatch.balancing is None:
            return output
        return microbatch.balancing.attach(output, router_logits, torch.ones_like(positions) if real is None else real)

    def _call_decoder(self, hidden: Tensor, **options: Any) -> Tensor:
        if self._entrance is not None:
            self._entrance.activation = hidden
            hidden = hidden.detach()
        if self._family.routers:  # transformers would record those of other stages too
            options["output_router_logits"] = False
        try:
            with overriding(self._decoder, **{RUNS_A_CHUNK: True}):
                return self._decoder(inputs_embeds=hidden, return_dict=True, **options)[0]
        except ChunkEnded as end:
            return end.args[0]

    def _run_layer(self, index: int, layer: nn.Module, _: object, *args: Any, **kwargs: Any) -> Tensor:
        # transformers' own checkpointing, where the user turned it on, acts in training mode only.
        is_on, is_on_here = (getattr(module, "gradient_checkpointing", False) for module in (self._decoder, layer))
        checkpoints_itself, is_exempt = is_on_here and layer.training, is_on and not is_on_here  # by every_n_layers
        is_slice = running_slice() is not None
        if is_slice and not self._family.packs:
            carry_states(layer)
        forward = (self._for_slices if is_slice else self._forwards)[index]
        if checkpoints_itself or is_exempt or not torch.is_grad_enabled() or index >= sum(self._running):
            return forward(*args, **kwargs)
        if index < self._running.layers:
            return recomputed(forward, *args, **kwargs)
        if is_slice:
            return selectively_recomputed(forward, *args, **kwargs)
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
