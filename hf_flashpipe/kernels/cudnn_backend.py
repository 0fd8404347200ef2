"""Plain causal attention through cuDNN, in which each row is one document. The mask's tensors are not read."""

import torch
from torch import Tensor

from hf_flashpipe import torch_private
from hf_flashpipe.kernels.interface import Saved, Scoring, empty_heads
from hf_flashpipe.kernels.mask import Mask


def forward(query: Tensor, key: Tensor, value: Tensor, mask: Mask, scoring: Scoring) -> tuple[Tensor, Tensor]:
    """The output, and each query's natural log-sum-exp."""
    inputs = map(_token_by_token, (query, key, value))
    output, log_sum_exp, *_ = torch_private.cudnn_attention(*inputs, None, True, is_causal=True, scale=scoring.scale)
    return _token_by_token(output), log_sum_exp.reshape(query.shape[:3])


def backward(saved: Saved, mask: Mask, scoring: Scoring) -> tuple[Tensor, ...]:
    output_grad, query, key, value, output, log_sum_exp = saved
    unused_seed = query.new_empty((), dtype=torch.int64)
    grads = torch_private.cudnn_attention_backward(
        *map(_token_by_token, (output_grad, query, key, value, output)),
        log_sum_exp[..., None],
        philox_seed=unused_seed,
        philox_offset=unused_seed,
        attn_bias=None,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=query.shape[2],
        max_k=key.shape[2],
        dropout_p=0.0,
        is_causal=True,
        scale=scoring.scale,
    )
    return tuple(map(_token_by_token, grads))


def _token_by_token(tensor: Tensor) -> Tensor:
    """The one layout that `flashpipe tune` has checked, and the one that our results must have."""
    is_ready = tensor.transpose(1, 2).is_contiguous() and tensor.storage_offset() == 0
    return tensor if is_ready else empty_heads(tensor).copy_(tensor)
