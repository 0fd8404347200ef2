"""Models whose parameters take no memory until a stage needs them."""

import copy

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from hf_flashpipe.models.attention import NAME


def build_empty_model(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """Parameters are on the meta device. Buffers are real: checkpoints don't hold the rotary frequencies."""
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype, attn_implementation=NAME)
    model.tie_weights()  # each assignment above made a new parameter
    return model.eval()
