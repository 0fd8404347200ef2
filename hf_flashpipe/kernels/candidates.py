"""The kernels that can compute a pass of attention on a card, and which calls each of them takes.

They agree on the log-sum-exp, so any backward can follow any forward.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hf_flashpipe.kernels.backends import cudnn, torch_flash
from hf_flashpipe.kernels.backends.interface import Saved, Scoring, token_by_token
from hf_flashpipe.kernels.mask import Mask
from hf_flashpipe.kernels.triton import backend as triton_backend

Direction = Literal["forward", "backward"]
Kernel = Callable[[Saved, Mask, Scoring], Sequence[Tensor]]  # a forward is given the query, the key and the value

_MOST_PADDING = 1 / 8  # of a row


class Candidate(NamedTuple):
    run: Kernel
    # Asked of causal documents in half precision, whose scores are only scaled. None for a kernel that takes any call.
    takes: Callable[[Tensor, Sequence[int]], bool] | None = None


def names_for(direction: Direction, query: Tensor, mask: Mask, scoring: Scoring) -> list[str]:
    """Of the candidates that take this call."""
    lengths = mask.document_lengths()
    is_plain = query.itemsize == 2 and scoring.softcap is None and scoring.seed is None
    return [
        name
        for name, candidate in CANDIDATES[direction].items()
        if candidate.takes is None or (is_plain and lengths is not None and candidate.takes(query, lengths))
    ]


def _suits_cudnn(query: Tensor, lengths: Sequence[int]) -> bool:
    pads_little = cudnn.padding_for(lengths[0]) <= _MOST_PADDING * lengths[0]
    return len(set(lengths)) == 1 and pads_little and torch.backends.cuda.cudnn_sdp_enabled()


def _suits_torch_flash(query: Tensor, lengths: Sequence[int]) -> bool:
    return query.shape[3] % 8 == 0 and torch.backends.cuda.flash_sdp_enabled()


def _suits_specialised_warps(query: Tensor, lengths: Sequence[int]) -> bool:
    tiles = triton_backend.tiles_for(query.device, query.shape[3], query.dtype)
    return len(set(lengths)) == 1 and query.shape[3] % 8 == 0 and tiles.specialised_forward is not None


def _forward(forward: Callable[..., Sequence[Tensor]]) -> Kernel:
    return lambda inputs, mask, scoring: forward(*inputs, mask, scoring)


def _a_row_for_each_document(kernel: Kernel) -> Kernel:
    def run(inputs: Saved, mask: Mask, scoring: Scoring) -> list[Tensor]:
        batch, documents = len(inputs[0]), len(mask.document_lengths() or ())
        results = kernel([_in_rows(tensor, documents) for tensor in inputs], mask, scoring)
        return [_in_rows(result, batch) for result in results]

    return run


def _in_rows(tensor: Tensor, rows: int) -> Tensor:
    """Heads, or their log-sum-exp, with the same tokens in so many rows."""
    if len(tensor) != rows:
        tensor = tensor.transpose(1, 2).reshape(rows, -1, tensor.shape[1], *tensor.shape[3:]).transpose(1, 2)
    return token_by_token(tensor) if tensor.ndim == 4 else tensor.contiguous()


DEFAULTS: dict[Direction, str] = {"forward": "Triton", "backward": "Triton split"}
# In the order of a trial, in which those that must be compiled come last.
CANDIDATES: dict[Direction, dict[str, Candidate]] = {
    "forward": {
        "Triton": Candidate(_forward(triton_backend.forward)),
        "cuDNN": Candidate(_a_row_for_each_document(_forward(cudnn.forward)), _suits_cudnn),
        "torch flash": Candidate(_forward(torch_flash.forward), _suits_torch_flash),
        "Triton specialised": Candidate(
            _a_row_for_each_document(_forward(triton_backend.specialised_forward)), _suits_specialised_warps
        ),
    },
    "backward": {
        "Triton split": Candidate(triton_backend.split_backward),
        "cuDNN": Candidate(_a_row_for_each_document(cudnn.backward), _suits_cudnn),
        "torch flash": Candidate(torch_flash.backward, _suits_torch_flash),
        "Triton atomic": Candidate(triton_backend.atomic_backward),
    },
}
