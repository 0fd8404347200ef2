"""A model of the same class and depth as the user's, but narrow, and with random weights.

It keeps all its layers, as configs describe those in lists and patterns of their own.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import RANDOMNESS, has_a_tower, layer_configs
from hf_flashpipe.models.pictures.examples import first_side, patches_per_side
from hf_flashpipe.models.rotary import follows_the_batch

VOCABULARY = 64
_HIDDEN, _HEADS, _MOST_WEIGHTS = 32, 4, 2**26
_ALL_EXPERTS = r"(moe_)?(num|n)_(local_|routed_)?experts"
_ALL_HEADS = r"(\w+_)?(heads|n_head)"
_EXPERTS_PER_TOKEN = r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts"
_RECURRENT_SIZES = r"\w*(d_state|state_size|dt_rank|time_step_rank|chunk_size)|linear_(\w+_)?head_dim"
# The most that each field may be. Lengths are cut until a short document passes them.
_LIMITS = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"\w+_token_id": VOCABULARY - 1,
    r"index_n_heads": 64,  # with few, its scores would often tie at zero
    r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size|lora_rank)|n_inner|dff|lru_width": 24,
    r"(\w+_)?(num|n)_(key_value|kv|key)_heads|num_query_groups|index_num_heads": 2,
    _ALL_HEADS: _HEADS,
    r"(\w+_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    rf"{_EXPERTS_PER_TOKEN}|(mamba_)?n_groups?|num_expert_group": 2,
    r"topk_group": 1,
    _RECURRENT_SIZES: 8,
    r"rotary_dim": 8,
    r"sliding_window|\w*window_size|local_attention|index_topk|floor_scale": 4,
    r"max_position_embeddings|n_positions|max_seq_len": 64,
}
# A card's kernels want tiles of 16 and more, and strides that are multiples of 8.
_KERNEL_HIDDEN, _KERNEL_LIMITS = 64, _LIMITS | {_ALL_HEADS: 8, _RECURRENT_SIZES: 64}
_TOWER_LIMITS = {r"hidden_size|embed_dim": _HIDDEN, r"num_\w*heads": _HEADS, r"head_dim": _HIDDEN // _HEADS}
_TOWER_LIMITS |= {r"\w*intermediate_size|mlp_dim|projector_\w+_(size|dim)": 32, r"position_embedding_size": 64}
# These are the text model's width wherever they equal it.
_OF_THE_TEXT = r"word_embed_proj_dim|(out|text)_hidden_size|projection_dim"
_ROTARY_LENGTH = 8  # beyond which frequencies that follow the batch change


def tiny_configs(config: PreTrainedConfig, for_kernels: bool = False) -> Iterator[PreTrainedConfig]:
    """Fields constrain each other in ways that only the model knows, so each of these keeps more than the last."""
    text = config.get_text_config()
    least_hidden, limits = (_KERNEL_HIDDEN, _KERNEL_LIMITS) if for_kernels else (_HIDDEN, _LIMITS)
    heads = getattr(layer_configs(text, 1)[0], "num_attention_heads", None)
    by_heads = (
        text.hidden_size // heads * min(heads, limits[_ALL_HEADS]) if isinstance(heads, int) else text.hidden_size
    )
    narrowest = [min(least_hidden, text.hidden_size)] if by_heads > least_hidden else []
    for hidden in (*narrowest, by_heads, None):
        tiny = copy.deepcopy(config)
        vars(tiny).pop("quantization_config", None)
        _calm(tiny.get_text_config())
        if hidden is not None:
            _narrow(tiny.get_text_config(), hidden, limits)
        if has_a_tower(tiny):
            _narrow_tower(tiny, text.hidden_size, keeps_width=hidden is None)
        if for_kernels:
            _route_to_all(tiny.get_text_config())
        yield tiny


def structure_of(model: nn.Module) -> set[str]:
    """The names of its weights. A tiny copy has fewer experts, so only the layers keep their numbers."""
    return {re.sub(r"(?<=experts\.)\w*\d+", "", name) for name, _ in model.named_parameters()}


def fill_randomly(module: nn.Module) -> None:
    """With no zeros, which would hide a path. Tied weights stay tied, as each keeps its identity."""
    empty = [parameter for parameter in module.parameters() if parameter.is_meta]
    if (size := sum(parameter.numel() for parameter in empty)) > _MOST_WEIGHTS:
        raise FlashPipeError(
            f"its config's sizes have names that flashpipe doesn't know, which leaves {size:,} weights"
        )
    for parameter in empty:
        values = torch.randn(parameter.shape)
        if not isinstance(module, nn.Embedding):  # beside which layers change little, and so don't magnify rounding
            values = values * max(parameter.shape[1:]) ** -0.5 / 2 if parameter.ndim > 1 else 0.5 + values / 8
        torch.utils.swap_tensors(parameter, nn.Parameter(values.to(parameter.dtype), parameter.requires_grad))


def _calm(config: PreTrainedConfig) -> None:
    """No chance, and a cap and a balancing loss that are large enough to show."""
    fields = vars(config)
    fields.update({name: 0.0 for name, rate in fields.items() if RANDOMNESS.search(name) and isinstance(rate, float)})
    fields.update(
        {name: 1.0 for name in ("final_logit_softcapping", "router_aux_loss_coef") if fields.get(name) is not None}
    )
    fields.update(
        dict.fromkeys({"output_router_logits", "output_attentions", "output_hidden_states"} & set(fields), False)
    )


def _route_to_all(config: PreTrainedConfig) -> None:
    """In half precision, rounding would send some tokens to other experts."""
    fields = vars(config)
    counts = [value for name, value in fields.items() if re.fullmatch(_ALL_EXPERTS, name) and type(value) is int]
    for name, value in fields.items():
        if counts and type(value) is int and re.fullmatch(_EXPERTS_PER_TOKEN, name):
            fields[name] = max(counts)
    if fields.get("topk_group") and fields.get("n_group"):
        fields["topk_group"] = fields["n_group"]


def _narrow(config: PreTrainedConfig, hidden: int, limits: dict[str, int]) -> None:
    """Heads keep their size, on which the rotary settings depend."""
    by_layer = config.to_dict().get("per_layer_config")
    config.per_layer_config = None
    fields, was_grouped = vars(config), _groups_heads(config)
    fields.update(_limited(fields, limits) | _following_the_text(fields, config.hidden_size, hidden))
    config.hidden_size = hidden
    if not was_grouped and "num_key_value_heads" in fields:
        config.num_key_value_heads = config.num_attention_heads
    if by_layer:
        config.per_layer_config = {layer: _limited(overrides, limits) for layer, overrides in by_layer.items()}
    if "mamba_n_heads" in fields:  # whose heads must fill the widened state
        inner = fields["mamba_d_ssm"] = fields.get("mamba_d_ssm") and hidden
        fields["mamba_d_head"] = (inner or hidden * fields["mamba_expand"]) // fields["mamba_n_heads"]
    elif {"expand", "num_heads"} <= set(fields):
        fields["head_dim"] = int(hidden * fields["expand"]) // fields["num_heads"]
    if follows_the_batch(rope := fields.get("rope_parameters") or fields.get("rope_scaling") or {}):
        for settings in (fields, rope, *(value for value in rope.values() if isinstance(value, dict))):
            settings.update(dict.fromkeys({"original_max_position_embeddings"} & set(settings), _ROTARY_LENGTH))
        config.max_position_embeddings = _ROTARY_LENGTH


def _narrow_tower(config: Any, text_width: int, *, keeps_width: bool) -> None:
    """A picture of a fixed size becomes four tokens."""
    tower, text = config.vision_config, config.get_text_config()
    _calm(tower)
    config.image_token_id = text.vocab_size - 1
    if keeps_width:
        return
    for fields in (vars(config), vars(tower)):
        following = _following_the_text(fields, text_width, text.hidden_size)
        if "embed_dim" in fields:  # beside which hidden_size is that of the output
            following["hidden_size"] = text.hidden_size
        fields.update(_limited(fields, _TOWER_LIMITS) | following)
    if getattr(tower, "image_size", None) and getattr(tower, "patch_size", None):
        if "mm_tokens_per_image" in vars(config):
            tower.image_size, config.mm_tokens_per_image = 4 * tower.patch_size, 4
        side = first_side(tower.patch_size) * patches_per_side(config) * (4 if tower.model_type == "pixtral" else 2)
        tower.image_size = side if isinstance(tower.image_size, int) else [side, side]


def _following_the_text(fields: dict[str, Any], width: int, narrowed: int) -> dict[str, int]:
    return {name: narrowed for name, value in fields.items() if re.fullmatch(_OF_THE_TEXT, name) and value == width}


def _groups_heads(config: PreTrainedConfig) -> bool:
    return getattr(config, "num_key_value_heads", None) not in (None, getattr(config, "num_attention_heads", None))


def _limited(fields: dict[str, Any], limits: dict[str, int]) -> dict[str, Any]:
    def limit(name: str) -> int | None:
        return next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, name)), None)

    return {name: _at_most(value, limit(name)) for name, value in fields.items()}


def _at_most(value: Any, limit: int | None) -> Any:
    if isinstance(value, list):
        return [_at_most(item, limit) for item in value]
    return min(value, limit) if limit and type(value) is int else value
