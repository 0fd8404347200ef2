"""A model's dimensions, as the planner's estimates take them."""

from transformers import PreTrainedConfig

from hf_flashpipe.kernels.loss import LOGITS_PER_CHUNK
from hf_flashpipe.models.families import module_names
from hf_flashpipe.planner.estimate import Shape


def shape_of(config: PreTrainedConfig) -> Shape:
    layers, hidden, wide = config.num_hidden_layers, config.hidden_size, config.intermediate_size
    head_dim = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    query_width, key_width = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
    family, projected = config.model_type, query_width + 2 * key_width
    is_gemma, normalises_heads = family.startswith("gemma"), family in ("qwen3", "gemma3_text")

    biases = projected * (family == "qwen2") + (projected + hidden) * getattr(config, "attention_bias", False)
    biases += (2 * wide + hidden) * getattr(config, "mlp_bias", False)
    after_blocks = 2 * hidden * is_gemma  # Gemma also normalises what attention and the MLP return
    window, types = getattr(config, "sliding_window", None), getattr(config, "layer_types", None) or [None] * layers
    return Shape(
        hidden,
        wide,
        query_width,
        key_width,
        config.vocab_size,
        windows=tuple(None if kind == "full_attention" else window for kind in types),
        names=module_names(range(layers), layers),
        tied=bool(config.tie_word_embeddings),
        biases=biases,
        norm_weights=2 * hidden + after_blocks + 2 * head_dim * normalises_heads,
        normalised=(2 * hidden, after_blocks + (query_width + key_width) * normalises_heads),
        logits_per_chunk=LOGITS_PER_CHUNK,
        scales_in_float32=is_gemma,
        normalises_outputs=is_gemma,
        fuses_projections=family == "phi3",
        caps_logits=getattr(config, "final_logit_softcapping", None) is not None,
    )
