"""PEFT adapters on a model that is already cut into stages."""

import contextlib
import copy
import dataclasses
from typing import TYPE_CHECKING

from transformers import PreTrainedConfig, PreTrainedModel

from hf_flashpipe.distributed.ranks import private_randomness
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.layers.quantized import is_4bit_linear
from hf_flashpipe.models.families import Family, without_adapters
from hf_flashpipe.models.placeholders import whole_again
from hf_flashpipe.weights.loading import Pretrained
from hf_flashpipe.weights.peft_private import around_injection
from hf_flashpipe.weights.quantization import dequantize_to_host, stored_settings

if TYPE_CHECKING:  # importing PEFT takes seconds
    from peft import PeftConfig, PeftModel


def add_adapters(model: PreTrainedModel, config: "PeftConfig", seed: int | None) -> "PeftModel":
    """`get_peft_model`, with the adapters and the config that the whole model would get from `seed`, if given."""
    from peft import get_peft_model

    show_peft_whole_models()
    try:
        with contextlib.nullcontext() if seed is None else private_randomness(seed, model.device):
            return get_peft_model(model, config)
    except (ValueError, TypeError, IndexError) as error:
        raise FlashPipeError(f"PEFT can't add these adapters: {' '.join(str(error).split())}") from error


def show_peft_whole_models() -> None:
    """On a stage alone, PEFT would expand "all-linear" to that stage's layers, fail where it finds no target, and give
    every stage's first layer the same values. So the other stages' modules come back for a moment, without weights.
    """
    around_injection(whole_again)


def adapted_for_planning(pretrained: Pretrained, config: "PeftConfig") -> PreTrainedModel:
    """Without weights. The adapters come before the quantization, as PEFT may want to read a 4-bit weight."""
    adapted = without_adapters(add_adapters(pretrained.empty_model(quantized=False), copy.deepcopy(config), seed=0))
    for name, module in pretrained.empty_model().named_modules() if pretrained.is_quantized else ():
        if is_4bit_linear(module):
            with contextlib.suppress(AttributeError):  # inside a copy that is trained whole
                is_adapted = hasattr(adapted.get_submodule(name), "base_layer")
                adapted.set_submodule(f"{name}.base_layer" if is_adapted else name, module)
    return adapted


def merge_adapters(model: "PeftModel") -> PreTrainedModel:
    """Into a quantized model's dequantized weights. PEFT would quantize the sum again, and round small updates away."""
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    if not stored_settings(model.config):
        return model.merge_and_unload()
    tensors = {
        name: tensor.cpu() for name, tensor in get_peft_model_state_dict(model, save_embedding_layers=False).items()
    }
    config = dataclasses.replace(model.active_peft_config, init_lora_weights=True)  # others would change the base again
    dequantize_to_host(base := model.unload())
    model = add_adapters(base, config, seed=0)
    set_peft_model_state_dict(model, tensors)
    return model.merge_and_unload()


def token_rows(config: PreTrainedConfig, family: Family, tokens: list[int]) -> list[int] | dict[str, list[int]]:
    """`trainable_token_indices` for these tokens, in the embedding and in the head."""
    if getattr(config, "tie_word_embeddings", False):
        return tokens
    return {name.rpartition(".")[2]: tokens for name in (family.embedding, family.head)}


def adapts_one_side_of_a_tie(model: PreTrainedModel) -> bool:
    """Whether merging would have to part a whole model's head from the embedding that it is tied to."""
    family = Family.of(model)
    sides = map(model.get_submodule, (family.embedding, family.head))
    names = [name for side in sides for name, _ in side.named_parameters(prefix="side")]
    tied = getattr(model.config, "tie_word_embeddings", False)
    return bool(tied) and any(".lora_" in name or ".modules_to_save." in name for name in names)
