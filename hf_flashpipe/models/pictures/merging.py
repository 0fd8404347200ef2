"""Runs the model's own forward as far as its text model, which puts the pictures' features among the embeddings."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_flashpipe.models.boundaries import ADDITIONS, EMBEDDED, PER_LAYER_EMBEDDED, Passed, addition
from hf_flashpipe.models.families import Family, decoder_of
from hf_flashpipe.models.head import overriding
from hf_flashpipe.models.pictures.shown import Merge
from hf_flashpipe.models.placeholders import Embedded, substituting


class _ReachedTheText(Exception):
    """Leaves the backbone's forward with the text model's keywords."""


def merge_pictures(model: PreTrainedModel, input_ids: Tensor, embedded: Tensor, merges: Sequence[Merge]) -> Passed:
    """What the text model would be given. All of it is by token, so the rows may be flattened for it."""
    sizes = [merge.tokens for merge in merges]
    inputs = zip(input_ids.flatten().split(sizes), embedded.flatten(0, 1).split(sizes), merges, strict=True)
    parts = [_run_to_the_text(model, ids[None], values[None], merge) for ids, values, merge in inputs]
    names = dict.fromkeys(name for part in parts for name in part)
    # Text alone gets no additions.
    by_name = {name: [part[name] if name in part else part[EMBEDDED] * 0 for part in parts] for name in names}
    return {name: torch.cat(own, 1).view(*input_ids.shape, -1) for name, own in by_name.items()}


def _run_to_the_text(model: Any, input_ids: Tensor, embedded: Tensor, merge: Merge) -> Passed:
    family, pixels = Family.of(model), merge.arguments
    if merge.repeats_picture:
        input_ids = torch.nn.functional.pad(input_ids, (0, 1), value=model.config.image_token_id)
        embedded = torch.nn.functional.pad(embedded, (0, 0, 0, 1))
    # Given these, it works out no positions and no mask, for which this call has no use.
    positions = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
    mask = input_ids.new_ones(1, 1, 1, 1, dtype=torch.bool)
    stand_in = Embedded(embedding := model.get_submodule(family.embedding), embedded)
    stand_in.table = SimpleNamespace(weight=embedding.weight)  # whose padding row Gemma 4 reads in transformers 5.17
    try:
        with substituting(model, {family.embedding: stand_in}), overriding(decoder_of(model), forward=_stop):
            backbone = model.get_submodule(family.backbone)
            backbone(input_ids=input_ids, position_ids=positions, attention_mask=mask, use_cache=False, **pixels)
    except _ReachedTheText as stop:
        given = stop.args[0]
    passed = {EMBEDDED: given["inputs_embeds"]}
    if given.get("per_layer_inputs") is not None:
        passed[PER_LAYER_EMBEDDED] = given["per_layer_inputs"].flatten(2)
    for layer, features in enumerate(given.get(ADDITIONS) or ()):
        zeros = torch.zeros_like(embedded)
        passed[addition(layer)] = zeros.masked_scatter(given["visual_pos_masks"][..., None], features.to(zeros.dtype))
    return {name: tensor[:, : merge.tokens] for name, tensor in passed.items()}


def _stop(**arguments: Any) -> NoReturn:
    raise _ReachedTheText(arguments)
