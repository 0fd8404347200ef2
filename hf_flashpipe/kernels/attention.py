"""`flash_attention`: checks the arguments, describes the mask and calls the operator."""

import operator

import torch
from torch import Tensor

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.kernels import ops
from hf_flashpipe.kernels.backends.choice import choose_backend, takes_the_fastest, triton_is_interpreted
from hf_flashpipe.kernels.backends.interface import Scoring
from hf_flashpipe.kernels.mask import Mask, build_mask
from hf_flashpipe.kernels.slice_attention import SliceAttention, SliceMask
from hf_flashpipe.torch_private import assert_on_device

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    window: int | None = None,
    document_ids: Tensor | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Exact softmax attention in memory that is linear in the length.

    Queries are aligned to the last key. With two queries, five keys and `causal=True`:

        no window     window=3
        x x x x .     . x x x .
        x x x x x     . . x x x

    Args:
        query: (batch, heads, queries, dim).
        key: (batch, key heads, keys, dim). The key heads divide the heads.
        value: shaped like `key`, but for a `dim` that may be its own.
        causal: hide the keys after a query's own.
        scale: multiplies the scores; `dim ** -0.5` by default.
        softcap: bounds the scaled scores by `softcap * tanh(score / softcap)`.
        dropout_p: the probability of dropping a weight, drawn from torch's generator for the device.
        window: the number of keys that a causal query sees, its own included.
        document_ids: (batch, keys), ascending, with -1 for padding. A query sees its own document only.
        sinks: (heads,), a score that joins each softmax and has no value.
        backend: "triton", "torch", or "auto" for `FLASHPIPE_BACKEND` if set, else the fastest kernels on a GPU.

    Returns:
        (batch, heads, queries, the value's dim). A query that sees no key, such as padding, gets zeros.
    """
    _check_shapes(query, key, value)
    if window is not None and (not causal or window < 1):
        raise FlashPipeError(
            f"window is {window} and causal is {causal}. A window is at least 1 and needs causal=True."
        )

    (batch, _, queries, _), keys = query.shape, key.shape[2]
    positions = torch.arange(keys - queries, keys, device=query.device).expand(batch, queries)
    documents = real_keys = real_queries = None
    if document_ids is not None:
        document_ids = _checked_document_ids(document_ids, query, key)
        documents, real_keys = document_ids.cummax(1).values, document_ids >= 0
        real_queries = real_keys[:, keys - queries :]
    mask = build_mask(
        positions,
        keys,
        causal=causal,
        window=window,
        documents=documents,
        real_keys=real_keys,
        real_queries=real_queries,
    )
    if causal and window is None and documents is None and queries == keys:
        mask = mask._replace(whole_rows=True)
    return masked_attention(
        query, key, value, mask, scale=scale, softcap=softcap, dropout_p=dropout_p, sinks=sinks, backend=backend
    )


def masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask | SliceMask,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    sinks: Tensor | None = None,
    backend: str = "auto",
    keep: ops.Keep | None = None,
) -> Tensor:
    """`flash_attention` under a mask that is already built, so that a model's layers can share one.

    A checkpoint that doesn't recompute attention gives `keep`.
    """
    _check_shapes(query, key, value)
    _check_mask(mask, query, key)
    if not 0 <= dropout_p < 1:
        raise FlashPipeError(f"dropout_p is {dropout_p}. It must be at least 0 and less than 1.")
    if softcap is not None and softcap <= 0:
        raise FlashPipeError(f"softcap is {softcap}. It must be positive, or None for no cap.")
    if sinks is not None and sinks.shape != query.shape[1:2]:
        raise FlashPipeError(f"sinks has the shape {tuple(sinks.shape)}. It must be (heads,) = ({query.shape[1]},).")

    dtype, value_dim = _result_dtype(query, key, value), value.shape[3]
    scale = query.shape[3] ** -0.5 if scale is None else float(scale)
    if value_dim != query.shape[3]:  # the backends take one size, and zeros add nothing to a product
        dim = max(value_dim, query.shape[3])
        query, key, value = (_padded(tensor, dim) for tensor in (query, key, value))
    is_timed = takes_the_fastest(backend)
    backend = choose_backend(backend, query.device, dtype, operator.index(query.shape[3]))  # a constant when compiled
    # Triton's interpreter gets bfloat16 arithmetic silently wrong.
    widen = backend == "triton" and dtype == torch.bfloat16 and triton_is_interpreted()
    inputs = [tensor.to(dtype).float() if widen else tensor.to(dtype) for tensor in (query, key, value)]
    if scale <= 0:  # the kernels apply it after they have masked the scores and taken their maximum
        inputs[0], scale = (-inputs[0], -scale) if scale else (inputs[0] * 0, 1.0)
    scoring = Scoring(
        scale=scale,
        softcap=None if softcap is None else float(softcap),
        dropout_p=float(dropout_p),
        seed=torch.randint(2**62, (), device=query.device) if dropout_p else None,
    )
    if isinstance(mask, SliceMask):
        output = SliceAttention.apply(mask, scoring, backend, keep, *inputs, sinks)
    else:
        arguments = (*inputs, *mask, *scoring, "fastest" if backend == "triton" and is_timed else backend, sinks)
        output, _ = ops.attention(*arguments) if keep is None else ops.KeptAttention.apply(keep, *arguments)
    output = output.to(dtype)
    return output if value_dim == output.shape[3] else output[..., :value_dim]


def _padded(heads: Tensor, dim: int) -> Tensor:
    return heads if heads.shape[3] == dim else torch.nn.functional.pad(heads, (0, dim - heads.shape[3]))


def _check_shapes(query: Tensor, key: Tensor, value: Tensor) -> None:
    if query.ndim != 4 or key.ndim != 4 or key.shape[:3] != value.shape[:-1]:
        problem = "Each must be (batch, heads, tokens, dim), with key and value alike but for dim"
    elif query.shape[0] != key.shape[0] or query.shape[3] != key.shape[3]:
        problem = "They must agree in batch and dim"
    elif 0 in (query.numel(), key.numel(), value.numel()):
        problem = "None may be empty"
    elif query.shape[1] % key.shape[1]:
        problem = "The key's heads must divide the query's"
    elif not query.device == key.device == value.device:
        problem = f"They must be on one device, not {query.device}, {key.device} and {value.device}"
    else:
        return
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
    raise FlashPipeError(f"query, key and value have shapes {shapes}. {problem}.")


def _check_mask(mask: Mask | SliceMask, query: Tensor, key: Tensor) -> None:
    if isinstance(mask, SliceMask):
        own = mask.reach.stop - mask.reach.start
        masked = (query.shape[0], own, own)
    else:
        masked = (mask.keys_of_query.shape[0], mask.keys_of_query.shape[2], mask.queries_of_key.shape[2])
    if masked != (given := (query.shape[0], query.shape[2], key.shape[2])):
        raise FlashPipeError(f"The mask is for (batch, queries, keys) = {masked}, but the inputs are {given}.")


def _result_dtype(query: Tensor, key: Tensor, value: Tensor) -> torch.dtype:
    """Autocast's dtype, else the value's: float32 norms and rotations widen queries and keys, but not values."""
    if value.dtype not in _DTYPES or not {query.dtype, key.dtype} <= {value.dtype, torch.float32}:
        raise FlashPipeError(
            f"query, key and value are {query.dtype}, {key.dtype} and {value.dtype}. Cast them to one floating type."
        )
    if torch.is_autocast_enabled(query.device.type) and value.dtype != torch.float64:
        return torch.get_autocast_dtype(query.device.type)
    return value.dtype


def _checked_document_ids(document_ids: Tensor, query: Tensor, key: Tensor) -> Tensor:
    expected = (key.shape[0], key.shape[2])
    if document_ids.shape != expected or document_ids.is_floating_point() or document_ids.dtype == torch.bool:
        raise FlashPipeError(
            f"document_ids is {document_ids.dtype} of shape {tuple(document_ids.shape)}. "
            f"It must hold integers and have the shape (batch, keys) = {expected}."
        )
    if query.shape[2] > key.shape[2]:
        raise FlashPipeError("With document_ids each query takes its key's document, so keys can't be the fewer.")
    document_ids = document_ids.to(query.device, torch.int64)
    ascending = ((document_ids == -1) | (document_ids == document_ids.cummax(1).values.clamp(min=0))).all()
    message = "document_ids must ascend along each row, with -1 for padding. Number the documents in order."
    if not ascending.is_cpu or torch.compiler.is_compiling():
        assert_on_device(ascending, message)
    elif not ascending:
        raise FlashPipeError(message)
    return document_ids
