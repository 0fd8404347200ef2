"""Which models can be cut exactly, and what their parts are called."""

from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from hf_flashpipe.errors import FlashPipeError

# Each is an embedding, a chain of layers, a norm and a linear head, with nothing else between them. Gemma's scale is
# inside its embedding module, and `ModelStage` applies its cap on the logits.
CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "phi3": "Phi3ForCausalLM",
}
EMBEDDING, LAYER, NORM, HEAD = "model.embed_tokens", "model.layers.{}", "model.norm", "lm_head"


def check_architecture(name: str, model_type: str | None, classes: list[str] | None) -> None:
    if model_type not in CLASSES or (classes and CLASSES[model_type] not in classes):
        raise FlashPipeError(
            f"{name} is a {classes[0] if classes else 'model'} (model_type {model_type}), an architecture that "
            f"flashpipe can't cut into stages. Use one of the supported ones: {', '.join(CLASSES.values())}."
        )


def check_config(config: PreTrainedConfig) -> None:
    """Refuse the settings under which micro-batches of documents would not give the whole batch's result."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [settings for settings in rope.values() if isinstance(settings, dict)]
    for rope_type in {settings.get("rope_type") for settings in by_layer_type or [rope]} & {"dynamic", "longrope"}:
        raise FlashPipeError(
            f"The model's rope_type is {rope_type!r}, whose frequencies follow the longest row of a batch, so "
            "micro-batches would change its result. Use a fixed type, such as 'yarn' or 'llama3'."
        )
    if getattr(config, "quantization_config", None) is not None:
        raise FlashPipeError("The model is quantized, which a pipeline doesn't support. Use its unquantized weights.")
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
        raise FlashPipeError("The model's config asks for attention both ways. A pipeline trains causal models only.")


def without_adapters(model: nn.Module) -> Any:
    """The transformers model inside a PEFT wrapper, or the model itself."""
    return getattr(model, "get_base_model", lambda: model)()


def module_names(span: range, layers: int) -> tuple[str, ...]:
    """The modules of the stage that holds these layers."""
    before = [EMBEDDING] if span.start == 0 else []
    after = [NORM, HEAD] if span.stop == layers else []
    return (*before, *map(LAYER.format, span), *after)


def quadratic_cost(config: PreTrainedConfig) -> float:
    """A layer's arithmetic on a document is proportional to `length + quadratic_cost * length²`."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    query_width, key_width = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
    weights = config.hidden_size * (2 * query_width + 2 * key_width + 3 * config.intermediate_size)
    return query_width / weights
