"""Which models can be cut exactly, and what their parts are called."""

from dataclasses import dataclass
from typing import Self, cast

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.transformers_private import declared_parts

# Each is an embedding, a chain of layers, a norm and a linear head, with nothing else between them. Gemma's scale is
# inside its embedding module, and the objective applies its cap on the logits.
CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "phi3": "Phi3ForCausalLM",
}


@dataclass(frozen=True)
class Family:
    """The names of a model's parts, in the order in which they run."""

    embedding: str
    layers: tuple[str, ...]
    norm: str
    head: str

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        embedding, layers, norm, head = declared_parts(config)
        return cls(embedding, tuple(f"{layers}.{index}" for index in range(config.num_hidden_layers)), norm, head)

    def modules(self, span: range | None = None) -> tuple[str, ...]:
        """Those of the chunk that holds these layers; by default, of the whole model."""
        span = span or range(len(self.layers))
        before, after = (self.embedding,) * (span.start == 0), (self.norm, self.head) * (span.stop == len(self.layers))
        return (*before, *self.layers[span.start : span.stop], *after)

    def is_tied(self, model: nn.Module) -> bool:
        embedding, head = (set(model.get_submodule(name).parameters()) for name in (self.embedding, self.head))
        return not embedding.isdisjoint(head)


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


def refuse_own_loss(model: PreTrainedModel) -> None:
    if model.loss_function is not ForCausalLMLoss:
        raise FlashPipeError(
            "The model has a loss_function of its own, which needs whole logits. A pipeline never holds those, and "
            "computes plain cross-entropy. Leave loss_function and loss_type as they were."
        )


def without_adapters(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside a PEFT wrapper, or the model itself."""
    return cast(PreTrainedModel, getattr(model, "get_base_model", lambda: model)())


def embedding_weight(model: PreTrainedModel) -> Tensor:
    """With adapters on the embedding it may be computed, and so be no parameter."""
    return cast(Tensor, model.get_input_embeddings().weight)
