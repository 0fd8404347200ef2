"""Runs one chunk of a transformers model, through the model's own forward."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers import PreTrainedModel

from hf_flashpipe.models.batches import Microbatch
from hf_flashpipe.models.boundaries import EMBEDDED, PER_LAYER_EMBEDDED, STREAM, Passed, join, split, widths_at
from hf_flashpipe.models.decoder_run import RUNS_A_CHUNK, DecoderRun
from hf_flashpipe.models.experts.balancing import recording_logits
from hf_flashpipe.models.families import Family, decoder_of, embedding_weight
from hf_flashpipe.models.head import Head, overriding
from hf_flashpipe.models.masks import Lookahead, MaskSpec, describe_tokens
from hf_flashpipe.models.padded_rows import (
    HIDDEN_STATES,
    LAST_HIDDEN_STATE,
    ROUTER_LOGITS,
    PaddedRows,
    recording_inputs,
)
from hf_flashpipe.models.pictures.merging import merge_pictures
from hf_flashpipe.models.pictures.shown import Merge, Shown
from hf_flashpipe.models.placeholders import substituting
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

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_MOST_WIDENING = 10  # by a base layer. An adapter's second product widens far more, and is cheap to repeat


class _Tokens(Protocol):
    """A micro-batch of any kind, or a pass of generation."""

    @property
    def input_ids(self) -> Any: ...

    @property
    def pictures(self) -> Shown | None: ...


class ModelChunk:
    """The part of `model` that is named in `modules`. `held` names those of all the chunks on this rank."""

    def __init__(
        self, model: PreTrainedModel, modules: Sequence[str], device: torch.device, held: Collection[str] = ()
    ) -> None:
        family = Family.of(model)
        self.model, self.modules, self.device, self._family = model, modules, device, family
        self.head = Head(model) if family.head in modules else None
        self.activation_dtype = embedding_weight(model).dtype
        self._decoder: Any = decoder_of(model)
        self._config = model.config.get_text_config()
        self._beside_embedding = family.embedding in (*modules, *held)
        prefixes = tuple(f"{name}." for name in family.submodules(modules))
        self._routers = [(name, place) for name, place in family.routers if f"{name}.".startswith(prefixes)]
        self._pieces = list(filter(None, map(family.layer_of, modules)))
        self._run = DecoderRun(model, modules, held)
        self._is_only_the_head = list(modules) == [family.head]
        # Gemma 3n's looks up some tokens itself, and Gemma 4's replaces some.
        self._embeds_in_the_backbone = family.has_per_layer_inputs and family.backbone != family.decoder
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
        names = (name for name in self.modules if name not in (*self._family.unused_modules, self._family.head))
        return [p for name in self._family.submodules(names) for p in self.model.get_submodule(name).parameters()]

    def head_parameters(self) -> list[nn.Parameter]:
        embedding = set(self.model.get_submodule(self._family.embedding).parameters() if self._beside_embedding else ())
        own = () if self.head is None else self.model.get_submodule(self._family.head).parameters()
        return [parameter for parameter in own if parameter not in embedding]

    def empty_input(self, microbatch: _Tokens) -> Tensor:
        return self._empty(microbatch.input_ids.shape, self._widths_in(microbatch.pictures))

    def empty_output(self, microbatch: _Tokens) -> Tensor:
        return self._empty(microbatch.input_ids.shape, self._widths_out(microbatch.pictures))

    def forward(self, microbatch: Microbatch, activation: Tensor | None, recomputation: Recomputation) -> Tensor:
        if self._is_only_the_head and activation is not None:
            return activation
        spec, pictures = microbatch.mask_spec, microbatch.pictures
        self._running = recomputation
        if self._compiled and self._family.packs:  # else the first layer would build them, and need a graph of its own
            for window in {None, vars(self._config).get("sliding_window")}:
                replace(spec, window=window).mask(True, None, None)
        passed = self._enter(microbatch.input_ids, activation, pictures, microbatch.noise)
        positions = pictures.positions if pictures and pictures.positions is not None else microbatch.position_ids
        with substituting(self.model, {**self._run.substitutes, **microbatch.rotary_tables}):
            if not self._family.packs:
                return self._run_in_rows(microbatch, passed, positions)
            mask = self._with_lookahead(spec, pictures)
            return self._run_decoder(microbatch, microbatch.input_ids, passed, positions, mask, spec.real_keys)

    def export(
        self, rows: PaddedRows, activation: Tensor | None, recomputation: Recomputation
    ) -> tuple[Activation, Exports]:
        """Padding runs too, as the caller may read its hidden states."""
        family, self._running = self._family, recomputation
        begun = [index for index, half in self._pieces if not half and HIDDEN_STATES in rows.extras]
        routers = self._routers if ROUTER_LOGITS in rows.extras else []
        passed = self._enter(rows.input_ids, activation, rows.pictures, rows.noise or None)
        with (
            substituting(self.model, {**self._run.substitutes, **rows.rotary_tables}),
            recording_inputs(self.model, [family.layers[index] for index in begun]) as inputs,
            recording_logits(self.model, routers) as logits,
        ):
            output = self._run_as_given(rows.input_ids, passed, rows.pictures, {"use_cache": False, **rows.arguments})
        exports = {(HIDDEN_STATES, index): tensor for index, tensor in zip(begun, inputs, strict=True)}
        exports |= {(ROUTER_LOGITS, family.routers.index(one)): own for one, own in zip(routers, logits, strict=True)}
        return (output, exports) if self.head is None else ((), exports | {LAST_HIDDEN_STATE: output})

    def infer(
        self, input_ids: Tensor, activation: Tensor | None, pictures: Shown | None = None, **options: Any
    ) -> Tensor:
        """Rows as they are, with the decoder's own keywords."""
        passed = self._enter(input_ids, activation, pictures, noise=None)
        with substituting(self.model, self._run.substitutes):
            return self._run_as_given(input_ids, passed, pictures, options)

    def _widths_in(self, pictures: Shown | None) -> dict[str, int]:
        if self._is_only_the_head:
            return self._widths_out(pictures)
        return widths_at(self.model, self._run.start, with_pictures=bool(pictures and pictures.count))

    def _widths_out(self, pictures: Shown | None) -> dict[str, int]:
        if self._run.is_last:
            return {STREAM: self._run.embedding_width}
        return widths_at(self.model, self._run.stop, with_pictures=bool(pictures and pictures.count))

    def _empty(self, tokens: torch.Size, widths: dict[str, int]) -> Tensor:
        return torch.empty(*tokens, sum(widths.values()), dtype=self.activation_dtype, device=self.device)

    def _enter(
        self, input_ids: Tensor, activation: Tensor | None, pictures: Shown | None, noise: Tensor | float | None
    ) -> Passed:
        if activation is not None:
            return split(activation, self._widths_in(pictures))
        embedded = self._embed(input_ids, noise)
        if pictures and pictures.count:
            return self._merge(input_ids, embedded, pictures.merges)
        if self._embeds_in_the_backbone:
            return self._merge(input_ids, embedded, [Merge(input_ids.numel(), {})])
        if not self._family.has_per_layer_inputs:
            return {EMBEDDED: embedded}
        with AddingRowsInPlace():
            return {EMBEDDED: embedded, PER_LAYER_EMBEDDED: self._decoder.get_per_layer_inputs(input_ids).flatten(2)}

    def _embed(self, input_ids: Tensor, noise: Tensor | float | None) -> Tensor:
        if self._family.sight:  # whose picture token may have no embedding
            input_ids = input_ids.where(input_ids < self._config.vocab_size, 0)
        with AddingRowsInPlace() if torch.is_grad_enabled() else contextlib.nullcontext():
            embedded = self.model.get_submodule(self._family.embedding)(input_ids)
        if torch.is_grad_enabled() and getattr(self._decoder, "gradient_checkpointing", False):
            embedded.requires_grad_()  # or a reentrant checkpoint would give its layer no gradients
        return embedded if noise is None else embedded + torch.empty_like(embedded).uniform_(-1, 1).mul_(noise)

    def _merge(self, input_ids: Tensor, embedded: Tensor, merges: Sequence[Merge]) -> Passed:
        adding_rows = AddingRowsInPlace() if self._family.has_per_layer_inputs else contextlib.nullcontext()
        with overriding(self._decoder, **{RUNS_A_CHUNK: True}), adding_rows:
            return merge_pictures(self.model, input_ids, embedded, merges)

    def _with_lookahead(self, spec: MaskSpec, pictures: Shown | None) -> MaskSpec:
        if pictures is None or pictures.lookahead is None or self._family.sight is None:
            return spec
        return spec.looking_ahead(Lookahead(pictures.lookahead, self._family.sight.both_ways == "windowed"))

    def _run_as_given(
        self, input_ids: Tensor, passed: Passed, pictures: Shown | None, options: dict[str, Any]
    ) -> Tensor:
        if pictures and pictures.positions is not None:
            options = options | {"position_ids": pictures.positions}
        if pictures and pictures.lookahead is not None:
            rows, tokens = input_ids.shape
            spec = describe_tokens(
                rows, tokens, tokens, device=self.device, attention_mask=options.get("attention_mask")
            )
            options = options | {"attention_mask": self._with_lookahead(spec, pictures)}
        return self._leave(self._run(input_ids, passed, **options), pictures)

    def _run_in_rows(self, microbatch: Microbatch, passed: Passed, positions: Tensor) -> Tensor:
        assert microbatch.unpacking is not None
        real_keys, outputs = microbatch.mask_spec.real_keys, []
        for rows in microbatch.unpacking.groups:
            real = rows.filled if real_keys is None else rows.filled & rows.of(real_keys)
            # No real token sees padding on its right. With no mask for it, attention can take the kernels for whole
            # rows, and transformers doesn't wait for the device to learn whether the mask is all ones.
            is_masked = real_keys is not None or self._family.needs_padding_mask
            mask = real.long() if is_masked else MaskSpec.of_whole_rows(len(real), real.shape[1], real.device)
            ids, own = rows.of(microbatch.input_ids), {name: rows.of(tensor) for name, tensor in passed.items()}
            outputs.append(self._run_decoder(microbatch, ids, own, positions[..., 0, rows.tokens], mask, real))
        return microbatch.unpacking.pack(outputs)

    def _run_decoder(
        self, microbatch: Microbatch, ids: Tensor, passed: Passed, positions: Tensor, mask: object, real: Tensor | None
    ) -> Tensor:
        with recording_logits(self.model, self._routers if microbatch.balancing else ()) as router_logits:
            passed = self._run(ids, passed, position_ids=positions, attention_mask=mask, use_cache=False)
        output = self._leave(passed, microbatch.pictures)
        if microbatch.balancing is None:
            return output
        return microbatch.balancing.attach(output, router_logits, torch.ones_like(ids) if real is None else real)

    def _leave(self, passed: Passed, pictures: Shown | None) -> Tensor:
        return passed[STREAM] if self._run.is_last else join(passed, self._widths_out(pictures), self.activation_dtype)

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
