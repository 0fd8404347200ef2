"""Brings each process the backbone's outputs for its own rows, and takes their gradients back to the stages."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_flashpipe.distributed.ranks import gather_objects
from hf_flashpipe.distributed.transport import Transport
from hf_flashpipe.runtime.activations import Exports, Field
from hf_flashpipe.runtime.executor import MicrobatchState


class _Piece(NamedTuple):
    """One micro-batch's part of a field."""

    microbatch: int
    field: Field
    holder: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Move(NamedTuple):
    source: int
    target: int
    piece: _Piece


class Exchange:
    """For one call. Building it is collective, as its methods are. `readers` are ranks, by micro-batch."""

    def __init__(
        self, transport: Transport, states: Sequence[MicrobatchState], readers: Sequence[Sequence[int]]
    ) -> None:
        self._transport = transport
        self._readers = readers
        self._shapes = [state.microbatch.input_ids.shape for state in states]
        counts = states[0].batch.chains or [1] * len(states)
        self._chain_of = [chain for chain, count in enumerate(counts) for _ in range(count)]
        own = [
            _Piece(index, field, transport.rank, tuple(tensor.shape), tensor.dtype)
            for index, state in enumerate(states)
            for field, tensor in state.exports.items()
        ]
        self._pieces = sorted(piece for held in gather_objects(own) for piece in held)

    def deliver(self, states: Sequence[MicrobatchState]) -> Exports:
        moves = [_Move(piece.holder, rank, piece) for piece in self._pieces for rank in self._readers[piece.microbatch]]
        own = (piece for piece in self._pieces if piece.holder == self._transport.rank)
        arrived = self._run(moves, {piece: states[piece.microbatch].exports.pop(piece.field) for piece in own})
        parts = defaultdict[Field, dict[_Piece, Tensor]](dict)
        for piece, tensor in arrived:
            parts[piece.field][piece] = tensor
        exports = {}
        for field, tensors in parts.items():
            first = next(iter(tensors.values()))
            exports[field] = first.new_empty(self._joined_shape(list(tensors)))
            for piece, place in self._places(list(tensors), exports[field]):
                place.copy_(tensors[piece].view(place.shape))
        return exports

    def return_gradients(
        self, states: Sequence[MicrobatchState], gradients: Exports, reached: Sequence[Collection[Field]]
    ) -> None:
        """Each state gets the mean over its readers. `reached` says, by rank, which fields have a gradient."""
        moves = [
            _Move(rank, piece.holder, piece)
            for piece in self._pieces
            for rank in self._readers[piece.microbatch]
            if piece.field in reached[rank]
        ]
        own: dict[_Piece, Tensor] = {}
        for field, gradient in gradients.items():
            pieces = [move.piece for move in moves if (move.source, move.piece.field) == (self._transport.rank, field)]
            own |= {piece: place.reshape(piece.shape) for piece, place in self._places(pieces, gradient.contiguous())}
        parts = defaultdict[_Piece, list[Tensor]](list)
        for piece, tensor in self._run(moves, own):
            parts[piece].append(tensor)
        for piece, tensors in parts.items():
            mean = sum(tensor.float() for tensor in tensors) / len(self._readers[piece.microbatch])
            states[piece.microbatch].export_gradients[piece.field] = torch.as_tensor(mean).to(piece.dtype)

    def _joined_shape(self, pieces: Sequence[_Piece]) -> tuple[int, ...]:
        """Hidden states are (rows, tokens, ...). Routers' logits may have those two flattened."""
        first, (rows, tokens) = pieces[0].shape, self._shapes[pieces[0].microbatch]
        if len(first) == 2 or first[:2] != (rows, tokens):
            return sum(piece.shape[0] for piece in pieces), *first[1:]
        chains = self._by_chain(pieces)
        return sum(chain[0].shape[0] for chain in chains), sum(piece.shape[1] for piece in chains[0]), *first[2:]

    def _places(self, pieces: Sequence[_Piece], joined: Tensor) -> Iterator[tuple[_Piece, Tensor]]:
        """Each piece's view of `joined`. A chain has some of the rows, and a slice some of their columns."""
        chains = self._by_chain(pieces)
        sizes = [[math.prod(piece.shape) for piece in chain] for chain in chains]
        for chain, own, values in zip(chains, sizes, joined.view(-1).split(list(map(sum, sizes))), strict=True):
            rows = self._shapes[chain[0].microbatch][0] if len(chain) > 1 else 1
            yield from zip(chain, values.view(rows, -1).split([size // rows for size in own], 1), strict=True)

    def _by_chain(self, pieces: Sequence[_Piece]) -> list[list[_Piece]]:
        return [list(own) for _, own in itertools.groupby(pieces, lambda piece: self._chain_of[piece.microbatch])]

    def _run(self, moves: Sequence[_Move], own: dict[_Piece, Tensor]) -> Iterable[tuple[_Piece, Tensor]]:
        """All ranks post their transfers in one order, and compute nothing meanwhile."""
        transport, arriving = self._transport, []
        transport.open((source, target) for source, target, _ in moves if source != target)
        leaving = {piece: tensor.contiguous() for piece, tensor in own.items()}
        for source, target, piece in moves:
            if source == target == transport.rank:
                arriving.append((piece, leaving[piece]))
            elif source == transport.rank:
                transport.send(leaving[piece], target, in_flight=len(moves))
            elif target == transport.rank:
                arriving.append((piece, torch.empty(piece.shape, dtype=piece.dtype, device=transport.device)))
                transport.receive(arriving[-1][1], source)
        transport.finish()
        return arriving
