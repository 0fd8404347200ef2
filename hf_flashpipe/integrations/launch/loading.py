"""A script's `from_pretrained` is transformers' own, but leaves the weights in the checkpoint."""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_flashpipe.models.attention import NAME
from hf_flashpipe.models.exactness.other_heads import is_a_decoder
from hf_flashpipe.models.handles.conversion import has_handles
from hf_flashpipe.models.handles.lazy import load_lazily
from hf_flashpipe.models.weights.quantization import is_trainable
from hf_flashpipe.pipeline.whole.calls import intercept_calls
from hf_flashpipe.pipeline.whole.model import WholeModel

_PLACEMENT_OPTIONS = ("max_memory", "offload_folder", "offload_state_dict", "offload_buffers")

_is_awaited = contextvars.ContextVar("the model's own weights are awaited", default=False)


def from_pretrained(stock: Callable[..., Any], kind: type[PreTrainedModel], *args: Any, **options: Any) -> Any:
    """Models that have no layers to cut, such as an encoder for a metric, are loaded as they would be without us."""
    if not is_a_decoder(kind):
        return stock(kind, *args, **options)
    options = {name: value for name, value in options.items() if name not in _PLACEMENT_OPTIONS}
    if options.get("device_map") is not None and str(options["device_map"]) not in ("cpu", "meta"):
        options["device_map"] = {"": WholeModel.launch_cutter.device}
    if "flash" in str(options.get("attn_implementation")):  # ours computes the same, and needs no other package
        options["attn_implementation"] = NAME
    token = _is_awaited.set(str(options.get("device_map")) != "meta")
    try:
        return stock(kind, *args, **options)
    finally:
        _is_awaited.reset(token)


def load_weights(
    stock: Callable[..., Any],
    model: PreTrainedModel,
    state_dict: Any,
    checkpoint_files: list[str] | None,
    load_config: Any,
    **options: Any,
) -> Any:
    """transformers loads adapters with this step too, which are small and get real values."""
    quantizer = load_config.hf_quantizer
    is_supported = quantizer is None or is_trainable(quantizer.quantization_config.to_dict())
    if not (_is_awaited.get() and checkpoint_files and state_dict is None and is_supported) or has_handles(model):
        return stock(model, state_dict, checkpoint_files, load_config, **options)
    intercept_calls(model)
    device = torch.device((load_config.device_map or {}).get("", "cpu"))
    return load_lazily(stock, model, checkpoint_files, load_config, device)
