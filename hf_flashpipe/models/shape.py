"""A model's dimensions, as the planner's estimates take them."""

import itertools
import math
import re
from dataclasses import replace

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_flashpipe.kernels.loss import LOGITS_PER_CHUNK
from hf_flashpipe.models.boundaries import widths_at
from hf_flashpipe.models.experts.balancing import experts_per_token
from hf_flashpipe.models.experts.frozen import is_fused
from hf_flashpipe.models.families import Family, Half, layer_configs
from hf_flashpipe.models.pictures.examples import first_side, patches_per_side
from hf_flashpipe.planner.estimate import Heads, LayerShape, Shape, TowerShape
from hf_flashpipe.runtime.layers.grouped import VALUES_AT_A_TIME
from hf_flashpipe.runtime.layers.quantized import count_values, unpacked_shape

_ADAPTER = re.compile(r"lora_|modules_to_save")
_MIXER = re.compile(r"attn|attention|mixer|mamba|conv")
_RECURRENT = re.compile(r"linear|mamba|conv|recurrent")  # in a layer's type
_USUAL_PICTURE, _USUAL_TOWER_WIDTH = 256, 1024  # in tokens and in values, where a config doesn't say


def shape_of(model: PreTrainedModel) -> Shape:
    """`model` is whole. It needs no weights, and its adapters are left out."""
    family, config = Family.of(model), model.config.get_text_config()

    def sizes(names: tuple[str, ...]) -> tuple[tuple[str, int], ...]:
        return tuple((name, sum(p.numel() for p in model.get_submodule(name).parameters())) for name in names)

    configs = layer_configs(config, len(family.layers))
    attentions = [nn.ModuleDict(_children(model, first)) for first, _ in family.halves]
    layers = itertools.zip_longest(map(model.get_submodule, family.layers), layer_types(model), configs, attentions)
    return Shape(
        config.hidden_size,
        config.vocab_size,
        layers=tuple(itertools.starmap(_with_attention, layers)),
        names=(family.embedding, *family.layers, family.head),
        before=sizes(family.before),
        after=sizes(family.after),
        idle=sizes(family.non_text_modules),
        tied=family.predicts_tokens and bool(getattr(model.config, "tie_word_embeddings", False)),
        logits_per_chunk=LOGITS_PER_CHUNK,
        values_dequantized=VALUES_AT_A_TIME,
        caps_logits=family.caps_logits,
        halves=tuple((first.name, second.name) for first, second in family.halves),
        packs=family.packs,
        takes_slices=family.slicing_fault is None,
        tower=tower_shape(model) if family.sight else None,
        passed=() if family.passes_only_a_stream else tuple(passed_width(model, n + 1) for n in range(len(configs))),
    )


def tower_shape(model: PreTrainedModel) -> TowerShape:
    sizes = {
        name: sum(map(count_values, model.get_submodule(name).parameters()))
        for name in Family.of(model).picture_modules
    }
    config, merged = model.config.vision_config, patches_per_side(model.config)
    has_one_size = getattr(config, "image_size", None) and config.model_type != "pixtral"
    return TowerShape(
        tuple(sorted(sizes, key=sizes.__getitem__, reverse=True)),
        sum(sizes.values()),
        layers=getattr(config, "depth", None) or getattr(config, "num_hidden_layers", 0),
        width=getattr(config, "embed_dim", None) or getattr(config, "hidden_size", _USUAL_TOWER_WIDTH),
        patches_per_token=merged**2,
        tokens=(first_side(config.image_size) // first_side(config.patch_size) // merged) ** 2
        if has_one_size
        else _USUAL_PICTURE,
    )


def passed_width(model: PreTrainedModel, layers: int) -> int:
    return sum(widths_at(model, layers).values())


def layer_types(model: PreTrainedModel) -> list[str]:
    """Empty names, where the config gives none."""
    layers, types = Family.of(model).layers, getattr(model.config.get_text_config(), "layer_types", None)
    return list(types) if types and len(types) == len(layers) else [""] * len(layers)


def position_limit(model: PreTrainedModel) -> int | None:
    """Learned positions end somewhere. `model` is whole."""
    before = () if Family.of(model).has_per_layer_inputs else Family.of(model).before  # whose table is of tokens
    is_learned = any(isinstance(model.get_submodule(name), nn.Embedding) for name in before)
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) if is_learned else None


def fused_experts(module: nn.Module) -> dict[str, nn.Parameter]:
    """The weights that stack one matrix for each expert."""
    return {name: p for name, p in module.named_parameters() if len(unpacked_shape(p)) == 3 and "experts." in name}


def _children(model: nn.Module, half: Half) -> dict[str, nn.Module]:
    return {name.rpartition(".")[2]: model.get_submodule(name) for name in half.modules}


def _with_attention(layer: nn.Module, kind: str, config: PreTrainedConfig, attention: nn.Module | None) -> LayerShape:
    half = None if attention is None else _layer_shape(attention, kind, config, is_attention=True)
    return replace(_layer_shape(layer, kind, config), attention=half)


def _layer_shape(layer: nn.Module, kind: str, config: PreTrainedConfig, is_attention: bool = False) -> LayerShape:
    hidden, modules = config.hidden_size, {n: m for n, m in layer.named_modules() if not _ADAPTER.search(n)}
    linears = {name: features for name, module in modules.items() if (features := _features(module))}
    stacks = fused_experts(layer)
    others = {
        name: p
        for name, p in layer.named_parameters()
        if not (_ADAPTER.search(name) or name in stacks or name.removesuffix(".weight") in linears)
    }
    norms = {name: len(p) for name, p in others.items() if p.ndim == 1 and name.endswith(".weight")}
    outer = sum(size for name, size in norms.items() if name.count(".") == 1)  # the others are attention's own

    heads = 0 if _RECURRENT.search(kind) else _first(getattr(config, "num_attention_heads", 0))
    head_dim = getattr(config, "head_dim", None) or hidden // max(1, heads)
    key_heads = heads and _first(getattr(config, "num_key_value_heads", None) or heads)
    on_inputs, on_heads = (2 - is_attention) * hidden, (heads + key_heads) * head_dim * (sum(norms.values()) > outer)

    # Each family stacks them its own way round, but the last leads back to the residual stream.
    widths = [unpacked_shape(stack)[1:].numel() // hidden for stack in stacks.values()]
    expert_linears = [(hidden, width) for width in widths[:-1]] + [(width, hidden) for width in widths[-1:]]
    per_token = experts_per_token(config) if stacks else 0
    downs = [sizes[0] for name, sizes in linears.items() if sizes[1] == hidden and not _MIXER.search(name)]
    return LayerShape(
        hidden,
        intermediate=sum(downs[-1:]) + per_token * sum(widths[-1:]),
        query_width=heads * head_dim,
        key_width=key_heads * head_dim,
        linears=tuple(linears.values()),
        window=None if kind == "full_attention" else getattr(config, "sliding_window", None) or None,
        other_weights=sum(parameter.numel() for parameter in others.values()),
        normalised=(on_inputs, max(0, outer - on_inputs + on_heads)),
        normalises_outputs=outer > on_inputs,
        expert_linears=tuple(expert_linears),
        experts=max((unpacked_shape(stack)[0] for stack in stacks.values()), default=0),
        groups_experts=any(map(is_fused, modules.values())),
        experts_per_token=per_token,
        is_attention=is_attention,
        heads=Heads(heads, key_heads, getattr(config, "qk_head_dim", None) or head_dim),
        state_values=sum(map(_count_state, modules.values())),
    )


def _count_state(mixer: nn.Module) -> int:
    """Of a gated delta rule or a state space model. A convolution's is small beside those."""
    kinds = (("num_v_heads", "head_k_dim", "head_v_dim"), ("intermediate_size", "ssm_state_size"))
    return max(math.prod(getattr(mixer, name, 0) for name in names) for names in kinds)


def _features(module: nn.Module) -> tuple[int, int] | None:
    if isinstance(module, Conv1D):  # GPT-2's linear layer
        return module.nx, module.nf
    return (module.in_features, module.out_features) if isinstance(module, nn.Linear) else None


def _first(value: int | list[int]) -> int:
    return value if isinstance(value, int) else value[0]
