"""Causal attention through cuDNN, in which each row is one document. The mask is not read."""

import torch
from torch import Tensor

from hf_flashpipe import torch_private
from hf_flashpipe.kernels.backends.interface import LOG2_E, Saved, Scoring, token_by_token
from hf_flashpipe.kernels.mask import Mask

LENGTH_STEP = 256  # cuDNN builds a plan for each new shape, so it is given few


def padding_for(length: int) -> int:
    """Zeros after a causal row change none of its results."""
    return -length % LENGTH_STEP


def forward(query: Tensor, key: Tensor, value: Tensor, mask: Mask, scoring: Scoring) -> tuple[Tensor, Tensor]:
    length, inputs = query.shape[2], map(_padded, (query, key, value))
    output, log_sum_exp, *_ = torch_private.cudnn_attention(*inputs, None, True, is_causal=True, scale=scoring.scale)
    return token_by_token(output[:, :, :length]), log_sum_exp.flatten(2)[:, :, :length] * LOG2_E


def backward(saved: Saved, mask: Mask, scoring: Scoring) -> tuple[Tensor, ...]:
    *heads, log_sum_exp = saved
    length, padding = log_sum_exp.shape[2], padding_for(log_sum_exp.shape[2])
    natural_log_sum_exp = torch.nn.functional.pad(log_sum_exp / LOG2_E, (0, padding))[..., None]
    unused_seed, bias = log_sum_exp.new_empty((), dtype=torch.int64), None
    tensors = *map(_padded, heads), natural_log_sum_exp, unused_seed, unused_seed, bias
    whole_rows = None, None, length + padding, length + padding
    grads = torch_private.cudnn_attention_backward(*tensors, *whole_rows, 0.0, True, scale=scoring.scale)
    return tuple(token_by_token(grad[:, :, :length]) for grad in grads)


def _padded(heads: Tensor) -> Tensor:
    """And in the one layout that the trial has checked."""
    if padding := padding_for(heads.shape[2]):
        heads = torch.nn.functional.pad(heads.transpose(1, 2), (0, 0, 0, 0, 0, padding)).transpose(1, 2)
    return token_by_token(heads)
