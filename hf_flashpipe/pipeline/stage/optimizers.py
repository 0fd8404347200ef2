"""Keeps an optimizer that has only one stage's parameters from passing for the whole model's."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from torch import Tensor
from torch.optim import Optimizer

from hf_flashpipe.distributed.meetings import Topic, require_all_ranks
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.patches.torch import allow_empty_optimizers, around_clipping_norm, around_unscaling
from hf_flashpipe.pipeline.loss_scaling import Overflows, unscale_on_stages
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.stage.calls import StageCalls
from hf_flashpipe.runtime.coupling import Coupling, find_coupling
from hf_flashpipe.runtime.cut_model import count_change
from hf_flashpipe.runtime.gradients import global_norm
from hf_flashpipe.runtime.rounding import parameters_of
from hf_flashpipe.runtime.updates import treats_parameters_apart

_stages = weakref.WeakKeyDictionary[Pipeline, None]()  # not a set, as every rank must go through them in one order
_optimizers = weakref.WeakKeyDictionary[Optimizer, weakref.WeakSet[Pipeline]]()


def support_torch_on(pipeline: Pipeline) -> None:
    """Let torch's optimizers and its gradient clipping work on this stage, for as long as it lives."""
    if pipeline.settings.placement.stages > 1:
        _stages[pipeline] = None
        allow_empty_optimizers(_has_stages)
        around_clipping_norm(_norm_over_stages)
        around_unscaling(_unscale_gradients)


def use_optimizer(pipeline: Pipeline, optimizer: Optimizer) -> None:
    """Register the step hooks on the optimizer, and refuse it if a stage's update would not be the whole model's."""
    if pipeline in _optimizers.setdefault(optimizer, weakref.WeakSet()):
        return
    is_cut = pipeline.settings.placement.stages > 1
    if is_cut and find_coupling(optimizer, pipeline.device) is Coupling.BY_GRADIENT:
        raise FlashPipeError(
            f"{type(optimizer).__name__} works out each update from all the gradients, but a stage has only its own. "
            "Use another optimizer, or use accelerate's own Accelerator under flashpipe launch."
        )
    _optimizers[optimizer].add(pipeline)
    pipeline.use(optimizer)
    model = pipeline.model
    optimizer.register_step_post_hook(lambda *_: count_change(model))
    optimizer.register_step_post_hook(lambda *_: StageCalls.of(pipeline).note_update())
    shares_state = pipeline.settings.shards_optimizer and pipeline.network.replica_count > 1
    if is_cut or (shares_state and treats_parameters_apart(optimizer)):
        optimizer.register_state_dict_post_hook(lambda _, state: state | {"flashpipe_part": _OneRanksPart()})


class _OneRanksPart:
    """In an optimizer's state dict, which may then be copied and loaded again, but not written to a file."""

    def __deepcopy__(self, memo: object) -> "_OneRanksPart":
        return self

    def __reduce__(self) -> NoReturn:
        raise FlashPipeError(
            "This optimizer's state dict has only this process's part of the model. Save it with "
            "accelerator.save_state(folder) on every process."
        )


def _unscale_gradients(stock: Callable[..., Overflows], scaler: Any, optimizer: Optimizer, *args: Any) -> Overflows:
    pipelines = list(_optimizers.get(getattr(optimizer, "optimizer", optimizer), ()))  # accelerate's wraps the user's
    if not pipelines:
        return stock(scaler, optimizer, *args)
    if not (schedule := pipelines[0].settings.schedule).flushes:
        raise FlashPipeError(
            f"One loss scale needs a flush, which the {schedule.name} schedule lacks. Use bf16 or 1f1b."
        )
    return unscale_on_stages(lambda part: stock(scaler, part, *args), parameters_of(optimizer), pipelines[0].device)


def _has_stages() -> bool:
    return bool(_stages)


def _norm_over_stages(
    stock: Callable[..., Tensor],
    gradients: Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """A stage that has no gradient to give must still take part. Without a flush, each stage goes by its own norm."""
    gradients = list(gradients)
    given = set(map(id, gradients))
    for pipeline in list(_stages):
        if not (pipeline.settings.schedule.flushes and pipeline.runner.has_new_gradients):
            continue
        own = [parameter for parameter in pipeline.model.parameters() if id(parameter.grad) in given]
        if given and not own:
            continue
        if len(own) < len(given):
            raise FlashPipeError("clip_grad_norm_ was given a stage's parameters and others. Clip them apart.")
        require_all_ranks(Topic("clip_grad_norm_"), "clip_grad_norm_")
        norm = global_norm(pipeline.runner.counted_here(own), float(norm_type), pipeline.device)
        return stock([norm], norm_type, error_if_nonfinite, foreach)
    return stock(gradients, norm_type, error_if_nonfinite, foreach)
