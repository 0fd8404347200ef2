"""Cuts the model that transformers built down to one rank's stages, in place.

Modules of other ranks become placeholders. The model's own forward still runs, so rotary embeddings, windows and
parameter names stay the family's.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.batches import Documents, split_documents
from hf_flashpipe.models.families import EMBEDDING, HEAD, module_names, quadratic_cost
from hf_flashpipe.models.stage import ModelStage
from hf_flashpipe.planner.microbatches import deal_documents
from hf_flashpipe.runtime.cut_model import Dealer, remove_modules
from hf_flashpipe.runtime.ranks import draw_seed, gather_objects
from hf_flashpipe.runtime.runner import Batch


class CutLanguageModel:
    """`stages` gives the modules of each stage that this rank runs, by the stage's number."""

    def __init__(self, model: Any, stages: Mapping[int, Sequence[str]], device: torch.device) -> None:
        self.model, self.device = model, device
        held = {name for modules in stages.values() for name in modules}
        self._shares_embedding = _is_tied(model) and (EMBEDDING in held) != (HEAD in held)
        self._has_dropout = False
        self.stages = {number: ModelStage(model, modules, device, held) for number, modules in stages.items()}
        keep_only(model, held)

    @property
    def tied_parameters(self) -> list[nn.Parameter]:
        return list(self.model.get_submodule(EMBEDDING).parameters()) if self._shares_embedding else []

    def settle(self) -> None:
        drops = self.model.config.attention_dropout > 0 or any(
            isinstance(module, nn.Dropout) and module.p > 0 for module in self.model.modules()
        )
        dtype = self.model.get_input_embeddings().weight.dtype if 0 in self.stages else None
        tied = tuple((parameter.shape, parameter.requires_grad) for parameter in self.tied_parameters)
        all_drops, dtypes, all_tied = zip(*gather_objects((drops, dtype, tied)), strict=True)
        if len(set(all_tied) - {()}) > 1:
            raise FlashPipeError(
                "The tied embedding is frozen or adapted on only one of the first and last stage. Do the same on both."
            )
        self._has_dropout = any(all_drops)
        for stage in self.stages.values():
            stage.activation_dtype = dtypes[0]

    def deal(self, inputs: dict[str, Any], dealer: Dealer) -> Batch:
        """The documents of all pipelines are dealt together, so replicas get equal work whatever their rows."""
        labelled = inputs.pop("num_items_in_batch", None)
        documents = Documents.join(dealer.gather(split_documents(inputs, self.model.config.vocab_size)))
        lengths = documents.lengths
        dealt = deal_documents(lengths, dealer.count(len(lengths), sum(lengths)), quadratic_cost(self.model.config))
        labelled = documents.labelled_tokens if labelled is None else float(labelled)
        return Batch(
            documents.pack(dealt, 1 / (labelled or 1), self.device),
            documents.fingerprint(),
            seed=draw_seed() if self._has_dropout and self.model.training else None,
            tokens=documents.real_tokens,
            looked_up=self._looked_up(documents),
        )

    def _looked_up(self, documents: Documents) -> dict[Tensor, Tensor]:
        embedding = self.model.get_submodule(EMBEDDING)
        if not (self._shares_embedding and isinstance(embedding, nn.Embedding)):
            return {}
        return {embedding.weight: documents.tokens[0].unique().to(self.device)}


def keep_only(model: Any, modules: Collection[str]) -> None:
    # A tied head keeps the idle embedding beside it, so that their weight keeps the checkpoint's name.
    kept = {*modules, EMBEDDING} if HEAD in modules and _is_tied(model) else modules
    layers = model.config.num_hidden_layers
    remove_modules(model, [name for name in module_names(range(layers), layers) if name not in kept])


def _is_tied(model: Any) -> bool:
    return not set(model.get_submodule(EMBEDDING).parameters()).isdisjoint(model.get_submodule(HEAD).parameters())
