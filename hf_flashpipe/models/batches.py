"""From an ordinary padded batch to micro-batches of documents, or of slices of them."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.experts.balancing import BalancingLoss
from hf_flashpipe.models.masks import MaskSpec, find_documents
from hf_flashpipe.models.pictures.batch import Pictures, Span, picture_token
from hf_flashpipe.models.pictures.shown import Piece, Shown, keeping_pictures_whole
from hf_flashpipe.models.slices.places import Slice, cut_rows
from hf_flashpipe.models.unpacking import Unpacking
from hf_flashpipe.planner.slices import Chain

NO_LABEL = -100

_PER_TOKEN = ("input_ids", "labels", "shift_labels", "attention_mask", "position_ids")
_IMPLIED = ("cu_seq_lens_k", "max_length_q", "max_length_k")  # by cu_seq_lens_q


@dataclass(frozen=True)
class Microbatch:
    """Documents end to end in one row. In a slice, the first and the last may be only parts of theirs."""

    input_ids: Tensor  # (1, tokens)
    position_ids: Tensor  # (1, tokens)
    mask_spec: MaskSpec
    labelled: Tensor  # the tokens that have a target
    targets: Tensor
    columns: Tensor  # (tokens,): where each stood in its row
    # These four are by document.
    lengths: Sequence[int]
    rows: Tensor
    label_counts: Tensor
    weights: Tensor  # one over what its loss is divided by
    # Two of them again, on the host, which then need not wait for the device.
    host_rows: Sequence[int]
    host_label_counts: Sequence[int]
    unpacking: Unpacking | None = None  # for a model that needs a row for each document
    slice: Slice | None = None
    chain_rows: Tensor | None = None  # in a slice: `rows`, for all the documents of its chain
    pictures: Shown | None = None
    # What depends on the whole batch.
    rotary_tables: Mapping[str, nn.Module] = field(default_factory=dict)  # by the module that each stands for
    balancing: BalancingLoss | None = None
    noise: Tensor | None = None  # (tokens, 1): the most that is added to each value of the embeddings
    scales: Tensor | None = None  # by document: what the caller is expected to multiply its loss by

    @property
    def gradient_weights(self) -> Tensor:
        return self.weights if self.scales is None else self.weights * self.scales

    def for_each_label(self, by_document: Tensor) -> Tensor:
        assert self.mask_spec.documents is not None
        return by_document.index_select(0, self.mask_spec.documents[0, self.labelled])

    def sum_labels(self, by_label: Tensor) -> Tensor:
        """By document, and in a fixed order, which `index_add` doesn't keep on a GPU."""
        return torch.segment_reduce(by_label, "sum", lengths=self.label_counts, unsafe=True, initial=0)


class Tokens(NamedTuple):
    """A batch's columns. Each has one value for each token."""

    input_ids: Tensor
    position_ids: Tensor
    targets: Tensor  # the labels, already shifted
    is_real: Tensor  # 0 for padding inside a document
    columns: Tensor  # where the token stood in its row

    @classmethod
    def join(cls, parts: Sequence["Tokens"]) -> "Tokens":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def split(self, lengths: list[int]) -> list["Tokens"]:
        return [Tokens(*part) for part in zip(*(column.split(lengths) for column in self), strict=True)]

    def to(self, device: torch.device) -> "Tokens":
        """Copy all the columns in one transfer."""
        return Tokens(*torch.stack(self).to(device))

    @property
    def is_labelled(self) -> Tensor:
        return self.targets != NO_LABEL


@dataclass(frozen=True)
class Documents:
    """A batch on the host, flattened, with the padding around each document dropped."""

    tokens: Tokens
    lengths: list[int]
    positions: int  # one more than the last, padding included
    rows: list[int]  # of each document
    shapes: list[tuple[int, int]]  # of the batches that it was joined from
    pictures: list[Pictures | None]  # by batch

    @property
    def batch_rows(self) -> list[int]:
        return [rows for rows, _ in self.shapes]

    @property
    def row_count(self) -> int:
        return sum(self.batch_rows)

    @property
    def batch_of_row(self) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.batch_rows))

    @functools.cached_property
    def labels_by_row(self) -> Tensor:
        rows = torch.tensor(self.rows).repeat_interleave(torch.tensor(self.lengths))
        return rows[self.tokens.is_labelled].bincount(minlength=self.row_count)

    @property
    def labelled_tokens(self) -> int:
        return int(self.tokens.is_labelled.sum())

    @property
    def real_tokens(self) -> int:
        return int(self.tokens.is_real.sum())

    @classmethod
    def join(cls, batches: Sequence["Documents"]) -> "Documents":
        starts = itertools.accumulate((batch.row_count for batch in batches), initial=0)
        return cls(
            Tokens.join([batch.tokens for batch in batches]),
            [length for batch in batches for length in batch.lengths],
            max(batch.positions for batch in batches),
            [start + row for batch, start in zip(batches, starts, strict=False) for row in batch.rows],
            [shape for batch in batches for shape in batch.shapes],
            [pictures for batch in batches for pictures in batch.pictures],
        )

    def fingerprint(self) -> int:
        tokens = self.tokens
        values = torch.stack([tokens.input_ids, tokens.position_ids, tokens.targets, tokens.is_real])
        return zlib.crc32(values.numpy().tobytes(), zlib.crc32(repr(self.lengths).encode()))

    def keeping_pictures_whole(self, chain: Chain) -> Chain:
        if len(chain.sizes) == 1 or not any(self.pictures):
            return chain
        documents = self.tokens.split(self.lengths)
        pieces = [self._piece(documents[index], self.rows[index]) for index in chain.documents]
        return chain._replace(sizes=keeping_pictures_whole(chain.sizes, pieces))

    def pack(
        self, chains: Sequence[Chain], weights: Tensor | float, device: torch.device, *, in_rows: bool = False
    ) -> list[Microbatch]:
        """`weights` are by row, or one for all."""
        documents, rows = self.tokens.split(self.lengths), torch.tensor(self.rows)
        by_row = torch.as_tensor(weights).float()

        def pack(own: list[Tokens], rows: Tensor) -> Microbatch:
            microbatch = _pack(own, rows, by_row, device, in_rows)
            if not any(self.pictures):
                return microbatch
            pieces, positions = list(map(self._piece, own, rows.tolist())), Tokens.join(own).position_ids
            return replace(microbatch, pictures=Shown.of(pieces, positions[None], device))

        microbatches = []
        for members, sizes in chains:
            own = [documents[index] for index in members]
            if len(sizes) == 1:
                microbatches.append(pack(own, rows[members]))
            else:
                microbatches += _pack_slices(pack, own, rows[members], sizes, device)
        return microbatches

    def _piece(self, tokens: Tokens, row: int) -> Piece:
        """Of a document, or of a part of one."""
        batch = int(self.batch_of_row[row])
        columns = Span(row - sum(self.batch_rows[:batch]), int(tokens.columns[0]), int(tokens.columns[-1]) + 1)
        return Piece(self.pictures[batch], columns)


def _pack_slices(
    pack: Callable[[list[Tokens], Tensor], Microbatch],
    documents: list[Tokens],
    rows: Tensor,
    sizes: Sequence[int],
    device: torch.device,
) -> Iterator[Microbatch]:
    tokens, chain_rows = Tokens.join(documents), rows.to(device)
    numbers = torch.repeat_interleave(torch.tensor([len(document.input_ids) for document in documents]))
    places = cut_rows(numbers[None], tokens.is_real.bool()[None], sizes, device)
    for place, own in zip(places, tokens.split(list(sizes)), strict=True):
        present, lengths = numbers[place.start : place.stop].unique_consecutive(return_counts=True)
        yield replace(pack(own.split(lengths.tolist()), rows[present]), slice=place, chain_rows=chain_rows)


def _pack(documents: list[Tokens], rows: Tensor, weights: Tensor, device: torch.device, in_rows: bool) -> Microbatch:
    tokens = Tokens.join(documents)
    labelled = tokens.is_labelled.nonzero()[:, 0].to(device)
    lengths = [len(document.input_ids) for document in documents]
    numbers = torch.repeat_interleave(torch.tensor(lengths))
    has_holes = not tokens.is_real.all()
    placed = tokens.to(device)
    mask_spec = MaskSpec(
        query_positions=torch.arange(len(numbers), device=device)[None],
        keys=len(numbers),
        real_keys=placed.is_real.bool()[None] if has_holes else None,
        documents=numbers.to(device)[None],
        lengths=None if has_holes else lengths,
    )
    label_counts = numbers[tokens.is_labelled].bincount(minlength=len(lengths))
    return Microbatch(
        input_ids=placed.input_ids[None],
        position_ids=placed.position_ids[None],
        mask_spec=mask_spec,
        labelled=labelled,
        targets=placed.targets[labelled],
        columns=placed.columns,
        lengths=lengths,
        rows=rows.to(device),
        label_counts=label_counts.to(device),
        weights=(weights[rows] if weights.ndim else weights).to(device).expand(len(rows)),
        host_rows=rows.tolist(),
        host_label_counts=label_counts.tolist(),
        unpacking=Unpacking.of(lengths, device) if in_rows else None,
    )


def documents_of(model: PreTrainedModel, inputs: Mapping[str, Any]) -> Documents:
    """`inputs` are the keywords of a call of the model, pictures included."""
    batch = dict(inputs)
    pictures = Pictures.take_from(model, batch)
    documents = split_documents(batch, model.config.get_text_config().vocab_size, picture_token(model))
    return replace(documents, pictures=[pictures])


def split_documents(batch: dict[str, Any], vocabulary: int, picture_token: int | None = None) -> Documents:
    """Takes the keywords of a causal model's forward, for text.

    Labels are shifted along the rows first, as the unsplit model does, and tokens keep their positions.
    """
    given = _tensors(batch)
    input_ids = given["input_ids"].long()
    real = given.get("attention_mask", torch.ones_like(input_ids)) != 0
    positions = given.get("position_ids", torch.arange(input_ids.shape[1])).long().expand_as(input_ids)
    targets = _targets(given)
    _check_values(input_ids, targets, real, vocabulary, picture_token)

    numbers = find_documents(real, positions, given.get("cu_seq_lens_q"))
    assert numbers is not None
    starts = torch.nn.functional.pad(numbers.diff() != 0, (1, 0), value=True)
    numbers = starts.flatten().cumsum(0)  # now unique across rows

    # Padding inside a document stays, hidden from attention: a sliding window counts it.
    flat_real = real.flatten()
    has_real_before = torch.where(flat_real, numbers, 0).cummax(0).values == numbers
    has_real_after = torch.where(flat_real, numbers, len(numbers) + 1).flip(0).cummin(0).values.flip(0) == numbers
    kept = has_real_before & has_real_after

    height, width = input_ids.shape
    columns = torch.arange(width).expand_as(input_ids)
    padded = Tokens(input_ids, positions, targets.masked_fill(~real, NO_LABEL), real.long(), columns)
    tokens = Tokens(*(column.flatten()[kept] for column in padded))
    lengths = numbers[kept].unique_consecutive(return_counts=True)[1]
    rows = (kept.nonzero()[:, 0][lengths.cumsum(0) - 1] // width).tolist()
    return Documents(tokens, lengths.tolist(), int(positions.max()) + 1, rows, [(height, width)], [None])


def count_labels(batch: dict[str, Any]) -> int:
    """The tokens that the loss covers. The batch may still hold keys that the model will never be given."""
    given = _tensors({name: batch.get(name) for name in _PER_TOKEN})
    return int(((_targets(given) != NO_LABEL) & (given.get("attention_mask", 1) != 0)).sum())


def _targets(given: dict[str, Tensor]) -> Tensor:
    if "shift_labels" in given:
        return given["shift_labels"].long()
    return torch.nn.functional.pad(given["labels"][:, 1:].long(), (0, 1), value=NO_LABEL)


def _tensors(batch: dict[str, Any]) -> dict[str, Tensor]:
    given = {name: value for name, value in batch.items() if value is not None and value is not False}
    for name in given:
        if name not in (*_PER_TOKEN, "cu_seq_lens_q", *_IMPLIED):
            raise FlashPipeError(
                f"A pipeline can't honour the argument {name}. Leave it out: the batch may hold "
                f"{', '.join(_PER_TOKEN)} and cu_seq_lens_q, and for a vision model what its processor gives."
            )
    if "input_ids" not in given or not ("labels" in given or "shift_labels" in given):
        raise FlashPipeError(
            f"The batch holds {', '.join(given) or 'nothing'}, but a pipeline needs input_ids and labels for its loss."
        )

    tensors = {name: torch.as_tensor(value).cpu() for name, value in given.items() if name not in _IMPLIED}
    shape = tensors["input_ids"].shape
    for name in _PER_TOKEN:
        found = tensors[name].shape if name in tensors else shape
        if len(found) != 2 or (found != shape and (name, found) != ("position_ids", (1, shape[1]))):
            raise FlashPipeError(
                f"{name} has the shape {tuple(found)} and input_ids {tuple(shape)}. Both must be (rows, tokens)."
            )
    return tensors


def _check_values(input_ids: Tensor, targets: Tensor, real: Tensor, vocabulary: int, picture_token: int | None) -> None:
    """On every rank, because a failure inside one stage would leave the others waiting."""
    if not real.any():
        raise FlashPipeError("The batch has no tokens: it is empty, or its attention_mask is all zeros.")
    labelled = targets != NO_LABEL
    if (labelled[:, :-1] & ~real[:, 1:]).any():
        raise FlashPipeError(
            f"The batch has labels on padding, which a pipeline drops. Set labels to {NO_LABEL} where "
            "attention_mask is 0."
        )
    require_known_tokens("input_ids", input_ids, vocabulary, picture_token)
    require_known_tokens("labels", targets[labelled], vocabulary)


def require_known_tokens(name: str, ids: Tensor, vocabulary: int, picture_token: int | None = None) -> None:
    outside = ids[(ids < 0) | (ids >= vocabulary)]
    if len(outside := outside if picture_token is None else outside[outside != picture_token]):
        raise FlashPipeError(
            f"{name} holds {int(outside[0])}, but the model's vocabulary has {vocabulary} tokens. "
            "Use the model's own tokenizer, or resize its embeddings before it is cut."
        )
