"""Models whose parameters take no memory until a stage needs them."""

import copy
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig

from hf_flashpipe.models.attention import NAME
from hf_flashpipe.runtime.slow_bfloat16 import multiply_in_float32


def build_empty_model(config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    """Parameters are on the meta device. Buffers are real: checkpoints don't hold the rotary frequencies."""
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype, attn_implementation=NAME)
    model.tie_weights()  # each assignment above made a new parameter
    multiply_in_float32(model)
    return model.eval()


def fill(parameter: nn.Parameter, values: Tensor) -> None:
    """Give an empty parameter its values while it stays the same object, so that ties hold."""
    torch.utils.swap_tensors(parameter, nn.Parameter(values, requires_grad=parameter.requires_grad))
