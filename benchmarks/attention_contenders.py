"""The contenders in the attention benchmark."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from hf_flashpipe.kernels.attention import masked_attention
from hf_flashpipe.kernels.backends.choice import choose_backend
from hf_flashpipe.kernels.backends.interface import Scoring
from hf_flashpipe.kernels.tiles import SPECIALISED_TILES
from hf_flashpipe.kernels.tuning import cases
from hf_flashpipe.kernels.tuning.timing import DEVICE

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


# Each contender prepares its mask outside the timed call, as a model does once for all its layers.


class Case(cases.Case):
    """With what the peers and the table need."""

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        """The same mask by its definition, for the peers."""
        query = query + (self.tokens - self.queries)
        if self.kind == "packed":
            return (key <= query) & (key // self.document == query // self.document)
        return (key <= query) & (query - key < self.window) if self.kind == "window" else key <= query

    def square_mask(self) -> Tensor:
        return self.sees(torch.arange(self.queries, device=DEVICE)[:, None], torch.arange(self.tokens, device=DEVICE))

    def forward_flops(self) -> int:
        """Two products over the visible pairs. The backward counts as 2.5 times that, as FlashAttention's papers do."""
        start, end = self.mask().keys_of_query[0].long()
        return 4 * self.heads * self.dim * int((end - start).sum())


def _flashpipe(case: Case) -> Attention:
    """As a user has it: on a card, the kernels that its first call times fastest."""
    return functools.partial(masked_attention, mask=case.mask())


def _triton(case: Case, backward: str) -> Attention:
    from hf_flashpipe.kernels.candidates import CANDIDATES  # needs triton

    choose_backend("triton", DEVICE, case.dtype, case.dim)
    settings = case.mask(), Scoring(case.dim**-0.5)

    class Kernels(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> Tensor:
            output, log_sum_exp = CANDIDATES["forward"]["Triton"].run(inputs, *settings)
            ctx.save_for_backward(*inputs, output, log_sum_exp)
            return output

        @staticmethod
        def backward(ctx: Any, *output_grad: Tensor) -> tuple[Tensor, ...]:
            return tuple(CANDIDATES["backward"][backward].run([*output_grad, *ctx.saved_tensors], *settings))

    return Kernels.apply


def _specialised(case: Case) -> Attention:
    """With the tile that `flashpipe tune` chose, or else the first that it would try."""
    from hf_flashpipe.kernels.triton import backend  # needs triton

    choose_backend("triton", DEVICE, case.dtype, case.dim)
    tiles = SPECIALISED_TILES.get(backend.describe_card(DEVICE).architecture)
    if case.kind != "dense" or tiles is None:
        raise NotImplementedError("it is for whole rows, on Hopper and Blackwell")
    forced = {"specialised_forward": backend.tiles_for(DEVICE, case.dim, case.dtype).specialised_forward or tiles[0]}
    settings = case.mask(), Scoring(case.dim**-0.5)

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            raise NotImplementedError("it is a forward alone")
        return backend.specialised_forward(query, key, value, *settings, forced)[0]

    return attention


def _eager(case: Case) -> Attention:
    if case.heads * case.queries * case.tokens > 2**31:
        raise NotImplementedError("its scores would take over 8 GiB")
    hidden = ~case.square_mask()

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = (tensor.repeat_interleave(case.heads // case.key_heads, 1) for tensor in (key, value))
        scores = (query @ key.mT * case.dim**-0.5).masked_fill(hidden, -torch.inf)
        return scores.softmax(-1, dtype=torch.float32).to(query.dtype) @ value

    return attention


def _sdpa(case: Case, backend: SDPBackend | None = None) -> Attention:
    """Without `backend`, this is what transformers' sdpa path does: a square mask unless plain causality serves."""
    square = case.square_mask() if case.kind in ("packed", "window") else None

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if square is not None:  # the GPU kernels that take a mask don't take grouped heads
            key, value = (tensor.repeat_interleave(case.heads // case.key_heads, 1) for tensor in (key, value))
        with sdpa_kernel(backend) if backend is not None else contextlib.nullcontext():
            return scaled_dot_product_attention(
                query, key, value, square, is_causal=case.kind == "dense", enable_gqa=square is None
            )

    return attention


def _flex(case: Case) -> Attention:
    torch.compiler.reset()  # past a few shapes, torch would fall back to an unfused path
    blocks = create_block_mask(lambda _, __, query, key: case.sees(query, key), 1, 1, case.queries, case.tokens, DEVICE)
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return functools.partial(compiled, block_mask=None if case.kind == "decode" else blocks, enable_gqa=True)


def _boundaries(case: Case) -> tuple[Tensor, Tensor, int, int]:
    starts = torch.tensor([*range(0, case.tokens, case.document), case.tokens], device=DEVICE, dtype=torch.int32)
    return starts, starts, case.document, case.document


def _varlen(case: Case) -> Attention:
    if case.kind != "packed":
        raise NotImplementedError("it is for packed rows")
    boundaries, causal = _boundaries(case), (-1, 0)

    def attention(*inputs: Tensor) -> Tensor:
        query, key, value = (tensor[0].transpose(0, 1) for tensor in inputs)
        output: Any = varlen_attn(query, key, value, *boundaries, window_size=causal, enable_gqa=True)
        return output.transpose(0, 1)[None]

    return attention


def _flash_attn(case: Case) -> Attention:
    import flash_attn

    boundaries = _boundaries(case)

    def attention(*inputs: Tensor) -> Tensor:
        query, key, value = (tensor.transpose(1, 2) for tensor in inputs)
        if case.kind == "packed":
            output = flash_attn.flash_attn_varlen_func(query[0], key[0], value[0], *boundaries, causal=True)[None]
        else:
            window = (case.window - 1, 0) if case.kind == "window" else (-1, -1)
            output = flash_attn.flash_attn_func(query, key, value, causal=True, window_size=window)
        return output.transpose(1, 2)

    return attention


OWN_KERNELS: dict[str, Callable[[Case], Attention]] = {
    "split": functools.partial(_triton, backward="Triton split"),
    "atomic": functools.partial(_triton, backward="Triton atomic"),
    "specialised": _specialised,
}
PEERS: dict[str, Callable[[Case], Attention]] = {
    "eager": _eager,
    "sdpa": _sdpa,
    "sdpa-flash": functools.partial(_sdpa, backend=SDPBackend.FLASH_ATTENTION),
    "sdpa-cudnn": functools.partial(_sdpa, backend=SDPBackend.CUDNN_ATTENTION),
    "flex": _flex,
    "varlen": _varlen,
    "flash-attn": _flash_attn,
}
CONTENDERS = {"flashpipe": _flashpipe, **OWN_KERNELS, **PEERS}
