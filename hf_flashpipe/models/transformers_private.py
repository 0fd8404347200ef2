"""The private parts of transformers that we use."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils.logging import set_tqdm_hook

from hf_flashpipe.errors import FlashPipeError

if TYPE_CHECKING:
    from transformers import TrainingArguments


def accept_attention_name(name: str) -> None:
    """transformers takes any name that contains "flash" for the flash-attn package.

    It would import that, or swap in another kernel for models that list their own. Ours bypasses both.
    """
    original = PreTrainedModel._check_and_adjust_attn_implementation

    @functools.wraps(original)
    def check(model: PreTrainedModel, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        if attn_implementation != name:
            return original(model, attn_implementation, *args, **kwargs)
        if not model._supports_flash_attn or not model._can_set_attn_implementation():
            raise FlashPipeError(
                f"{type(model).__name__} has attention of its own kind, such as a bias on the scores, which {name} "
                'attention can\'t replace. Use attn_implementation="eager".'
            )
        return name

    PreTrainedModel._check_and_adjust_attn_implementation = check  # type: ignore[method-assign, assignment]


def declared_parts(config: PreTrainedConfig) -> list[str]:
    """The modules that transformers lists for a pipeline, in their order. All the layers count as one."""
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return [*(f"{kind.base_model_prefix}.{name}" for name in config.base_model_pp_plan or ()), *kind._pp_plan]


def load_tensors(
    model: PreTrainedModel, tensors: Mapping[str, object], device: torch.device
) -> set[tuple[str, Any, Any]]:
    """As `from_pretrained` does, which reads `tensor[...]` of those that the model has a place for, and no others.

    Returns each that didn't fit: its name, its shape and the model's.
    """
    renames: Any = get_model_conversion_mapping(model)
    config = LoadStateDictConfig(device_map={"": device}, dtype=model.dtype, weight_mapping=renames)
    earlier = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs, disable=True))  # each rank would draw one
    try:
        return convert_and_load_state_dict_in_model(model, dict(tensors), config)[0].mismatched_keys
    finally:
        set_tqdm_hook(earlier)


def count_layers_across_stages(model: PreTrainedModel, layers: Sequence[str]) -> None:
    """Checkpointing's `every_n_layers` would start its count anew on each stage."""

    def set_checkpointing(enable: bool = True, **options: Any) -> None:
        type(model)._set_gradient_checkpointing(model, enable, **options)
        for index, layer in enumerate(map(model.get_submodule, layers)):
            if enable and hasattr(layer, "gradient_checkpointing"):
                vars(layer)["gradient_checkpointing"] = index % options.get("every_n_layers", 1) == 0

    vars(model)["_set_gradient_checkpointing"] = functools.wraps(model._set_gradient_checkpointing)(set_checkpointing)


def use_one_gpu_per_process(args: "TrainingArguments") -> None:
    """A lone process that sees several GPUs would multiply the batch size and use `nn.DataParallel`."""
    args._n_gpu = min(args.n_gpu, 1)
