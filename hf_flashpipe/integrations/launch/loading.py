"""A script's `from_pretrained` is transformers' own, but leaves the weights in the checkpoint."""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.quantization_config import Mxfp4Config

from hf_flashpipe.models.attention import NAME
from hf_flashpipe.models.exactness.other_heads import is_a_decoder
from hf_flashpipe.models.experts.four_bits import await_4_bits
from hf_flashpipe.models.experts.lora import take_over_expert_adapters
from hf_flashpipe.models.handles.conversion import has_handles
from hf_flashpipe.models.handles.lazy import load_lazily
from hf_flashpipe.models.transformers_private import note_quantizer, quantize_layers
from hf_flashpipe.models.weights.quantization import is_in_mxfp4, is_trainable, stored_settings
from hf_flashpipe.pipeline.whole.calls import intercept_calls
from hf_flashpipe.pipeline.whole.model import WholeModel

_PLACEMENT_OPTIONS = ("max_memory", "offload_folder", "offload_state_dict", "offload_buffers")


@dataclass
class _Loading:
    is_awaited: bool  # whether the model's own weights are
    then_quantized: Any = None  # the script's settings, where the loader's quantizer only unpacks the checkpoint
    quantizer: Any = None  # for those


_loading = contextvars.ContextVar[_Loading | None]("loading", default=None)


def from_pretrained(stock: Callable[..., Any], kind: type[PreTrainedModel], *args: Any, **options: Any) -> Any:
    """Models that have no layers to cut, such as an encoder for a metric, are loaded as they would be without us."""
    if not is_a_decoder(kind):
        return stock(kind, *args, **options)
    options = {name: value for name, value in options.items() if name not in _PLACEMENT_OPTIONS}
    if options.get("device_map") is not None and str(options["device_map"]) not in ("cpu", "meta"):
        options["device_map"] = {"": WholeModel.launch_cutter.device}
    if "flash" in str(options.get("attn_implementation")):  # ours computes the same, and needs no other package
        options["attn_implementation"] = NAME
    loading = _Loading(is_awaited=str(options.get("device_map")) != "meta")
    if loading.is_awaited and _asks_for_4_bits_from_mxfp4(options):
        loading.then_quantized = options["quantization_config"]
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    token = _loading.set(loading)
    try:
        loaded = stock(kind, *args, **options)
    finally:
        _loading.reset(token)
    if loading.quantizer is not None:
        note_quantizer(loaded[0] if isinstance(loaded, tuple) else loaded, loading.quantizer)
    return loaded


def _asks_for_4_bits_from_mxfp4(options: dict[str, Any]) -> bool:
    """gpt-oss is published so, and transformers refuses to go from one to the other. An auto class gives the config."""
    config, asked = options.get("config"), options.get("quantization_config")
    return getattr(asked, "load_in_4bit", False) and isinstance(config, PreTrainedConfig) and is_in_mxfp4(config)


def load_weights(
    stock: Callable[..., Any],
    model: PreTrainedModel,
    state_dict: Any,
    checkpoint_files: list[str] | None,
    load_config: Any,
    **options: Any,
) -> Any:
    """transformers loads adapters with this step too, which are small and get real values."""
    quantizer, loading = load_config.hf_quantizer, _loading.get() or _Loading(is_awaited=False)
    is_supported = quantizer is None or loading.then_quantized or is_trainable(quantizer.quantization_config.to_dict())
    if not (loading.is_awaited and checkpoint_files and state_dict is None and is_supported) or has_handles(model):
        return stock(model, state_dict, checkpoint_files, load_config, **options)
    intercept_calls(model)
    device = torch.device((load_config.device_map or {}).get("", "cpu"))
    if loading.then_quantized:
        vars(model.config).pop("quantization_config")
        loading.quantizer = quantize_layers(model, loading.then_quantized, device)
    if quantizer is not None:
        take_over_expert_adapters()
        await_4_bits(model, stored_settings(model.config))
    return load_lazily(stock, model, checkpoint_files, load_config, device)
