"""A model's dimensions, as the planner's estimates take them."""

import copy

import torch
from torch import nn
from transformers import PreTrainedConfig

from hf_flashpipe.kernels.loss import LOGITS_PER_CHUNK
from hf_flashpipe.models.empty import build_empty_model
from hf_flashpipe.models.families import Family
from hf_flashpipe.planner.estimate import Shape


def shape_of(config: PreTrainedConfig) -> Shape:
    """What sets families apart is read from a layer that has no weights."""
    family, shallow = Family.of(config), copy.deepcopy(config)
    shallow.num_hidden_layers = 1
    with torch.device("meta"):
        layer = build_empty_model(shallow, torch.float32).get_submodule(family.layers[0])
    linears = [module for module in layer.modules() if isinstance(module, nn.Linear)]
    norms = {name: len(p) for name, p in layer.named_parameters() if p.ndim == 1 and name.endswith(".weight")}
    outer = sum(size for name, size in norms.items() if name.count(".") == 1)  # the others are attention's own

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    query_width, key_width = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
    on_inputs, on_heads = 2 * config.hidden_size, (query_width + key_width) * (sum(norms.values()) > outer)
    window, types = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    return Shape(
        config.hidden_size,
        config.intermediate_size,
        query_width,
        key_width,
        config.vocab_size,
        linears=tuple((linear.in_features, linear.out_features) for linear in linears),
        windows=tuple(None if kind == "full_attention" else window for kind in types or family.layers),
        names=family.modules(),
        tied=bool(config.tie_word_embeddings),
        biases=sum(linear.out_features for linear in linears if linear.bias is not None),
        norm_weights=sum(norms.values()),
        normalised=(on_inputs, outer - on_inputs + on_heads),
        logits_per_chunk=LOGITS_PER_CHUNK,
        normalises_outputs=outer > on_inputs,
        caps_logits=getattr(config, "final_logit_softcapping", None) is not None,
    )
