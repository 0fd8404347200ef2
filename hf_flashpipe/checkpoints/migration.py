"""Brings the training state of an earlier release into today's form, as the checkpoint is opened."""

from typing import Any


def migrated(plain: dict[str, Any]) -> dict[str, Any]:
    """The first release stored only the first rank's parameter groups and schedulers, and no parameter names."""
    groups = [[{"settings": group, "names": []} for group in optimizer["groups"]] for optimizer in plain["optimizers"]]
    return plain | {"ranks": [{"groups": groups, "schedulers": {}} | rank for rank in plain["ranks"]]}
