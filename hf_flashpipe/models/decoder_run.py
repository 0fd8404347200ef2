"""Runs the text model's own forward over one chunk's layers: what passes is let in before them, and taken out after."""

import contextlib
import functools
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_flashpipe.models import boundaries
from hf_flashpipe.models.boundaries import EMBEDDED, PER_LAYER_EMBEDDED, STREAM, Passed
from hf_flashpipe.models.caches import find_cache
from hf_flashpipe.models.families import Family, decoder_of
from hf_flashpipe.models.head import overriding
from hf_flashpipe.models.placeholders import ChunkEnded, Embedded, Entrance, Exit, placeholder, placeholders_beside

RUNS_A_CHUNK = "flashpipe_runs_a_chunk"  # set on the decoder meanwhile


class DecoderRun:
    """Its arguments are `ModelChunk`'s. It must be called with its `substitutes` in place."""

    def __init__(self, model: PreTrainedModel, modules: Sequence[str], held: Collection[str]) -> None:
        self._model = model
        self._family = family = Family.of(model)
        self._decoder: Any = decoder_of(model)
        embedding: Any = model.get_submodule(family.embedding)  # or an adapter around it
        self._embedded = Embedded(embedding)
        self.embedding_width: int = embedding.weight.shape[-1]
        self.is_last = not {*family.after, family.head}.isdisjoint(modules)
        pieces = list(filter(None, map(family.layer_of, modules)))
        self._layers = range(pieces[0][0], pieces[-1][0] + 1) if pieces else range(0)
        if self.is_last and not pieces:
            self._layers = range(len(family.layers), len(family.layers))
        self.start = self._layers.start + bool(pieces and pieces[0][1] == 1) / 2
        self.stop = self._layers.stop - bool(pieces and pieces[-1][1] == 0) / 2
        self.substitutes = _placeholders_of_others(model, modules, held) | {family.embedding: self._embedded}
        self._entrance = self._open_ends()

    def __call__(self, input_ids: Tensor, passed: Passed, **options: Any) -> Passed:
        """`options` are the decoder's keywords. From the last chunk, the stream is the final hidden state."""
        passed, stream = dict(passed), self._family.stream
        if self._entrance is not None:
            self._entrance.activation = stream.unfolded(passed[STREAM])
            self._entrance.shared_keys = functools.partial(self._shared_keys_in, passed, options)
            self._embedded.values = passed[STREAM].new_zeros(*input_ids.shape, self.embedding_width)
        elif EMBEDDED in passed:
            self._embedded.values = passed[EMBEDDED]
        else:  # the first layer by itself, in a profile
            self._embedded.values = passed[STREAM][..., : self.embedding_width]
        if self._family.routers:  # transformers would record those of other stages too
            options["output_router_logits"] = False
        try:
            with overriding(self._decoder, **{RUNS_A_CHUNK: True}), self._with_per_layer_inputs(passed):
                output = self._decoder(input_ids=input_ids, return_dict=True, **options, **self._additions(passed))
            return passed | {STREAM: output[0]}
        except ChunkEnded as end:
            hidden, arguments = end.args
            return passed | {STREAM: stream.folded(hidden)} | self._shared_keys_out(arguments, input_ids.shape[1])
        finally:
            self._embedded.values = None

    def _open_ends(self) -> Entrance | None:
        """The layers on either side let the stream in and out, past whatever the model does around its loop."""
        names, start, stop, entrance = self._family.layers, self._layers.start, self._layers.stop, None
        if start:
            entrance = self.substitutes[names[start - 1]] = placeholder(self._model, names[start - 1], Entrance)
        if stop < len(names):
            self.substitutes[names[stop]] = placeholder(self._model, names[stop], Exit)
        elif not (self.is_last or self._family.passes_only_a_stream):  # the last layer by itself, in a profile
            self._model.get_submodule(names[-1]).register_forward_hook(_end_chunk, with_kwargs=True)
        return entrance

    def _with_per_layer_inputs(self, passed: Passed) -> contextlib.AbstractContextManager[None]:
        """The first chunk projects them for all layers, and notes them in `passed`. The others are given theirs."""
        if not self._family.has_per_layer_inputs:
            return contextlib.nullcontext()
        names = list(map(boundaries.own_input, range(len(self._family.layers))))
        stock, embedded = self._decoder.project_per_layer_inputs, passed.get(PER_LAYER_EMBEDDED)

        def project(inputs_embeds: Tensor, _: object) -> Tensor:
            if embedded is None:
                zeros = inputs_embeds.new_zeros(
                    *inputs_embeds.shape[:2], self._decoder.config.hidden_size_per_layer_input
                )
                return torch.stack([passed.get(name, zeros) for name in names], 2)
            inputs = stock(inputs_embeds, embedded.unflatten(2, (len(names), -1)))
            passed.update(zip(names, inputs.unbind(2), strict=True))
            return inputs

        return overriding(self._decoder, get_per_layer_inputs=lambda *_: None, project_per_layer_inputs=project)

    def _additions(self, passed: Passed) -> dict[str, Any]:
        """The decoder's loop adds each after its layer. That counts only in the chunk that ends the layer."""
        own = {
            n: passed[name] for n in self._layers if n + 1 <= self.stop and (name := boundaries.addition(n)) in passed
        }
        if not own:
            return {}
        like = own[max(own)]
        features = [own.get(layer, like.new_zeros(())) for layer in range(max(own) + 1)]
        # They are zero for text, so all rows are chosen. A mask in this place would make the host wait.
        return {boundaries.ADDITIONS: features, "visual_pos_masks": torch.arange(len(like), device=like.device)}

    def _shared_keys_in(self, passed: Passed, options: dict[str, Any]) -> dict[object, tuple[Tensor, ...]]:
        """Only the new tokens' keys travel. In generation, this chunk's cache has the earlier ones."""
        found, cache = dict[object, tuple[Tensor, ...]](), find_cache(options)[1]
        for layer, name in self._family.shared_keys:
            if (parts := boundaries.keys_and_values(layer))[0] in passed:
                heads = boundaries.key_heads(self._model, layer)
                keys, values = (passed[part].unflatten(2, heads).transpose(1, 2) for part in parts)
                found[name] = (keys, values) if cache is None else cache.update(keys, values, layer)
        return found

    def _shared_keys_out(self, arguments: dict[str, Any], tokens: int) -> Passed:
        return {
            part: tensor[:, :, -tokens:].transpose(1, 2).flatten(2)
            for layer, name in self._family.shared_keys
            if layer in self._layers
            for part, tensor in zip(
                boundaries.keys_and_values(layer), arguments[boundaries.SHARED_KEYS][name], strict=True
            )
        }


def _end_chunk(_: nn.Module, __: object, keywords: dict[str, Any], output: Any) -> NoReturn:
    raise ChunkEnded(output[0] if isinstance(output, tuple) else output, keywords)


def _placeholders_of_others(
    model: PreTrainedModel, modules: Sequence[str], held: Collection[str]
) -> dict[str, nn.Module]:
    """Of the rank's other chunks. The rest of the model is gone for good."""
    family = Family.of(model)
    others = [name for name in held if name not in (*modules, *family.non_text_modules, family.embedding, family.head)]
    present = {*family.submodules(others), *(family.layers[n] for n, _ in filter(None, map(family.layer_of, others)))}
    return {name: one for name, one in placeholders_beside(model, modules).items() if name in present}
