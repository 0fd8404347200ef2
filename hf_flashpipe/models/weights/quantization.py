"""Which quantized models can be trained, and the settings that ask for one."""

import inspect
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import StrictBool
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import is_bitsandbytes_available
from transformers.utils.quantization_config import Mxfp4Config

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.experts.four_bits import EXPERTS, await_4_bits, dequantize_experts_to_host, has_4_bit_experts
from hf_flashpipe.models.shape import fused_experts
from hf_flashpipe.models.transformers_private import forget_stored_form, quantize_layers
from hf_flashpipe.runtime.layers.quantized import dequantize, is_8bit, is_quantized_linear, share_scales
from hf_flashpipe.validation import checked, refuse_unknown_keys

TYPES = ("nf4", "fp4", "int8")
BASE_QUANTIZATION = "base_quantization.json"  # beside an adapter that was trained on quantized weights
_OF_4_BIT_WEIGHTS = ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "llm_int8_skip_modules")
_OF_8_BIT_WEIGHTS = ("load_in_8bit", "llm_int8_threshold", "llm_int8_skip_modules")
_BLOCK, _SCALES_PER_BLOCK = 64, 256


def fields_for(kind: str) -> dict[str, Any]:
    """`BitsAndBytesConfig`'s, for one of `TYPES`."""
    return {"load_in_8bit": True} if kind == "int8" else {"bnb_4bit_quant_type": kind}


def type_of(settings: Mapping[str, Any]) -> str:
    return "int8" if settings.get("load_in_8bit") else str(settings.get("bnb_4bit_quant_type", "fp4"))


def is_trainable(settings: Mapping[str, Any]) -> bool:
    is_frozen_in_8_bits = settings.get("load_in_8bit") and not settings.get("llm_int8_has_fp16_weight")
    return bool(settings.get("load_in_4bit") or is_frozen_in_8_bits)


def bitsandbytes_config(asked: str | Mapping[str, Any], dtype: torch.dtype) -> BitsAndBytesConfig:
    """From a type's name, or the class's fields. What they leave out is as in the QLoRA paper."""
    fields = fields_for(asked) if isinstance(asked, str) else dict(asked)
    known = {*inspect.signature(BitsAndBytesConfig).parameters, EXPERTS} - {"kwargs"}
    refuse_unknown_keys(fields, sorted(known), "quantization")
    has_experts = checked(StrictBool, fields.pop(EXPERTS, True), f"quantization.{EXPERTS}")
    defaults = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    try:
        config = BitsAndBytesConfig(
            **fields if fields.get("load_in_8bit") else {"load_in_4bit": True, **defaults, **fields}
        )
    except (TypeError, ValueError, AttributeError) as error:
        raise FlashPipeError(f"The quantization settings are not valid: {error}") from error
    _require_trainable(config.to_dict(), "quantization")
    if not has_experts:
        setattr(config, EXPERTS, False)
    return config


def settings_to_load_with(config: PreTrainedConfig, asked: Any) -> Any:
    """`asked` is the caller's `quantization_config`. Refuses what can't be trained."""
    stored = stored_settings(config)
    if isinstance(asked, Mapping):
        asked = BitsAndBytesConfig.from_dict(dict(asked))
    is_mxfp4 = is_in_mxfp4(config)  # gpt-oss, whose kernels have no backward
    if asked is None and is_mxfp4:
        asked = Mxfp4Config(dequantize=True)
    if stored and getattr(asked, "dequantize", False):
        return asked
    if is_mxfp4 and not getattr(asked, "load_in_4bit", False):
        raise FlashPipeError("The model is stored in MXFP4, and trains dequantized, or in nf4 or fp4. Ask for those.")
    if stored and not is_mxfp4:
        _require_trainable(stored, "The model")
    if asked is not None:
        _require_trainable(asked.to_dict(), "quantization_config")
    if (stored or asked) and not is_bitsandbytes_available():
        raise FlashPipeError("Quantized weights need bitsandbytes. Run: pip install 'hf_flashpipe[quantization]'")
    return asked


def prepare_to_load(model: PreTrainedModel, asked: Any, device: torch.device) -> None:
    """Gives a model without weights its quantized layers. `asked` is from `settings_to_load_with`."""
    reader = None
    if is_in_mxfp4(model.config) and isinstance(asked, BitsAndBytesConfig):
        # The loader takes one quantizer, which must unpack the checkpoint. Its results are quantized as they arrive.
        reader = quantize_layers(model, Mxfp4Config(dequantize=True), device)
        vars(model.config).pop("quantization_config", None)
    quantizer = quantize_layers(model, asked, device)
    vars(model)["flashpipe_quantizer"] = reader or quantizer
    await_4_bits(model, stored_settings(model.config))


def require_trainable(model: PreTrainedModel) -> None:
    """For a model that the user has loaded."""
    if stored := stored_settings(model.config):
        _require_trainable(stored, "The model")


def stored_settings(config: PreTrainedConfig) -> dict[str, Any]:
    found = getattr(config, "quantization_config", None) or getattr(config.get_text_config(), "quantization_config", {})
    return found.to_dict() if hasattr(found, "to_dict") else dict(found or {})


def is_in_mxfp4(config: PreTrainedConfig) -> bool:
    return stored_settings(config).get("quant_method") == "mxfp4"


def write_base_quantization(config: PreTrainedConfig, folder: Path) -> None:
    """PEFT's own config doesn't say which weights its adapter met."""
    if is_trainable(settings := stored_settings(config)):
        names = _OF_8_BIT_WEIGHTS if settings.get("load_in_8bit") else _OF_4_BIT_WEIGHTS
        fields = {name: settings[name] for name in names if settings.get(name) is not None}
        fields |= {EXPERTS: True} if has_4_bit_experts(config) else {}
        (folder / BASE_QUANTIZATION).write_text(json.dumps(fields, indent=2) + "\n", "utf-8")


def bytes_per_weight(settings: Mapping[str, Any]) -> float | None:
    """With the scales. None unless these are settings for 4 or 8 bits."""
    if not settings.get("load_in_4bit"):
        return 1.0 if settings.get("load_in_8bit") else None  # whose scale for each row is next to nothing
    return 0.5 + (1 + 4 / _SCALES_PER_BLOCK if settings.get("bnb_4bit_use_double_quant") else 4) / _BLOCK


def warn_of_whole_experts(model: PreTrainedModel) -> None:
    settings, whole = stored_settings(model.config), list(fused_experts(model).values())
    if whole and is_trainable(settings) and settings.get(EXPERTS, True) and not has_4_bit_experts(model.config):
        warnings.warn(
            f"The experts' {sum(map(torch.numel, whole)):,} weights stay in {whole[0].dtype}, and the plan allows for "
            "that. They are quantized in 4 bits only, if flashpipe loads the model, and if they go through "
            "transformers' ExpertsInterface.",
            stacklevel=1,
        )


def dequantize_to_host(model: PreTrainedModel) -> None:
    """A layer at a time, as the device has no room for them all."""
    for name, module in list(model.named_modules()):
        if is_quantized_linear(module):
            assert isinstance(module, nn.Linear)
            if is_8bit(module.weight):
                share_scales(module)
            plain = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
            weight = dequantize(module.weight, model.dtype).cpu()
            if vars(module).get("source_cls", nn.Linear) is not nn.Linear:  # GPT-2's Conv1D
                plain = vars(module)["source_cls"](module.out_features, module.in_features)
                weight = weight.T.contiguous()
            plain.weight = nn.Parameter(weight, requires_grad=False)
            plain.bias = module.bias
            model.set_submodule(name, plain)
    dequantize_experts_to_host(model)
    nn.Module.to(model, "cpu")
    forget_stored_form(model)
    vars(model.config).pop("quantization_config", None)
    for attribute in ("hf_quantizer", "is_quantized", "quantization_method", "is_loaded_in_4bit", "is_loaded_in_8bit"):
        vars(model).pop(attribute, None)


def _require_trainable(settings: Mapping[str, Any], subject: str) -> None:
    method = settings.get("quant_method", "bitsandbytes")
    if (method := getattr(method, "value", method)) != "bitsandbytes" or not is_trainable(settings):
        how = "bitsandbytes, but not as frozen 4-bit or 8-bit weights" if method == "bitsandbytes" else method
        raise FlashPipeError(
            f"{subject} is quantized with {how}, which a pipeline can't train. Start from the unquantized weights, "
            "and for 4 bits add `quantization: nf4` or BitsAndBytesConfig(load_in_4bit=True)."
        )
    if (kind := type_of(settings)) not in TYPES:
        raise FlashPipeError(f"{subject} asks for the type {kind!r}. Use one of: {', '.join(TYPES)}.")
