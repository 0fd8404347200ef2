"""Hands a script's `optimizer.step()` and its gradient clipping to the ranks that hold the weights."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hf_flashpipe.distributed.handles.handle import Handle
from hf_flashpipe.distributed.handles.slot import Slot
from hf_flashpipe.distributed.meetings import Priority
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.pipeline.loss_scaling import Overflows, unscale_on_stages
from hf_flashpipe.pipeline.notices import SlowReads, say_once
from hf_flashpipe.pipeline.whole.model import WholeModel
from hf_flashpipe.pipeline.whole.optimizer import OptimizerOnStage
from hf_flashpipe.runtime.coupling import Coupling, find_coupling
from hf_flashpipe.runtime.rounding import parameters_of

_STEP = "optimizer.step()"


def take_over_optimizer(optimizer: Optimizer) -> None:
    """It is not yet known whether the optimizer is for a prepared model, so each call looks."""
    steps = _Steps()
    vars(optimizer)["step"] = types.MethodType(lambda own, *args, **kwargs: steps.make(own, *args, **kwargs), optimizer)
    for name in ("train", "eval"):  # in which a schedule-free optimizer moves the weights
        if callable(getattr(type(optimizer), name, None)):
            vars(optimizer)[name] = functools.partial(steps.switch, optimizer, name)
    optimizer.register_load_state_dict_pre_hook(_keep_off_the_device)


def clip_grad_norm_(
    stock: Callable[..., Tensor],
    parameters: Iterable[Tensor] | Tensor,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """torch's own gives the same on handles, but asks each holder for each norm."""
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    owners = set(map(WholeModel.owning, listed))
    whole = owners.pop() if len(owners) == 1 and not error_if_nonfinite else None
    norm = whole.gradients.clip(listed, float(max_norm), float(norm_type)) if whole and whole.is_placed else None
    return stock(listed, max_norm, norm_type, error_if_nonfinite, foreach) if norm is None else norm


def unscale_gradients(stock: Callable[..., Overflows], scaler: Any, optimizer: Optimizer, *args: Any) -> Overflows:
    """torch's own gives the same on handles, but fetches every gradient to every process."""
    if not (models := models_of(optimizer)):
        return stock(scaler, optimizer, *args)
    given = parameters_of(optimizer)
    with models[0].required_meeting("Unscaling gradients"), contextlib.ExitStack() as stack:
        own, wanted = [parameter for parameter in given if not WholeModel.owning(parameter)], set(given)
        for whole in models:
            if whole.gradients.refusal:
                raise FlashPipeError(whole.gradients.refusal)
            private, held = stack.enter_context(whole.gradients.on_holders()), whole.held_parameters()
            real = held | {name: whole.parameters[name] for name in private}
            own += [parameter for name, parameter in real.items() if whole.parameters[name] in wanted]
        return unscale_on_stages(lambda part: stock(scaler, part, *args), own, models[0].cutter.device)


def models_of(optimizer: Optimizer) -> list[WholeModel]:
    return list(filter(None, dict.fromkeys(map(WholeModel.owning, parameters_of(optimizer)))))


class _Steps:
    def __init__(self) -> None:
        self._coupling: Coupling | None = None
        self._slow_reads = SlowReads()

    def make(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not (models := models_of(optimizer)):
            return type(optimizer).step(optimizer, *args, **kwargs)
        self._coupling = self._coupling or find_coupling(optimizer, models[0].cutter.device)
        if self._coupling is Coupling.NONE:
            result = Optimizer.profile_hook_step(self._on_holders)(optimizer, *args, **kwargs)
        else:
            say_once(
                f"{type(optimizer).__name__} may need all the weights for each update, so every process makes all of "
                "it, and keeps all its state. That is exact, but slow. AdamW runs on each stage."
            )
            result = type(optimizer).step(optimizer, *args, **kwargs)
        for whole in models:
            whole.updates += 1
        return result

    def switch(self, optimizer: Optimizer, method: str) -> None:
        models = models_of(optimizer)
        if self._coupling is Coupling.NONE and models:
            with models[0].meeting(f"optimizer.{method}()", Priority.OPTIONAL) as all_came:
                if all_came and not any(whole.settle() for whole in models):
                    with OptimizerOnStage.of(optimizer).twin(models) as twin:
                        getattr(twin, method)()
                        _finish_changes(models)
                    return
        getattr(type(optimizer), method)(optimizer)

    def _on_holders(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        models = models_of(optimizer)
        self._slow_reads.note_step(Slot.reads_from_other_ranks, len(parameters_of(optimizer)))
        with models[0].required_meeting(_STEP), contextlib.ExitStack() as stack:
            for whole in models:
                whole.require_settled(_STEP, trains=True)
                if whole.gradients.refusal:
                    raise FlashPipeError(whole.gradients.refusal)
                if private := stack.enter_context(whole.gradients.on_holders()):
                    raise FlashPipeError(
                        f"The processes have different gradients for {private[0]}, so under DDP their models would "
                        "part. Call the model that `prepare` returned, and change gradients alike on every process."
                    )
            stack.enter_context(OptimizerOnStage.of(optimizer).twin(models)).step(**options)
            _finish_changes(models)
        return loss


def _finish_changes(models: Iterable[WholeModel]) -> None:
    for whole in models:
        whole.note_change()
        if whole.pipeline is not None:
            whole.pipeline.drain()  # which leaves both copies of a tied weight equal


def _keep_off_the_device(optimizer: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
    """torch moves a loaded state to its parameter's device, which has no room for the whole model's."""
    numbers = (number for group in given["param_groups"] for number in group["params"])
    of_handles = {
        number for number, own in zip(numbers, parameters_of(optimizer), strict=False) if isinstance(own, Handle)
    }

    def as_handle(value: Any) -> Any:
        return Handle(Slot.holding(value, stays_in_memory=True), value.device) if type(value) is Tensor else value

    state = {
        number: {key: as_handle(value) for key, value in own.items()} if number in of_handles else own
        for number, own in given["state"].items()
    }
    return given | {"state": state}
