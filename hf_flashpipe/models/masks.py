"""What a model hands its layers in place of an attention mask."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels import host_waits
from hf_flashpipe.kernels.backends.choice import takes_the_fastest
from hf_flashpipe.kernels.mask import Mask, boundaries_of, build_mask, read_boundaries


class Lookahead(NamedTuple):
    """Where a picture's tokens see each other both ways."""

    tokens: Tensor  # (batch, queries): how many later keys each sees
    only_in_windows: bool

    def in_layer(self, window: int | None) -> Tensor | None:
        return None if self.only_in_windows and window is None else self.tokens


@dataclass(eq=False)
class MaskSpec:
    """Where one forward's queries stand among its keys.

    transformers tells the mask function about padding and the cache, but tells only the layers about packing and
    causality. So the first layer completes the mask, and the others reuse it.
    """

    query_positions: Tensor  # (batch, queries): indices into the keys
    keys: int
    real_keys: Tensor | None = None  # (batch, keys)
    documents: Tensor | None = None  # (batch, keys); None to have them found from the layer's arguments
    window: int | None = None  # transformers' `local_size`
    lengths: Sequence[int] | None = None  # of the documents in the flattened rows, if the host knows of no padding
    lookahead: Lookahead | None = None
    _masks: dict[tuple[bool, int | None], Mask] = field(default_factory=dict)
    _biases: dict[tuple[int | None, torch.dtype], Tensor] = field(default_factory=dict)

    ndim: ClassVar[int] = 4  # with `shape`, lets it pass through transformers' mask preparation again

    @classmethod
    def of_whole_rows(cls, rows: int, tokens: int, device: torch.device) -> "MaskSpec":
        positions = torch.arange(tokens, device=device).expand(rows, -1)
        return cls(positions, tokens, documents=torch.zeros_like(positions), lengths=[tokens] * rows)

    def looking_ahead(self, lookahead: Lookahead) -> "MaskSpec":
        return replace(self, lookahead=lookahead, _masks={})

    @property
    def later_keys(self) -> Tensor | None:
        """In a layer with this window."""
        return None if self.lookahead is None else self.lookahead.in_layer(self.window)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        batch, queries = self.query_positions.shape
        return batch, 1, queries, self.keys

    def mask(self, causal: bool, position_ids: Tensor | None, cu_seq_lens: Tensor | None) -> Mask:
        # transformers counts a query's own key in a causal window, but not in one that looks both ways.
        window = self.window if causal or self.window is None else self.window + 1
        if (causal, window) not in self._masks:
            documents = self.documents
            if documents is None and (causal or self.query_positions.shape[1] == self.keys):
                documents = self._find_documents(position_ids, cu_seq_lens)
            mask = build_mask(
                self.query_positions,
                self.keys,
                causal=causal,
                window=window,
                documents=documents,
                real_keys=self.real_keys,
                later_keys=self.later_keys,
            )
            if causal and self.later_keys is None:
                mask = mask._replace(boundaries=self._boundaries(mask, window))
            self._masks[causal, window] = mask
        return self._masks[causal, window]

    def bias_of_one_query(self, dtype: torch.dtype) -> Tensor:
        """(batch, 1, 1, keys), for a causal step of decoding. It ends before a static cache's unused keys."""
        if (key := (self.window, dtype)) not in self._biases:
            used = min(self.keys, int(self.query_positions.max()) + 1)
            distances = self.query_positions - torch.arange(used, device=self.query_positions.device)
            visible = (distances >= 0) & (distances < (self.window or self.keys))
            visible = visible if self.real_keys is None else visible & self.real_keys[:, :used]
            self._biases[key] = torch.where(visible, 0.0, -torch.inf).to(dtype)[:, None, None]
        return self._biases[key]

    def _boundaries(self, mask: Mask, window: int | None) -> Tensor | None:
        """Outside a pipeline only the card knows them. Reading them costs a forward one wait, as sdpa's mask does."""
        device = self.query_positions.device
        if torch.compiler.is_compiling() or device.type != "cuda":
            return None
        if self.lengths is not None:
            return boundaries_of(self.lengths) if window is None or window >= max(self.lengths) else None
        is_of_use = self.query_positions.shape[1] == self.keys and takes_the_fastest("auto")
        return read_boundaries(mask) if is_of_use and host_waits.are_allowed(device) else None

    def _find_documents(self, position_ids: Tensor | None, cu_seq_lens: Tensor | None) -> Tensor | None:
        positions = self.query_positions
        if positions.shape[1] == 1:
            return None
        real = torch.ones_like(positions, dtype=torch.bool)
        if self.real_keys is not None:
            real = self.real_keys.gather(1, positions.clamp(0, self.keys - 1))
        of_queries = find_documents(real, position_ids, cu_seq_lens)
        if of_queries is None:
            return None
        # Cached keys belong to the first query's document.
        nearest_query = torch.arange(self.keys, device=positions.device) - positions[:, :1]
        return of_queries.gather(1, nearest_query.clamp(0, positions.shape[1] - 1))


def describe_tokens(
    batch_size: int,
    q_length: int,
    kv_length: int,
    *,
    device: torch.device,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | MaskSpec | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    mask_function: Callable[..., Tensor] | None = None,
    **_: Any,
) -> MaskSpec:
    """Our entry in `AttentionMaskInterface`. The arguments left out only tune how a dense mask is built."""
    # Later releases of transformers refuse overlays themselves. In 5.17 these two signs reveal one.
    if use_vmap or getattr(mask_function, "__name__", None) == "or_mask":
        raise FlashPipeError(
            "This model lays a mask function of its own over the attention mask, which flashpipe attention "
            'can\'t follow. Load it with attn_implementation="sdpa".'
        )
    if isinstance(attention_mask, MaskSpec):
        return replace(attention_mask, window=local_size)  # which shares the masks already built

    real_keys = None
    if attention_mask is not None:
        # A static cache has more keys than the mask has columns.
        real_keys = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
        real_keys = torch.nn.functional.pad(real_keys, (0, kv_length - real_keys.shape[1])).expand(batch_size, -1)
    positions = torch.arange(q_length, device=device) + (q_offset - kv_offset)
    return MaskSpec(positions.expand(batch_size, -1), kv_length, real_keys, window=local_size)


def find_documents(real: Tensor, position_ids: Tensor | None, cu_seq_lens: Tensor | None) -> Tensor | None:
    """A number per token that never descends along a row, or None if nothing can signal packing.

    Args:
        real: (batch, tokens), false for padding.
        position_ids: a document starts at each real token whose position is not past the previous real token's.
        cu_seq_lens: the documents' boundaries in the flattened rows. They take precedence.
    """
    batch, tokens = real.shape
    if cu_seq_lens is not None:
        flat = torch.arange(batch * tokens, device=real.device).view(batch, tokens)
        return torch.searchsorted(cu_seq_lens.to(flat).flatten(), flat, right=True)
    if position_ids is None or position_ids.ndim != 2 or position_ids.shape[1] != tokens:
        return None

    positions = position_ids.to(real.device).expand(batch, tokens)
    previous = torch.where(real, torch.arange(tokens, device=real.device), -1).cummax(1).values[:, :-1]
    restarts = real[:, 1:] & (previous >= 0) & (positions[:, 1:] <= positions.gather(1, previous.clamp(min=0)))
    return torch.nn.functional.pad(restarts.cumsum(1), (1, 0))
