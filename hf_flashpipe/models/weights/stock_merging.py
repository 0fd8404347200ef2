"""Merges with transformers and PEFT alone, and so with the whole model in memory: for a model that we can't cut."""

from pathlib import Path
from typing import Any

import transformers
from torch import nn

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.experts.four_bits import round_experts
from hf_flashpipe.models.weights.stored_adapter import StoredAdapter

_LOADERS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def stock_loader(adapter: StoredAdapter) -> str:
    """The name in transformers of what its base model was loaded with."""
    config = adapter.config()
    recorded = (config.auto_mapping or {}).get("base_model_class", "")
    return _LOADERS.get(config.task_type) or (recorded if hasattr(transformers, recorded) else _LOADERS["CAUSAL_LM"])


def merge_whole(base: str, adapter: StoredAdapter, folder: Path, max_shard_size: str, **options: Any) -> None:
    """`options` are `from_pretrained`'s keywords."""
    from peft import PeftModel

    for name, tensor in adapter.tensors.items():
        if name.endswith((".score.weight", ".classifier.weight")):
            options["num_labels"] = len(tensor)
    try:
        model = getattr(transformers, stock_loader(adapter)).from_pretrained(base, **options)
        if quantization := options.get("quantization_config"):
            model.dequantize()
            round_experts(model, quantization.to_dict())
        adapted = PeftModel.from_pretrained(model, adapter.name)
        unplaced = adapted.load_adapter(adapter.name, "default").unexpected_keys  # of which PEFT says nothing
        if getattr(adapted.active_peft_config, "layer_replication", None):
            _give_each_module_its_own_weights(adapted)
        merged = adapted.merge_and_unload()
    except (OSError, ValueError, TypeError, RuntimeError, AttributeError, ImportError) as error:
        raise FlashPipeError(f"PEFT can't merge {adapter.name} into {base}: {' '.join(str(error).split())}") from error
    if unplaced:
        raise FlashPipeError(f"{base} has no place for {unplaced[0]}. Give the model that the adapter was trained on.")
    merged.save_pretrained(folder, max_shard_size=max_shard_size)


def _give_each_module_its_own_weights(model: nn.Module) -> None:
    """Repeated layers share theirs, and have different adapters."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(weight.detach().clone(), requires_grad=False))
