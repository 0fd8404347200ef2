"""A call of the backbone, whose rows go through the pipeline as they are, with their padding."""

import contextlib
import inspect
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.batches import require_known_tokens
from hf_flashpipe.models.families import Family
from hf_flashpipe.models.masks import MaskSpec, find_documents
from hf_flashpipe.models.pictures.batch import Pictures, Span, picture_token
from hf_flashpipe.models.pictures.shown import Piece, Shown, keeping_pictures_whole
from hf_flashpipe.models.slices.places import Slice, cut_rows

LAST_HIDDEN_STATE = ("last_hidden_state", 0)
HIDDEN_STATES, ROUTER_LOGITS = "hidden_states", "router_logits"

_PER_TOKEN = ("attention_mask", "position_ids")
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")  # of packed documents
# A model's forward passes these on with its other keywords, and the layers have no use for them.
_NOT_FOR_THE_LAYERS = ("use_cache", "return_dict", "labels", "shift_labels", "num_items_in_batch", "logits_to_keep")
_OF_THE_TOWER = ("vision_feature_layer", "vision_feature_select_strategy")  # which it may fill in from the config


@dataclass(frozen=True)
class PaddedRows:
    """One process's call, or a micro-batch of it."""

    input_ids: Tensor  # (rows, tokens)
    arguments: Mapping[str, Any]  # for the decoder
    extras: tuple[str, ...] = ()  # the fields that the caller wants besides the last hidden state
    rotary_tables: Mapping[str, nn.Module] = field(default_factory=dict)
    noise: float = 0.0  # the most that is added to each value of the embeddings
    slice: Slice | None = None
    batch_pictures: Pictures | None = None  # of the whole call
    corner: tuple[int, int] = (0, 0)  # its first row and column in that
    pictures: Shown | None = None  # of a micro-batch

    @classmethod
    def of_call(cls, model: PreTrainedModel, inputs: Mapping[str, Any]) -> Self:
        """On the host. `inputs` are the backbone's keywords. Refuses what the stages can't honour."""
        family, config = Family.of(model), model.config.get_text_config()
        pictures = Pictures.take_from(model, inputs := dict(inputs))
        given = {name: value for name, value in inputs.items() if value is not None and name not in _NOT_FOR_THE_LAYERS}
        for name in given.keys() & _OF_THE_TOWER:
            if given[name] == getattr(model.config, name, None):
                del given[name]
        hidden_states, router_logits, attentions = (
            given.pop(name, getattr(config, name, False))
            for name in ("output_hidden_states", "output_router_logits", "output_attentions")
        )
        if attentions:
            raise _refusal("output_attentions")
        adds_features = bool(pictures and pictures.spans and family.sight and family.sight.additions)
        if hidden_states and not (hidden_states is True and family.gives_hidden_states and not adds_features):
            raise _refusal(f"output_hidden_states={hidden_states} in this model")
        if router_logits and family.balancing_fault:
            raise _refusal("output_router_logits in this model")
        input_ids = given.pop("input_ids", None)
        forwards = (type(model.get_submodule(name)).forward for name in (family.backbone, family.decoder))
        named = {name for forward in forwards for name in inspect.signature(forward).parameters}
        for name, value in given.items():
            is_plain = isinstance(value, int | float | str) or (
                isinstance(value, Tensor) and not value.is_floating_point()
            )
            if name not in _PER_TOKEN and (name in named or not is_plain):
                raise _refusal(f"the argument {name}")
        if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or not input_ids.numel():
            raise FlashPipeError("A pipeline needs input_ids of the shape (rows, tokens), with at least one token.")
        for name in given.keys() & _PER_TOKEN:
            if (shape := tuple(given[name].shape)) not in (input_ids.shape, (1, input_ids.shape[1])):
                raise FlashPipeError(
                    f"{name} has the shape {shape} and input_ids {tuple(input_ids.shape)}. Both must be (rows, tokens)."
                )
            given[name] = given[name].expand_as(input_ids)
        require_known_tokens("input_ids", input_ids, config.vocab_size, picture_token(model))
        extras = (HIDDEN_STATES,) * bool(hidden_states) + (ROUTER_LOGITS,) * bool(router_logits and family.routers)
        return cls(input_ids, given, extras, batch_pictures=pictures).to(torch.device("cpu"))

    @property
    def positions(self) -> int:
        """One more than the last."""
        given = self.arguments.get("position_ids")
        return self.input_ids.shape[1] if given is None else int(given.max()) + 1

    @property
    def real_tokens(self) -> int:
        mask = self.arguments.get("attention_mask")
        return self.input_ids.numel() if mask is None else int(mask.count_nonzero())

    def fingerprint(self) -> int:
        tensors = [self.input_ids, *(self.arguments[name] for name in _PER_TOKEN if name in self.arguments)]
        return zlib.crc32(torch.stack([tensor.long() for tensor in tensors]).numpy().tobytes(), len(self.extras))

    def chains(self, count: int, sizes: Sequence[int], family: Family, device: torch.device) -> list[list[Self]]:
        """Each row in slices of so many columns. With one size, the rows share at most `count` micro-batches."""
        if len(sizes) > 1:
            return [part._slices(sizes, family, device) for part in self._in_parts(len(self.input_ids), family)]
        return [[part._on(device, family)] for part in self._in_parts(count, family)]

    def obstacle_to_slices(self, family: Family, learns_positions: bool) -> str | None:
        others = [name for name, value in self._tensors.items() if name not in _PER_TOKEN]
        if unknown := [name for name in others if not family.packs or name not in (*_BOUNDARIES, "seq_idx")]:
            return f"a slice can't honour the argument {unknown[0]}"
        if not family.packs and self._layout()[2].any():
            return "they are packed, which this model's layers can't tell"
        if learns_positions and "position_ids" not in self.arguments and self.real_tokens < self.input_ids.numel():
            return "this model may count its positions from the padding. Give position_ids"
        return None

    @property
    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, Tensor)}

    def _in_parts(self, count: int, family: Family) -> list[Self]:
        """An argument that isn't given by token, such as cu_seq_lens_q, keeps the rows together."""
        rows = len(self.input_ids)
        if any(tensor.shape != self.input_ids.shape for tensor in self._tensors.values()):
            return [self]
        most = rows if family.packs else max(1, rows // 2)  # recurrent layers don't mask the padding of a lone row
        shares = torch.arange(rows).tensor_split(min(count, most))
        return [self._part(range(int(own[0]), int(own[-1]) + 1), range(self.input_ids.shape[1])) for own in shares]

    def _part(self, rows: range, columns: range) -> Self:
        index = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
        arguments = {**self.arguments, **{name: tensor[index] for name, tensor in self._tensors.items()}}
        corner = self.corner[0] + rows.start, self.corner[1] + columns.start
        return replace(self, input_ids=self.input_ids[index], arguments=arguments, corner=corner)

    def _pieces(self) -> list[Piece]:
        (top, left), (rows, tokens) = self.corner, self.input_ids.shape
        return [Piece(self.batch_pictures, Span(top + row, left, left + tokens)) for row in range(rows)]

    def _on(self, device: torch.device, family: Family) -> Self:
        """As a micro-batch."""
        shown = Shown.of(self._pieces(), self._layout()[1], device) if self.batch_pictures else None
        return replace(self._with_fastest_mask(family, device).to(device), pictures=shown, batch_pictures=None)

    def _with_fastest_mask(self, family: Family, device: torch.device) -> Self:
        has_plain_rows = self.real_tokens == self.input_ids.numel() and self._tensors.keys() <= {"attention_mask"}
        if not (has_plain_rows and family.packs):
            return self
        rows, tokens = self.input_ids.shape
        return replace(
            self, arguments={**self.arguments, "attention_mask": MaskSpec.of_whole_rows(rows, tokens, device)}
        )

    def _layout(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each token: whether it is real, its position, and its document."""
        given, shape = self.arguments, self.input_ids.shape
        real = given.get("attention_mask", torch.ones(shape)) != 0
        positions = given.get("position_ids", torch.arange(shape[1]).expand(shape))
        documents = find_documents(real, positions, given.get("cu_seq_lens_q"))
        assert documents is not None
        return real, positions, documents

    def _slices(self, sizes: Sequence[int], family: Family, device: torch.device) -> list[Self]:
        if self.batch_pictures:
            sizes = keeping_pictures_whole(sizes, self._pieces())
        if len(sizes) == 1:
            return [self._on(device, family)]
        real, positions, documents = self._layout()
        by_token = {name: value for name, value in self.arguments.items() if name not in _BOUNDARIES}
        whole = replace(self, arguments=by_token | {"position_ids": positions})
        return [
            replace(whole._part(range(len(real)), range(place.start, place.stop))._on(device, family), slice=place)
            for place in cut_rows(documents, real, sizes, device)
        ]

    def to(self, device: torch.device) -> Self:
        def copied(value: Any) -> Any:
            return value.to(device, copy=True) if isinstance(value, Tensor) else value

        arguments = {name: copied(value) for name, value in self.arguments.items()}
        return replace(self, input_ids=copied(self.input_ids), arguments=arguments)


@contextlib.contextmanager
def recording_inputs(model: nn.Module, layers: Sequence[str]) -> Iterator[list[Tensor]]:
    recorded = list[Tensor]()

    def record(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        recorded.append(next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)))

    with contextlib.ExitStack() as hooks:
        for name in layers:
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(record, with_kwargs=True))
        yield recorded


def _refusal(what: str) -> FlashPipeError:
    return FlashPipeError(f"A pipeline can't honour {what}. Leave it out.")
