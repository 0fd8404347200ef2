"""Compares a Trainer's run with the one that saved its checkpoint."""

import json
from pathlib import Path
from typing import Any

from torch import nn
from transformers import TrainingArguments
from transformers.utils import ADAPTER_CONFIG_NAME

from hf_flashpipe.checkpoints.run_record import checksum_of_weights, differences
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.weights.writing import adapter_folder

_SETTINGS = (
    *("max_steps", "num_train_epochs", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "seed", "data_seed", "bf16"),
)
# They change no result, or show in the names of the checkpoint's tensors.
_NOT_COMPARED = (
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "runtime_config"),
    *("target_modules", "task_type"),
)


def training_settings(args: TrainingArguments, others: dict[str, Any]) -> dict[str, Any]:
    return _plain({name: getattr(args, name) for name in _SETTINGS} | others)


def describe_base(model: nn.Module) -> dict[str, str]:
    """Collective. The weights that it was loaded with: beside adapters, the frozen ones."""
    has_adapters = hasattr(model, "peft_config")
    weights = (weight for weight in model.parameters() if not (has_adapters and weight.requires_grad))
    name = Path(getattr(without_adapters(model), "name_or_path", "")).name
    return {"name": name, "checksum": checksum_of_weights(weights)}


def adapter_changes(model: nn.Module, checkpoint: Path) -> list[str]:
    changes = []
    for adapter, config in getattr(model, "peft_config", {}).items():
        if (path := adapter_folder(checkpoint, adapter) / ADAPTER_CONFIG_NAME).exists():
            before, now = (
                {key: _unordered(value) for key, value in fields.items() if key not in _NOT_COMPARED}
                for fields in (json.loads(path.read_text("utf-8")), _plain(config.to_dict()))
            )
            changes += differences(before, now, "lora.")
    return changes


def _plain(value: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(value, default=lambda other: list(other) if isinstance(other, set) else str(other)))


def _unordered(value: Any) -> Any:
    return sorted(value, key=str) if isinstance(value, list) else value
