"""Cuts the model that transformers built down to one rank's chunks, in place.

Modules of other ranks become placeholders. The model's own forward still runs, so rotary embeddings, windows and
parameter names stay the family's.
"""

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_flashpipe.distributed.ranks import draw_seed, gather_objects
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.adapters import show_peft_whole_models
from hf_flashpipe.models.batches import Documents, split_documents
from hf_flashpipe.models.chunk import ModelChunk
from hf_flashpipe.models.families import Family, embedding_weight, refuse_own_loss
from hf_flashpipe.models.objective import CrossEntropy, DocumentObjective
from hf_flashpipe.models.shape import shape_of
from hf_flashpipe.models.transformers_private import count_layers_across_stages
from hf_flashpipe.planner.microbatches import balance
from hf_flashpipe.runtime.batch import Batch
from hf_flashpipe.runtime.cut_model import BatchSplitter, remove_modules


class CutLanguageModel:
    """`chunks` gives the modules of each chunk that this rank runs, by the chunk's number."""

    def __init__(self, model: PreTrainedModel, chunks: Mapping[int, Sequence[str]], device: torch.device) -> None:
        self.model, self.device, self.arguments = model, device, list(inspect.signature(model.forward).parameters)
        self.objective: DocumentObjective = CrossEntropy(model.config)
        family, held = Family.of(model.config), {name for modules in chunks.values() for name in modules}
        self._embedding, self._shape, self._has_dropout = family.embedding, shape_of(model.config), False
        self._shares_embedding = family.is_tied(model) and (family.embedding in held) != (family.head in held)
        self.chunks = {number: ModelChunk(model, modules, device, held) for number, modules in chunks.items()}
        keep_only(model, held)
        count_layers_across_stages(model, family.layers)
        show_peft_whole_models()

    @property
    def tied_parameters(self) -> list[nn.Parameter]:
        return list(self.model.get_submodule(self._embedding).parameters()) if self._shares_embedding else []

    def sync_model_changes(self) -> None:
        drops = self.model.config.attention_dropout > 0 or any(
            isinstance(module, nn.Dropout) and module.p > 0 for module in self.model.modules()
        )
        dtype = embedding_weight(self.model).dtype if 0 in self.chunks else None
        tied = tuple((parameter.shape, parameter.requires_grad) for parameter in self.tied_parameters)
        all_drops, dtypes, all_tied = zip(*gather_objects((drops, dtype, tied)), strict=True)
        if len(set(all_tied) - {()}) > 1:
            raise FlashPipeError(
                "The tied embedding is frozen or adapted on only one of the first and last stage. Do the same on both."
            )
        self._has_dropout = any(all_drops)
        for chunk in self.chunks.values():
            chunk.activation_dtype = dtypes[0]

    def split(self, inputs: dict[str, Any], splitter: BatchSplitter) -> Batch:
        """The documents of all pipelines are shared out together, so replicas get equal work whatever their rows."""
        refuse_own_loss(self.model)
        given = inputs.pop("num_items_in_batch", None)
        documents = Documents.join(splitter.gather(split_documents(inputs, self.model.config.vocab_size)))
        groups, lengths = self.objective.groups(documents), documents.lengths
        costs = [sum(self._shape.document_cost(lengths[index]) for index in group) for group in groups]
        shares = balance(costs, min(len(groups), splitter.count(len(lengths), sum(lengths))))
        members = [[index for group in share for index in groups[group]] for share in shares]
        denominator = self.objective.denominator(documents) if given is None else float(given)
        return Batch(
            documents.pack(members, 1 / (denominator or 1), self.device),
            self.objective,
            documents.fingerprint(),
            seed=draw_seed() if self._has_dropout and self.model.training else None,
            tokens=documents.real_tokens,
            looked_up=self._looked_up(documents),
            has_a_mean=given is not None or denominator > 0,
        )

    def _looked_up(self, documents: Documents) -> dict[Tensor, Tensor]:
        embedding = self.model.get_submodule(self._embedding)
        if not (self._shares_embedding and isinstance(embedding, nn.Embedding)):
            return {}
        return {embedding.weight: documents.tokens[0].unique().to(self.device)}


def keep_only(model: PreTrainedModel, modules: Collection[str]) -> None:
    family = Family.of(model.config)
    # A tied head keeps the idle embedding beside it, so that their weight keeps its stored name.
    kept = {*modules, family.embedding} if family.head in modules and family.is_tied(model) else modules
    remove_modules(model, [name for name in family.modules() if name not in kept])
