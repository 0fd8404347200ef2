"""PEFT adapters on a model that is already cut into stages."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_flashpipe.distributed.ranks import gather_objects, private_randomness
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.experts.four_bits import quantized_stacks
from hf_flashpipe.models.experts.lora import take_over_expert_adapters
from hf_flashpipe.models.families import Family, without_adapters
from hf_flashpipe.models.placeholders import Skipped, whole_again
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.models.weights.quantization import dequantize_to_host, stored_settings
from hf_flashpipe.patches.peft import around_injection
from hf_flashpipe.runtime.cut_model import count_change, own_part_only
from hf_flashpipe.runtime.layers.quantized import is_quantized_linear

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
    around_injection(_injecting)
    take_over_expert_adapters()


@contextlib.contextmanager
def _injecting(model: nn.Module) -> Iterator[None]:
    with own_part_only(), whole_again(model):
        yield
    count_change(model)


def adapted_for_planning(pretrained: Pretrained, config: "PeftConfig") -> PreTrainedModel:
    """Without weights. The adapters come before the quantization, as PEFT may want to read a quantized weight."""
    adapted = without_adapters(add_adapters(pretrained.empty_model(quantized=False), copy.deepcopy(config), seed=0))
    pretrained.freeze_tower(adapted)
    if pretrained.is_quantized:
        quantized = pretrained.empty_model()
        for name, experts, attribute in quantized_stacks(quantized):
            own = adapted.get_submodule(name.rpartition(".")[0])
            setattr(getattr(own, "get_base_layer", lambda own=own: own)(), attribute, getattr(experts, attribute))
        for name, module in quantized.named_modules():
            if is_quantized_linear(module):
                with contextlib.suppress(AttributeError):  # inside a copy that is trained whole
                    is_adapted = hasattr(adapted.get_submodule(name), "base_layer")
                    adapted.set_submodule(f"{name}.base_layer" if is_adapted else name, module)
    return adapted


@own_part_only()
def merge_adapters(model: "PeftModel") -> PreTrainedModel:
    """Collective. A tied head stays tied if it ends up equal to the embedding."""
    from peft.utils import ModulesToSaveWrapper

    if stored_settings(model.config):
        model = _on_dequantized_weights(model)
    base = without_adapters(model)
    family, was_tied = Family.of(base), getattr(base.config, "tie_word_embeddings", False)
    holds_head = not isinstance(head := base.get_submodule(family.head), Skipped)
    layer = getattr(head, "base_layer", head)
    if was_tied and holds_head and isinstance(layer, nn.Linear):  # or one side's update would reach the other
        layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    for module in base.modules():
        if isinstance(module, ModulesToSaveWrapper):  # whose copy may have been trained in float32
            dtypes = [weight.dtype for weight in module.original_module.parameters() if weight.is_floating_point()]
            module.modules_to_save.to(*dtypes[:1] or [base.dtype])
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(tie_word_embeddings|tied)")
            merged = model.base_model.merge_and_unload()
    except (ValueError, TypeError, NotImplementedError, AttributeError) as error:
        raise FlashPipeError(f"PEFT can't merge this adapter: {error}. Load it beside its base model.") from error
    if was_tied:
        embedding, head = merged.get_submodule(family.embedding), merged.get_submodule(family.head)
        is_tied = all(gather_objects(not holds_head or torch.equal(embedding.weight, head.weight)))
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = is_tied
        if is_tied and holds_head:
            head.weight = embedding.weight
    count_change(merged)
    return merged


def _on_dequantized_weights(model: "PeftModel") -> "PeftModel":
    """PEFT would quantize the sum again, and round small updates away."""
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    state = get_peft_model_state_dict(model, save_embedding_layers=False)
    tensors, config = {name: tensor.cpu() for name, tensor in state.items()}, copy.copy(model.active_peft_config)
    if hasattr(config, "init_lora_weights"):
        config.init_lora_weights = True  # others would change the base again
    dequantize_to_host(base := model.base_model.unload())
    model = add_adapters(base, config, seed=0)
    set_peft_model_state_dict(model, tensors)
    return model


def token_rows(config: PreTrainedConfig, family: Family, tokens: list[int]) -> list[int] | dict[str, list[int]]:
    """`trainable_token_indices` for these tokens, in the embedding and in the head."""
    if getattr(config, "tie_word_embeddings", False):
        return tokens
    return {name.rpartition(".")[2]: tokens for name in (family.embedding, family.head)}
