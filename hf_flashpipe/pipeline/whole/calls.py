"""A call of a script's model. It is the single pass if only its loss is read, and else the stock forward.

That forward calls the backbone, which is intercepted in turn.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from hf_flashpipe.distributed.meetings import Priority
from hf_flashpipe.distributed.ranks import gather_objects
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.batches import documents_of
from hf_flashpipe.models.caches import find_cache
from hf_flashpipe.models.experts.balancing import ARGUMENTS, COEFFICIENT
from hf_flashpipe.models.families import has_the_usual_loss, without_adapters
from hf_flashpipe.models.handles.conversion import has_handles
from hf_flashpipe.models.head import overriding
from hf_flashpipe.patches.transformers import around_forward
from hf_flashpipe.pipeline.pipeline import active_autocast, as_keywords
from hf_flashpipe.pipeline.whole.alone import guard_against_changes, run_alone
from hf_flashpipe.pipeline.whole.backbone import call_backbone, has_gradients, is_synced
from hf_flashpipe.pipeline.whole.meeting import ONLY_SOME, find_obstacle, settle_for_a_call
from hf_flashpipe.pipeline.whole.model import WholeModel
from hf_flashpipe.pipeline.whole.outputs import Outputs
from hf_flashpipe.runtime.batch import StepOptions

_OF_THE_PIPELINE = ("objective", "token_loss", COEFFICIENT)  # which our trainers add to a call
_NO_PART_OF_THE_BATCH = (*_OF_THE_PIPELINE, *ARGUMENTS, "num_items_in_batch", "return_dict")
_IS_A_BACKBONE = "flashpipe_is_a_backbone"

# Not an attribute, as a copy of a backbone must not lead to the original's model.
_model_of = weakref.WeakKeyDictionary[nn.Module, weakref.ref[PreTrainedModel]]()


class NoStep(FlashPipeError):
    """A trainer's call needs the single pass, and can't be one. All ranks raise it together."""


def intercept_calls(model: nn.Module) -> None:
    if not isinstance(model, PreTrainedModel):
        return
    around_forward(type(model), _call)  # type: ignore[arg-type]
    vars(model).pop(_IS_A_BACKBONE, None)
    for backbone in (model.base_model, model.get_decoder()):
        if isinstance(backbone, PreTrainedModel) and backbone is not model:
            around_forward(type(backbone), _call)  # type: ignore[arg-type]
            vars(backbone)[_IS_A_BACKBONE] = True
            _model_of[backbone] = weakref.ref(model)


def whole_behind(model: nn.Module | None) -> WholeModel | None:
    """None for a model that is no script's, and inside a call that runs alone. Both are left as they are."""
    if model is None:
        return None
    if vars(model).get("flashpipe_whole") is None:
        if "flashpipe_family" in vars(model) or not has_handles(model):
            return None
        intercept_calls(model)  # it may be a copy
    whole = WholeModel.of(model)
    return whole if whole.base is model and not whole.is_running_alone else None


def autocast_dtype_of(whole: WholeModel) -> torch.dtype | None:
    return whole.cutter.autocast_dtype() or active_autocast(whole.cutter.device)


def _call(stock: Callable[..., Any], module: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    is_inner = _IS_A_BACKBONE in vars(module)
    if (whole := whole_behind(_model_of.get(module, lambda: None)() if is_inner else module)) is None:
        return stock(module, *args, **kwargs)
    inputs = as_keywords(list(inspect.signature(stock).parameters)[1:], args, kwargs)
    if whole.decoding is not None and not is_inner and whole.decoding.is_next_pass(inputs):
        return whole.decoding.forward(**inputs)

    def forward(**changes: Any) -> Any:
        return stock(module, *args, **{k: v for k, v in kwargs.items() if k not in _OF_THE_PIPELINE} | changes)

    obstacle = whole.why_alone
    if whole.is_placed and find_cache(inputs)[1] is not None:  # without a meeting, as a loop of such calls may follow
        obstacle = obstacle or "it is given a cache"
    if not all(isinstance(parameter, nn.Parameter) for parameter in module.parameters()):
        obstacle = "other tensors stand in for its parameters, as under functional_call"
    if is_inner:
        return run_alone(whole, forward, obstacle) if obstacle else call_backbone(whole, module, forward, inputs)

    run = functools.partial(_in_precision, whole, autocast_dtype_of(whole))
    if obstacle:
        return run(lambda: run_alone(whole, forward, obstacle))
    if not isinstance(module, GenerationMixin):
        is_bare = module.base_model is module
        return run(functools.partial(call_backbone, whole, module, forward, inputs) if is_bare else forward)
    return _call_language_model(whole, inputs, functools.partial(run, forward))


def _call_language_model(whole: WholeModel, inputs: dict[str, Any], forward: Callable[[], Any]) -> Any:
    trains, synced, grad_enabled = has_gradients(whole.root), is_synced(whole), torch.is_grad_enabled()

    def with_logits() -> Any:
        state = {"is_in_its_forward": True, "is_called_through_wrapper": synced}
        with torch.set_grad_enabled(grad_enabled), overriding(whole, **state):
            return forward()

    if inputs.get("labels") is None and inputs.get("shift_labels") is None:
        obstacle: str | None = "it has no labels"
    elif trains and not synced:
        obstacle = "it bypasses the model that `prepare` returned"
    else:
        priority = Priority.STEP if trains or "objective" in inputs else Priority.OPTIONAL
        with whole.meeting("train" if trains else "call", priority) as all_came:
            obstacle = ONLY_SOME
            if all_came and not (obstacle := settle_for_a_call(whole, inputs, trains=trains)):
                obstacle = find_obstacle(whole, whole.base, _unfit_input(whole, inputs))
            if obstacle is None:
                return _loss_first(whole, inputs, with_logits, trains=trains)
    if _needs_the_single_pass(inputs):
        raise NoStep(f"This trainer's loss needs a step of the pipeline, but this call can't be one: {obstacle}.")
    return run_alone(whole, forward, obstacle) if obstacle == ONLY_SOME else with_logits()


def _loss_first(whole: WholeModel, inputs: dict[str, Any], with_logits: Callable[[], Any], *, trains: bool) -> Outputs:
    """Collective. A script that read more than the loss last time likely will again, and is spared the single pass."""
    assert whole.pipeline is not None
    expects_a_read = any(gather_objects(whole.reads_logits[trains])) and not set(_OF_THE_PIPELINE) & set(inputs)
    whole.reads_logits[trains] = False
    if expects_a_read:
        stock = with_logits()
        loss, aux_loss, rows = stock.loss, stock.get("aux_loss"), None
    else:
        stock, require_unchanged = None, guard_against_changes(whole)
        if trains:
            whole.head_copies.drop_if_unused()
            with whole.gradients.on_holders():  # which frees those that the script has cleared
                pass
        trained = [handle for handle in whole.parameters.values() if handle.requires_grad]
        batch = {name: value for name, value in inputs.items() if name != "return_dict"}
        with torch.set_grad_enabled(trains):
            loss, aux_loss, rows = whole.gradients.calls.step(whole.pipeline, batch, trained)

    def the_rest(name: str) -> Any:
        whole.reads_logits[trains] = True
        if stock is not None:
            return stock
        require_unchanged(name)
        return with_logits()

    fields = {"loss": loss, "aux_loss": aux_loss}
    return Outputs({name: value for name, value in fields.items() if value is not None}, the_rest, rows)


def _in_precision(whole: WholeModel, dtype: torch.dtype | None, forward: Callable[[], Any]) -> Any:
    with StepOptions(autocast_dtype=dtype).autocast(whole.cutter.device):
        output = forward()
    return output if whole.cutter.mixed_precision == "no" else convert_to_fp32(output)


def _needs_the_single_pass(inputs: Mapping[str, Any]) -> bool:
    return inputs.get("token_loss") is not None or getattr(inputs.get("objective"), "is_required", False)


def _unfit_input(whole: WholeModel, inputs: Mapping[str, Any]) -> str | None:
    base: Any = whole.base
    config = base.config.get_text_config()
    if inputs.get("return_dict") is False or config.output_hidden_states or config.output_attentions:
        return "it asks for more than the loss"
    if not has_the_usual_loss(base):
        return "the model has a loss_function of its own"
    try:
        batch = {name: value for name, value in inputs.items() if name not in _NO_PART_OF_THE_BATCH}
        documents_of(without_adapters(whole.stage), batch)
    except FlashPipeError as error:
        return f"a pipeline can't take it. {error}"
    return None
