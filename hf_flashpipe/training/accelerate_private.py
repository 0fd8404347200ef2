"""The private parts of accelerate that we use."""

from typing import Any

from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState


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
