"""The rules that an operator on the card must keep, and the kernels that a card has and a CPU lacks."""

from itertools import pairwise

import torch

from tests.stand_in_card import cuda
from tests.stand_in_card.faults import executing, note, note_wait

aten = torch.ops.aten

LARGE = 16  # each size of a product. Tiny models are wider than this, and their routers and adapters narrower
_PRODUCTS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten._grouped_mm)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_ACROSS_DEVICES = (aten._has_compatible_shallow_copy_type, aten.set_)
_READING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def check(operator, args, on_host, is_on_card):
    """`on_host` are those of its tensors that are not on the card."""
    kind = operator.overloadpacket
    if operator.namespace == "flashpipe":  # which takes the documents' boundaries on the host
        on_host = [tensor for tensor in on_host if tensor.dtype != torch.int32 or tensor.ndim != 1]
    if kind is aten.copy_:
        if on_host and args[1].ndim:
            note_wait("a copy between the host and the card")
    elif kind in _INDEXING and is_on_card(args[0]):
        indices = [index for index in args[1] if index is not None]
        if any(index.dtype == torch.bool or (index.ndim and not is_on_card(index)) for index in indices):
            note_wait("an index that is a mask, or on the host")
        if kind is not aten.index and args[2].ndim and not is_on_card(args[2]):
            note(f"mixed devices in {operator}")
    elif kind not in _ACROSS_DEVICES:
        if any(tensor.ndim or (operator._schema.is_mutable and tensor is args[0]) for tensor in on_host):
            note(f"mixed devices in {operator}")
        if _READING & set(operator.tags):
            note_wait(operator)
    if kind in _PRODUCTS:
        _check_product(kind, *[arg for arg in args if isinstance(arg, torch.Tensor) and arg.is_floating_point()][-2:])


def _check_product(kind, left, right):
    if executing.in_bfloat16 and left.dtype == torch.float32 and min(*left.shape[-2:], right.shape[-1]) >= LARGE:
        note(f"a float32 product under bfloat16, {tuple(left.shape)} by {tuple(right.shape)}")
    if kind is aten._grouped_mm and left.dtype != torch.bfloat16:
        note_wait("a grouped product, which has a kernel in bfloat16 alone")


def run(operator, args, kwargs):
    kernel = KERNELS.get(operator, operator)
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return kernel(*args, **kwargs)
    on_host = torch.default_generator.get_state()
    torch.default_generator.set_state(cuda.generator.get_state())
    try:
        return kernel(*args, **kwargs)
    finally:
        cuda.generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(on_host)


def _product(left, right):
    """In float32, as matrix units sum. A CPU without bfloat16 instructions would take a hundred times as long."""
    return (left.float() @ right.float()).to(left.dtype) if left.itemsize == 2 else left @ right


def _add_product_(total, left, right, *, beta=1, alpha=1):
    wide = torch.promote_types(total.dtype, torch.float32)
    return total.copy_(torch.addmm(total.to(wide), left.to(wide), right.to(wide), beta=beta, alpha=alpha))


def _histogram(values, *args):
    """A card counts integers too."""
    return torch.histc(values.float(), *args).to(values.dtype)


def _cudnn_attention(query, key, value, bias, wants_log_sum_exp, dropout_p=0.0, is_causal=False, *, scale):
    wide = (tensor.float() for tensor in (query, key, value))
    output, log_sum_exp = aten._scaled_dot_product_flash_attention_for_cpu(*wide, dropout_p, is_causal, scale=scale)
    return output.to(query.dtype), log_sum_exp.contiguous()[..., None], None, None, 0, 0, None, None, None


def _attention_backward(saved, dropout_p, is_causal, scale):
    *heads, log_sum_exp = (tensor.float() for tensor in saved)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    grads = backward(*heads, log_sum_exp[..., 0], dropout_p, is_causal, scale=scale)
    return tuple(grad.to(saved[0].dtype) for grad in grads)


def _cudnn_attention_backward(*args, scale):
    return _attention_backward(args[:6], *args[-2:], scale)


def _flash_attention(query, key, value, boundaries, _, __, ___, dropout_p, is_causal, ____, *, scale):
    """It takes (rows, tokens, heads, dim), or with `boundaries` (tokens, heads, dim)."""
    found = [
        _cudnn_attention(*heads, None, True, dropout_p, is_causal, scale=scale)[:2]
        for heads in _by_document((query, key, value), boundaries)
    ]
    output, log_sum_exp = (torch.cat(parts, 2) for parts in zip(*found, strict=True))
    log_sum_exp = log_sum_exp[..., 0] if boundaries is None else log_sum_exp[0, ..., 0]
    return output.transpose(1, 2).reshape(query.shape), log_sum_exp, None, None, None


def _flash_attention_backward(*args, scale):
    (*heads, log_sum_exp, boundaries), (dropout_p, is_causal) = args[:7], args[10:12]
    documents = _by_document([*heads, log_sum_exp.mT[..., None]], boundaries)
    found = [_attention_backward(saved, dropout_p, is_causal, scale) for saved in documents]
    grads = (torch.cat(parts, 2).transpose(1, 2) for parts in zip(*found, strict=True))
    return tuple(grad.reshape(like.shape) for grad, like in zip(grads, heads[1:4], strict=True))


def _by_document(tensors, boundaries):
    """As (rows, heads, tokens, dim)."""
    if boundaries is None:
        return [[tensor.transpose(1, 2) for tensor in tensors]]
    spans = pairwise(boundaries.tolist())
    return [[tensor[None, start:end].transpose(1, 2) for tensor in tensors] for start, end in spans]


KERNELS = {
    aten.mm.default: _product,
    aten.addmm_.default: _add_product_,
    aten.addmm.dtype_out: lambda total, left, right, _, out: _add_product_(out.copy_(total), left, right),
    aten.histc.default: _histogram,
    aten._scaled_dot_product_cudnn_attention.default: _cudnn_attention,
    aten._scaled_dot_product_cudnn_attention_backward.default: _cudnn_attention_backward,
    aten._flash_attention_forward.default: _flash_attention,
    aten._flash_attention_backward.default: _flash_attention_backward,
}
