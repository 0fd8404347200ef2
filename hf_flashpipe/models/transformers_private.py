"""The private parts of transformers that we use."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model, revert_weight_conversion
from transformers.integrations import hub_kernels
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, LoadStateDictConfig, local_torch_dtype
from transformers.quantizers.auto import get_hf_quantizer
from transformers.utils import is_kernels_available
from transformers.utils.logging import set_tqdm_hook

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.runtime.layers.quantized import awaits_4_bits, is_quantized, quantizing_on_arrival

if TYPE_CHECKING:
    from transformers import TrainingArguments


def require_replaceable_attention(model: PreTrainedModel, name: str) -> None:
    """Refuse a model whose attention the implementation `name` can't replace."""
    # Gemma 3's wrapper declines for the sake of its mask over pictures, which we refuse when it comes.
    only_wraps = model.config.get_text_config() is not model.config and not model.config.is_encoder_decoder
    if not model._can_set_attn_implementation():
        reason = "it doesn't go through transformers' attention interface"
    elif not (model._supports_flash_attn or only_wraps):
        reason = "it declares that flash attention would not compute the same"
    elif only_wraps and getattr(model.config.get_text_config(), "use_bidirectional_attention", None) is True:
        reason = "its layers look both ways, and only a mask of its own keeps the answer causal"  # PaliGemma
    else:
        return
    raise FlashPipeError(
        f'{type(model).__name__} has attention that {name} can\'t replace: {reason}. Use attn_implementation="eager".'
    )


def from_config(kind: type[PreTrainedModel], config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    """As an auto class's method of that name, for a class that is already chosen."""
    return kind._from_config(config, **options)


def class_for(auto_class: Any, config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    return (getattr(auto_class, "_model_mapping", None) or {}).get(type(config), None)


def initialize(model: PreTrainedModel, part: nn.Module) -> None:
    """As `from_pretrained` does for a part that the checkpoint lacks."""
    for module in part.modules():
        model._init_weights(module)


def mark_as_loaded(weight: torch.Tensor) -> None:
    """Or `from_pretrained` would go on to initialise it."""
    vars(weight)["_is_hf_initialized"] = True


def attention_of(model: PreTrainedModel) -> str | None:
    return model.config._attn_implementation


def attention_function_of(model: PreTrainedModel) -> Callable[..., Any] | None:
    """The one that is registered under the text model's setting. Eager attention has none."""
    return ALL_ATTENTION_FUNCTIONS.get(model.config.get_text_config()._attn_implementation)


def set_attention_of_copied_layers(decoder: PreTrainedModel) -> None:
    """A layer that was made with `deepcopy` has a config of its own."""
    for config in (vars(module).get("config") for module in decoder.modules()):
        if type(config) is type(decoder.config) and config is not decoder.config:
            config._attn_implementation = attention_of(decoder)


def groups_its_products(module: Any) -> bool:
    """Whether these fused experts run through a grouped product. Their other forwards follow autocast."""
    return experts_implementation(module.config) not in (None, "eager", "batched_mm")


def experts_implementation(config: Any) -> str | None:
    return config._experts_implementation


def set_experts_implementation(config: Any, name: str) -> None:
    config._experts_implementation = name


def activate_experts(experts: Any, projected: torch.Tensor) -> torch.Tensor:
    """What a family does between its experts' two products."""
    return experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)


def normalise_experts_outputs(experts: Any, outputs: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    return experts._apply_post_expert_norm(outputs, chosen) if vars(experts).get("has_post_expert_norm") else outputs


def default_hub_kernels() -> dict[str, Any]:
    """transformers' choice of kernels, by the name of the layer that each replaces. Empty if they are switched off."""
    switch: Any = hub_kernels._kernels_enabled  # in older releases a value
    is_on = switch() if callable(switch) else switch
    return hub_kernels.get_kernel_mapping_transformers() if is_on and is_kernels_available() else {}


def takes_hub_kernels_unasked() -> bool:
    """Whether `from_pretrained` does. Older releases, which also can't undo them, wait for `use_kernels=True`."""
    return hasattr(PreTrainedModel, "reset_kernels") and is_kernels_available()


def hub_layer_names(model: nn.Module) -> set[str]:
    """Of its modules that a hub kernel may replace, and of the functions that they call."""
    modules = [one for module in model.modules() for one in (module, *vars(module).get("_kernel_funcs", {}).values())]
    return {name for module in modules if (name := getattr(type(module), "kernel_layer_name", None))}


def stop_kernelizing(model: PreTrainedModel) -> None:
    """`train` and `eval` would replace the layers' forwards again."""
    vars(model)["_use_kernels"] = False


def declared_routers(decoder: PreTrainedModel) -> dict[nn.Module, int]:
    """The modules whose results `output_router_logits` records, each with the place of the logits among them."""
    declared: Any = decoder.can_record_outputs.get("router_logits", [])
    return {
        module: getattr(recorder, "index", 1)
        for recorder in (declared if isinstance(declared, list) else [declared])
        for name, module in decoder.named_modules()
        if isinstance(module, getattr(recorder, "target_class", recorder) or ())
        and f".{(getattr(recorder, 'layer_name', None) or name).strip('.')}." in f".{name}."
    }


def quantize_layers(model: PreTrainedModel, asked: object, device: torch.device) -> Any:
    """Gives a model without weights the layers that `from_pretrained` would. Returns the quantizer for `asked`."""
    quantizer, model.config, device_map = get_hf_quantizer(model.config, asked, {"": device}, True, {})
    with torch.random.fork_rng(devices=[]), local_torch_dtype(model.dtype):
        quantizer.preprocess_model(model=model, dtype=model.dtype, device_map=device_map, use_kernels=False)
    note_quantizer(model, quantizer)
    return quantizer


def note_quantizer(model: PreTrainedModel, quantizer: Any) -> None:
    """As `from_pretrained` does at its end."""
    quantizer.postprocess_model(model)
    if not getattr(quantizer.quantization_config, "dequantize", False):
        method = quantizer.quantization_config.quant_method
        vars(model).update(hf_quantizer=quantizer, is_quantized=True, quantization_method=method)


def load_tensors(
    model: PreTrainedModel, tensors: Mapping[str, object], dtype: torch.dtype, device: torch.device, has_bar: bool
) -> set[tuple[str, Any, Any]]:
    """As `from_pretrained` does, which reads `tensor[...]` of those that the model has a place for, and no others.

    Returns each that didn't fit: its name, its shape and the model's.
    """
    quantizer = vars(model).pop("flashpipe_quantizer", None)
    config = LoadStateDictConfig(
        device_map={"": device},
        dtype=dtype,
        dtype_plan=model._get_dtype_plan(dtype),
        hf_quantizer=quantizer,
        weight_mapping=get_model_conversion_mapping(model, hf_quantizer=quantizer),  # type: ignore[arg-type]
    )
    outcome = run_loader(model, tensors, config, device, quietly=not has_bar)[0]
    if quantizer is not None and quantizer.pre_quantized:
        forget_stored_form(model)
        for name, weight in model.named_parameters():  # transformers leaves them as stored, whatever was asked
            is_planned = any(fnmatchcase(name, f"*{pattern}*") for pattern in config.dtype_plan)
            if weight.is_floating_point() and not is_quantized(weight) and not is_planned:
                weight.data = weight.data.to(dtype)
    return outcome.mismatched_keys


def run_loader(
    model: PreTrainedModel, tensors: Mapping[str, object], config: Any, device: torch.device, *, quietly: bool = True
) -> Any:
    """Convert and assign those of `tensors` that the model's state dict has a place for, and return a report."""
    earlier = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | ({"disable": True} if quietly else {})))
    # Experts are fused on the host, as a card may have room for a layer's only in 4 bits.
    stacks = [name for name, weight in model.named_parameters() if awaits_4_bits(weight) and weight.ndim == 3]
    places = {"": device} | dict.fromkeys(stacks if device.type != "meta" else (), torch.device("cpu"))
    try:
        with quantizing_on_arrival(device):
            outcome = convert_and_load_state_dict_in_model(model, dict(tensors), replace(config, device_map=places))
    finally:
        set_tqdm_hook(earlier)
    if outcome[0].conversion_errors:
        name, error = min(outcome[0].conversion_errors.items())
        raise FlashPipeError(f"Can't make {name} from the stored tensors: {' '.join(error.split())[-400:]}")
    return outcome


def has_own_adapters(model: nn.Module) -> bool:
    """Whether it got them from transformers' `add_adapter` or `load_adapter`, and so has no PeftModel around it."""
    return bool(vars(model).get("_hf_peft_config_loaded"))


def forget_stored_form(model: PreTrainedModel) -> None:
    """It is then saved in its family's usual form, and not in that of the quantized checkpoint that it came from."""
    vars(model)["_weight_conversions"] = None


def as_stored(model: PreTrainedModel, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Under the names and in the shapes that `save_pretrained` gives them."""
    return revert_weight_conversion(model, tensors)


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
