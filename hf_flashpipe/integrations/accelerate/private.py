"""The private parts of accelerate that we use."""

from typing import Any

from accelerate import Accelerator, PartialState
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import AcceleratorState
from torch.optim import Optimizer


def forget_lone_process_state() -> None:
    """accelerate counts the processes once. If it found only this one, make it count again."""
    if PartialState._shared_state.get("num_processes") == 1:
        AcceleratorState._reset_state(reset_partial_state=True)


def remember(accelerator: Accelerator, kind: str, prepared: Any) -> None:
    """List something under "models" or "dataloaders", as the methods that we override do."""
    listed = getattr(accelerator, f"_{kind}")
    if prepared not in listed:
        listed.append(prepared)


def is_prepared(item: Any) -> bool:
    return getattr(item, "_is_accelerate_prepared", False)


def recall(accelerator: Accelerator, kind: str) -> list[Any]:
    """The "models", "optimizers", "schedulers", "dataloaders" or "custom_objects" that it has been given."""
    return list(getattr(accelerator, f"_{kind}"))


def has_state_hooks(accelerator: Accelerator) -> bool:
    return bool(accelerator._save_model_state_pre_hook or accelerator._load_model_state_pre_hook)


def stock_optimizer(optimizer: Any) -> Optimizer:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer
