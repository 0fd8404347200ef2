"""Models whose parameters take no memory until a stage needs them."""

import copy

import torch
from accelerate import init_empty_weights
from transformers import PreTrainedConfig, PreTrainedModel

from hf_flashpipe.models.attention import NAME
from hf_flashpipe.models.families import Family, decoder_of
from hf_flashpipe.models.transformers_private import attention_of, from_config, set_attention_of_copied_layers


def build_empty_model(
    kind: type[PreTrainedModel], config: PreTrainedConfig, dtype: torch.dtype, attention: str | None = None
) -> PreTrainedModel:
    """Parameters are on the meta device. Buffers are real: checkpoints don't hold the rotary frequencies."""
    with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
        model = from_config(kind, copy.deepcopy(config), dtype=dtype, attn_implementation=attention)
    model.tie_weights()  # each assignment above made a new parameter
    return model.eval()


def empty_like(model: PreTrainedModel) -> PreTrainedModel:
    """Whole, and with neither adapters nor quantization."""
    empty = build_empty_model(type(model), model.config, model.dtype)
    Family.of(model).attach_to(empty)
    use_attention(empty)
    return empty


def use_attention(model: PreTrainedModel) -> None:
    """Ours in the text model, where that gives the same result. A vision tower keeps what it has."""
    decoder = decoder_of(model)
    if not Family.of(model).keeps_attention:
        decoder.set_attn_implementation(NAME)
        assert attention_of(decoder) == NAME, "transformers only warns where it can't"
    elif attention_of(decoder) == NAME:
        decoder.set_attn_implementation("eager")
    set_attention_of_copied_layers(decoder)
