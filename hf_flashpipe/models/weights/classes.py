"""Which class a checkpoint is loaded as."""

from typing import Any

from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.transformers_private import class_for

_AUTO = "AutoModelForCausalLM"


def require_known(name: str, stored: dict[str, Any], trusted: bool) -> None:
    """Before AutoConfig, which would offer to run an unknown architecture's code."""
    if (kind := stored.get("model_type")) in CONFIG_MAPPING or (trusted and "auto_map" in stored):
        return
    if "auto_map" in stored:
        raise FlashPipeError(
            f"{name} comes with code of its own. Read that, and set trust_remote_code to true to run it."
        )
    if kind is None:
        raise FlashPipeError(f"{name} has no model_type. Give a model's config.json, its folder, or its hub name.")
    raise FlashPipeError(f"{name} has the model_type {kind}, which this transformers doesn't know. Upgrade that.")


def model_class(name: str, config: PreTrainedConfig, trusted: bool, **hub_options: Any) -> type[PreTrainedModel]:
    """The one that saved it, so that a vision checkpoint stays one."""
    if trusted and (reference := getattr(config, "auto_map", {}).get(_AUTO)):
        remote: Any = get_class_from_dynamic_module(reference, name, **hub_options)
        remote.register_for_auto_class(_AUTO)
        return remote
    mappings: tuple[Any, ...] = MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kinds = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    kinds.sort(key=lambda kind: kind.config_class is not type(config))
    stored = next(iter(config.architectures or ()), "")
    fitting = [kind for kind in kinds if kind.__name__ == stored] or kinds * (not stored or stored.endswith("CausalLM"))
    if not fitting:
        raise FlashPipeError(
            f"{name} is a {stored or 'model'} (model_type {config.model_type}), but a pipeline trains causal language "
            "models. Choose one that AutoModelForCausalLM loads, or in your own code give load_model an auto_class."
        )
    return fitting[0]


def other_model_class(name: str, config: PreTrainedConfig, auto_class: Any) -> type[PreTrainedModel]:
    """The one that an auto class, such as `AutoModelForSequenceClassification`, gives for the config."""
    if (kind := class_for(auto_class, config)) is None:
        raise FlashPipeError(
            f"auto_class is {getattr(auto_class, '__name__', repr(auto_class))}, which has no model for {name} "
            f"(model_type {config.model_type}). Give one of transformers' auto classes that loads it."
        )
    return kind


def loader_of(kind: type[PreTrainedModel], config: PreTrainedConfig) -> str:
    """The name in transformers of the auto class that gives `kind`. For a vision model, the causal one may not."""
    vision: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_vision = config.get_text_config() is not config and type(config) in vision and vision[type(config)] is kind
    return "AutoModelForImageTextToText" if is_vision else _AUTO
