"""`attn_implementation="flashpipe"`."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels.attention import masked_attention
from hf_flashpipe.kernels.backends.choice import choose_backend
from hf_flashpipe.models.masks import MaskSpec, describe_tokens
from hf_flashpipe.models.transformers_private import require_replaceable_attention
from hf_flashpipe.patches.transformers import around_attention_check
from hf_flashpipe.runtime.layers.context import running_slice
from hf_flashpipe.runtime.layers.recompute import is_selective, keep_attention

NAME = "flashpipe"

# Layers pass on whatever the model was called with, so most unknown keywords mean nothing. These change the result.
_REFUSED = {
    "output_attentions": "return attention weights",
    "position_bias": "add a bias to the scores",
    "head_mask": "mask heads",
    "block_table": "read a paged cache (continuous batching)",
    "read_index": "read a paged cache (continuous batching)",
}


def register_attention() -> None:
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, describe_tokens)
    around_attention_check(_accept_our_name)


def _accept_our_name(
    stock: Callable[..., str], model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any
) -> str:
    if attn_implementation != NAME:
        return stock(model, attn_implementation, *args, **kwargs)
    require_replaceable_attention(model, NAME)
    return NAME


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskSpec | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Our entry in `AttentionInterface`. The output is (batch, tokens, heads, dim)."""
    for name, feature in _REFUSED.items():
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise FlashPipeError(f'flashpipe attention can\'t {feature} ({name}). Use attn_implementation="eager".')
    if isinstance(attention_mask, Tensor) and attention_mask.ndim != 2:
        if softcap is not None or s_aux is not None:
            raise FlashPipeError(
                "flashpipe attention can't soft-cap scores or add sinks under a 4D mask. Use a 2D one, or "
                'attn_implementation="eager".'
            )
        return _under_dense_mask(query, key, value, attention_mask, dropout, scaling), None

    mask_spec, causal = attention_mask, getattr(module, "is_causal", True) if is_causal is None else is_causal
    if not isinstance(mask_spec, MaskSpec):  # the model built no mask through transformers' interface
        queries, keys = query.shape[2], key.shape[2]
        mask_spec = describe_tokens(
            len(query), queries, keys, device=query.device, q_offset=keys - queries, attention_mask=mask_spec
        )
        mask_spec.window = sliding_window and sliding_window - (not causal)  # a layer always counts the query's own key
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "dropout_p": dropout, "sinks": s_aux}
    if running_slice() is not None and causal:  # a vision tower's attention is not, and sees its pictures whole
        return _attend_in_slice(module, query, key, value, mask_spec, options), None
    is_plain = causal and mask_spec.documents is None and not (dropout or softcap or s_aux is not None)
    if is_plain and _decodes_on_a_cpu(query, value):
        return _decode(query, key, value, mask_spec.bias_of_one_query(query.dtype), scaling), None
    mask = mask_spec.mask(causal, kwargs.get("position_ids"), kwargs.get("cu_seq_lens_q"))
    keep = keep_attention if not torch.compiler.is_compiling() and is_selective() else None
    return masked_attention(query, key, value, mask.to(query.device), **options, keep=keep).transpose(1, 2), None


@torch.compiler.disable
def _attend_in_slice(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, spec: MaskSpec, options: dict[str, Any]
) -> Tensor:
    """The layer's own mask describes the slice alone, so only its window and its pictures count."""
    running = running_slice()
    assert running is not None
    mask = running.microbatch.slice.mask_for(module, spec.window, running.context, spec.later_keys)
    keep = keep_attention if is_selective() else None
    return masked_attention(query, key, value, mask, **options, keep=keep).transpose(1, 2)


def _decodes_on_a_cpu(query: Tensor, value: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    if query.shape[2] > 1 or not query.is_cpu or query.dtype != value.dtype:
        return False
    return choose_backend("auto", query.device, query.dtype, query.shape[3]) == "torch"


def _decode(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None) -> Tensor:
    """All rows in one call, as cutting the mask into blocks would cost more than the arithmetic of one query.

    The heads that share a key head pass for its queries, so no key is repeated.
    """
    stacked = query.reshape(*key.shape[:2], -1, query.shape[3])
    key, value = (tensor[:, :, : bias.shape[3]].to(query.dtype) for tensor in (key, value))
    output = torch.nn.functional.scaled_dot_product_attention(stacked, key, value, bias, scale=scale)
    return output.reshape(len(query), 1, query.shape[1], -1)


def _under_dense_mask(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: float, scale: float | None
) -> Tensor:
    warnings.warn("A 4D attention mask was given, so flashpipe attention is using torch's sdpa.", stacklevel=1)
    output = torch.nn.functional.scaled_dot_product_attention(
        query.to(value.dtype), key.to(value.dtype), value, mask, dropout, scale=scale, enable_gqa=True
    )
    return output.transpose(1, 2).contiguous()
