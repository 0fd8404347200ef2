"""Loading a checkpoint puts the optimizer's old settings back. The ones that this run asks for must win."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from hf_flashpipe.checkpoints.run_record import differences
from hf_flashpipe.distributed.ranks import failing_together, gather_objects
from hf_flashpipe.errors import FlashPipeError

# The optimizer's state means the same under any value of these.
_CHANGEABLE = {"initial_lr": "learning_rate", "weight_decay": "weight_decay", "betas": "betas", "eps": "eps"}
_IMPLEMENTATION = ("fused", "foreach")


def describe_optimizer(optimizer: Optimizer, scheduler: object) -> dict[str, str]:
    plain = {key: value for key, value in optimizer.defaults.items() if isinstance(value, int | float | str | tuple)}
    # Classes of one name keep states of different forms, as torch's and bitsandbytes' AdamW do.
    form = {"library": type(optimizer).__module__.partition(".")[0]}
    if bits := getattr(getattr(optimizer, "args", None), "optim_bits", None):
        form["bits"] = str(bits)
    return {"scheduler": type(scheduler).__name__, **form} | {key: str(value) for key, value in plain.items()}


def apply_new_settings(
    optimizer: Optimizer, scheduler: object, asked: Sequence[Mapping[str, Any]], saved: Mapping[str, str], folder: Path
) -> list[str]:
    """Collective. Returns the changes.

    `asked` are the groups' settings before `folder` was loaded, and `saved` is `describe_optimizer` of its run.
    """
    # Other schedulers work out each rate from the last, and some steer more than the rate.
    is_a_formula = isinstance(scheduler, LambdaLR)
    changeable = {key: name for key, name in _CHANGEABLE.items() if is_a_formula or key in ("weight_decay", "eps")}
    free = {*changeable, *_IMPLEMENTATION, *["lr"] * is_a_formula}
    fixed = {key: value for key, value in describe_optimizer(optimizer, scheduler).items() if key not in free}
    with failing_together():
        if refused := differences(saved, fixed):
            raise FlashPipeError(
                f"The optimizer's {'; '.join(refused)}, which a run can't do halfway. Go back to that to resume from "
                f"{folder}. To start anew from its weights, give it as the model."
            )

    changes = []
    for group, ours in zip(optimizer.param_groups, asked, strict=True):
        new = {key: ours[key] for key in changeable if key in ours}
        if group["params"]:
            before, now = ({changeable[key]: one.get(key) for key in new} for one in (group, new))
            changes += differences(before, now)
        group.update(new)
    if isinstance(scheduler, LambdaLR):
        scheduler.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        for group, factor in zip(optimizer.param_groups, scheduler.lr_lambdas, strict=True):
            group["lr"] = group["initial_lr"] * factor(scheduler.last_epoch)
        vars(scheduler)["_last_lr"] = [group["lr"] for group in optimizer.param_groups]
    return list(dict.fromkeys(change for found in gather_objects(changes) for change in found))
