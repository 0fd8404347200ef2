"""What we change in TRL."""

import importlib


def replace_trainer_class(name: str, ours: type, module: str) -> None:
    for owner in ("trl", "trl.trainer", f"trl.trainer.{module}"):
        setattr(importlib.import_module(owner), name, ours)
