"""Cuts the model that transformers built down to one rank's chunks, in place.

Modules of other ranks become placeholders. The model's own forward still runs, so rotary embeddings, windows and
parameter names stay the family's.
"""

import inspect
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_flashpipe.distributed.ranks import draw_seed, gather_objects
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.batches import Documents, Microbatch, documents_of
from hf_flashpipe.models.chunk import ModelChunk
from hf_flashpipe.models.experts.balancing import BalancingLoss
from hf_flashpipe.models.families import RANDOMNESS, Family, embedding_weight
from hf_flashpipe.models.objectives.base import RowObjective
from hf_flashpipe.models.objectives.tokens import TokenObjective
from hf_flashpipe.models.padded_rows import PaddedRows
from hf_flashpipe.models.pictures.batch import Pictures
from hf_flashpipe.models.placeholders import keep_only
from hf_flashpipe.models.rotary import RotaryTable, rotaries_that_follow_the_batch
from hf_flashpipe.models.shape import position_limit, shape_of
from hf_flashpipe.models.transformers_private import count_layers_across_stages
from hf_flashpipe.pipeline.notices import say_once
from hf_flashpipe.planner.slices import Chain, require_few_slices
from hf_flashpipe.runtime.batch import Batch
from hf_flashpipe.runtime.cut_model import BatchSplitter


class CutLanguageModel:
    """`chunks` gives the modules of each chunk that this rank runs, by the chunk's number."""

    neftune_noise_alpha = 0.0

    def __init__(self, model: PreTrainedModel, chunks: Mapping[int, Sequence[str]], device: torch.device) -> None:
        self.model = model
        self.device = device
        self.arguments = list(inspect.signature(model.forward).parameters)
        family, held = Family.of(model), {name for modules in chunks.values() for name in modules}
        self._embedding = family.embedding
        self.embedding_width = embedding_weight(model).shape[-1]
        self._slicer = shape_of(model).slicer(on_cpu=device.type == "cpu")
        self._has_dropout = False
        self._config = model.config.get_text_config()
        self._rotaries = rotaries_that_follow_the_batch(model)
        self._position_limit = position_limit(model)
        self._shares_embedding = family.is_tied(model) and (family.embedding in held) != (family.head in held)
        self.chunks = {number: ModelChunk(model, modules, device, held) for number, modules in chunks.items()}
        keep_only(model, held)
        count_layers_across_stages(model, family.layers)

    @property
    def tied_parameters(self) -> list[nn.Parameter]:
        return list(self.model.get_submodule(self._embedding).parameters()) if self._shares_embedding else []

    @property
    def can_sync_rows_sparsely(self) -> bool:
        embedding = self.model.get_submodule(self._embedding)
        return len(self.tied_parameters) == 1 and isinstance(embedding, nn.Embedding)

    @property
    def is_random(self) -> bool:
        """Whether a forward draws random numbers just now."""
        return bool(self._noise_alpha) or (self._has_dropout and self.model.training)

    @property
    def _noise_alpha(self) -> float:
        return self.neftune_noise_alpha * self.model.training

    @property
    def activation_dtype(self) -> torch.dtype:
        return next(iter(self.chunks.values())).activation_dtype

    def sync_model_changes(self) -> None:
        configs = [self._config, *([self.model.config.vision_config] if Family.of(self.model).sight else [])]
        rates = [rate for config in configs for name, rate in vars(config).items() if RANDOMNESS.search(name)]
        rates += [module.p for module in self.model.modules() if isinstance(module, nn.Dropout)]
        drops = any(rates) or Family.of(self.model).is_random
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
        sharing = splitter.sharing
        objective: RowObjective = inputs.pop("objective", None) or TokenObjective(inputs.pop("token_loss", None))
        count, noise_alpha = inputs.pop("num_items_in_batch", None), self._noise_alpha
        balancing = BalancingLoss.asked_of(self.model, inputs)
        [pictures] = (own := documents_of(self.model, inputs)).pictures
        sent = replace(own, pictures=[pictures and pictures.without_pixels()])
        gathered = sharing.gather((sent, None if count is None else float(count), objective.given))
        batches, counts, given = zip(*gathered, strict=True)
        documents = Documents.join(batches)
        documents = replace(documents, pictures=_with_pixels(documents.pictures, pictures, splitter))
        self._require_learned_positions(int(documents.tokens.position_ids.max()) + 1)
        objective.reports |= sharing.gives_own_loss or objective.measures
        objective.start(self.model, documents, given, self.device)
        chains = self._deal(documents, objective.groups(), splitter)
        labels = torch.stack([count.sum() for count in objective.counts().split(documents.batch_rows)]).double()
        divisors = sharing.divisors(labels, counts)
        by_batch = 1 / divisors.where(divisors > 0, 1) / len(batches)
        weights = by_batch[0] if len(by_batch.unique()) == 1 else by_batch[documents.batch_of_row]
        tables = self._rotary_tables(documents.positions)
        microbatches = [
            replace(one, rotary_tables=tables, balancing=balancing, noise=self._noise(noise_alpha, documents, one))
            for one in documents.pack(chains, weights, self.device, in_rows=not Family.of(self.model).packs)
        ]
        first_row = sum(documents.batch_rows[: sharing.index])

        def conclude(loss: Tensor, auxiliary: Tensor | None) -> dict[str, Any]:
            scores = objective.collect(slice(first_row, first_row + own.row_count))
            if sharing.gives_own_loss:
                own_loss = (scores.loss.sum() / divisors[sharing.index]).to(loss)
                own_loss = (
                    own_loss if balancing is None or auxiliary is None else own_loss + balancing.coefficient * auxiliary
                )
                loss = own_loss + (loss - loss.detach()) if loss.requires_grad else own_loss  # with the step's gradient
            return {"loss": loss, "rows": scores}

        def scaled(scales: Sequence[float]) -> Batch:
            by_row = torch.tensor(scales)[documents.batch_of_row]
            again = balancing and balancing.scaled(sum(scales) / len(scales))
            own = [
                replace(one, scales=by_row[list(one.host_rows)].to(self.device), balancing=again)
                for one in microbatches
            ]
            return replace(batch, microbatches=own, auxiliary_loss=again)

        batch = Batch(
            microbatches,
            objective,
            documents.fingerprint(),
            seed=draw_seed() if self.is_random else None,
            tokens=documents.real_tokens,
            looked_up=self._looked_up(documents.tokens.input_ids),
            unused=self._unused(documents.pictures),
            has_a_mean=count is not None or bool(divisors.any()),
            auxiliary_loss=balancing,
            conclude=conclude if objective.reports else None,
            chains=_if_sliced([len(chain.sizes) for chain in chains]),
        )
        return replace(batch, scaled=scaled)

    def split_rows(self, rows: PaddedRows, splitter: BatchSplitter) -> tuple[Batch, list[int]]:
        """For a call of the backbone. Also returns, by micro-batch, which of the step's batches it is from."""
        pictures = rows.batch_pictures
        batches = splitter.sharing.gather(replace(rows, batch_pictures=pictures and pictures.without_pixels()))
        by_batch = _with_pixels([one.batch_pictures for one in batches], pictures, splitter)
        batches = [replace(one, batch_pictures=own) for one, own in zip(batches, by_batch, strict=True)]
        self._require_learned_positions(max(one.positions for one in batches))
        ids = torch.cat([one.input_ids.flatten() for one in batches])
        each = -(-splitter.count(sum(len(one.input_ids) for one in batches), len(ids)) // len(batches))
        slice_tokens = splitter.slice_tokens([one.input_ids.shape[1] for one in batches for _ in one.input_ids])
        microbatches, origins, chains = list[PaddedRows](), list[int](), list[int]()
        for index, one in enumerate(batches):
            own = one.chains(each, self._slices_of(one, slice_tokens), Family.of(self.model), self.device)
            parts = [part for chain in own for part in chain]
            chains += map(len, own)
            tables = self._rotary_tables(one.positions)
            noise = self._noise_alpha / (one.input_ids.shape[1] * self._config.hidden_size) ** 0.5
            microbatches += [replace(part, rotary_tables=tables, noise=noise) for part in parts]
            origins += [index] * len(parts)
        batch = Batch(
            microbatches,
            objective=None,
            fingerprint=zlib.crc32(repr([one.fingerprint() for one in batches]).encode()),
            seed=draw_seed() if self.is_random else None,
            tokens=sum(one.real_tokens for one in batches),
            looked_up=self._looked_up(ids),
            unused=self._unused(by_batch),
            chains=_if_sliced(chains),
        )
        return batch, origins

    def _deal(self, documents: Documents, groups: list[list[int]], splitter: BatchSplitter) -> list[Chain]:
        lengths = documents.lengths
        count, slice_tokens = splitter.count(len(lengths), sum(lengths)), splitter.slice_tokens(lengths)
        return list(map(documents.keeping_pictures_whole, self._slicer.deal(lengths, groups, count, slice_tokens)))

    def _slices_of(self, rows: PaddedRows, slice_tokens: int | None) -> tuple[int, ...]:
        """Their columns."""
        tokens = rows.input_ids.shape[1]
        if not slice_tokens or tokens <= slice_tokens:
            return (tokens,)
        if obstacle := rows.obstacle_to_slices(Family.of(self.model), self._position_limit is not None):
            say_once(f"these rows stay whole, as {obstacle}.")
            return (tokens,)
        require_few_slices(rows.input_ids.numel(), slice_tokens)
        return self._slicer.cut([tokens], slice_tokens)

    def _require_learned_positions(self, positions: int) -> None:
        if self._position_limit is not None and positions > self._position_limit:
            raise FlashPipeError(
                f"A row reaches position {positions:,}, but the model has learned {self._position_limit:,} positions. "
                "Truncate the rows to that."
            )

    def _rotary_tables(self, positions: int) -> dict[str, nn.Module]:
        like = torch.empty(0, dtype=self.activation_dtype, device=self.device)
        return {name: RotaryTable(self.model.get_submodule(name), like, positions) for name in self._rotaries}

    def _noise(self, alpha: float, documents: Documents, microbatch: Microbatch) -> Tensor | None:
        """NEFTune's (Jain et al., 2023), which goes by the padded length of each token's batch."""
        if not alpha:
            return None
        batches = documents.batch_of_row[list(microbatch.host_rows)]
        widths = torch.tensor([width for _, width in documents.shapes])[batches]
        by_document = alpha * (widths * self._config.hidden_size).rsqrt()
        return by_document.repeat_interleave(torch.tensor(microbatch.lengths))[:, None].to(self.device)

    def _looked_up(self, ids: Tensor) -> dict[Tensor, Tensor]:
        if not self.can_sync_rows_sparsely:
            return {}
        rows = ids.long().where(ids < self._config.vocab_size, 0)  # as a picture token beyond the table is looked up
        return {self.tied_parameters[0]: rows.unique().to(self.device)}

    def _unused(self, pictures: Sequence[Pictures | None]) -> list[nn.Parameter]:
        """The tower's weights, in a step that shows no picture."""
        names = () if any(one.spans for one in pictures if one) else Family.of(self.model).picture_modules
        return [parameter for name in names for parameter in self.model.get_submodule(name).parameters()]


def _with_pixels(
    batches: Sequence[Pictures | None], own: Pictures | None, splitter: BatchSplitter
) -> list[Pictures | None]:
    """Collective. Only the first stage gets them."""
    if not any(one.spans for one in batches if one):
        return list(batches)
    pixels = own.pixels if own else None
    sent = pixels.on_host() if pixels and len(batches) > 1 else pixels
    gathered = splitter.sharing.gather_on_first_stage(sent, splitter.network) or [None] * len(batches)
    return [one and replace(one, pixels=theirs) for one, theirs in zip(batches, gathered, strict=True)]


def _if_sliced(chains: Sequence[int]) -> tuple[int, ...]:
    return tuple(chains) if max(chains) > 1 else ()
