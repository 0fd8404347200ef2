"""A classifier, a reward model or a bare backbone is cut as the language model that has the same layers.

Its head needs no check, as the caller runs that whole, through the model's own forward.
"""

from dataclasses import replace
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from hf_flashpipe.models.empty import build_empty_model
from hf_flashpipe.models.exactness.parts import Uncuttable
from hf_flashpipe.models.families import NO_HEAD, Family, Half


def is_a_decoder(kind: type[PreTrainedModel]) -> bool:
    """A model that generates, or another head on the layers of one. An encoder's causal form doesn't count."""
    model_type = getattr(kind.config_class, "model_type", "")
    is_causal = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return issubclass(kind, GenerationMixin) or is_causal


def language_model_class(kind: type[PreTrainedModel], config: PreTrainedConfig) -> type[PreTrainedModel]:
    if issubclass(kind, GenerationMixin):
        return kind
    if not is_a_decoder(kind) or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise Uncuttable("its layers are not those of a causal language model")
    causal: Any = MODEL_FOR_CAUSAL_LM_MAPPING
    return causal[type(config)]


def with_head_of(kind: type[PreTrainedModel], config: PreTrainedConfig, family: Family) -> Family:
    """`family` is the language model's."""
    model, twin = (build_empty_model(one, config, torch.float32) for one in (kind, language_model_class(kind, config)))
    wanted = type(twin.get_submodule(family.backbone))
    backbone = next((name for name, module in model.named_modules() if type(module) is wanted), None)
    if backbone is None:
        raise Uncuttable(f"it has no {wanted.__name__}, as its language model has")

    def moved(name: str) -> str:
        return f"{backbone}{name.removeprefix(family.backbone)}".removeprefix(".")

    def inside(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(moved(name) for name in names if name.startswith(f"{family.backbone}."))

    weights = [name for name, _ in model.named_parameters() if backbone and not name.startswith(f"{backbone}.")]
    heads = list(dict.fromkeys(name.partition(".")[0] for name in weights))
    if len(heads) > 1 or any("." not in name for name in weights) or "." in backbone:
        raise Uncuttable(f"its weights beside the backbone are not in one module, but in {', '.join(heads)}")
    return replace(
        family,
        backbone=backbone,
        decoder=moved(family.decoder),
        embedding=moved(family.embedding),
        layers=inside(family.layers),
        head=heads[0] if heads else NO_HEAD,
        before=inside(family.before),
        after=inside(family.after),
        non_text_modules=inside(family.non_text_modules),
        sight=family.sight and family.sight._replace(modules=inside(family.sight.modules)),
        routers=tuple((moved(name), place) for name, place in family.routers),
        halves=tuple(
            (Half(moved(a.name), inside(a.modules), a.results), Half(moved(b.name), inside(b.modules), b.results))
            for a, b in family.halves
        ),
        caps_logits=False,
        predicts_tokens=False,
    )
