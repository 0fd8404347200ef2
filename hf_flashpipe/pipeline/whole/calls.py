"""A call of a script's model. It is a step of the pipeline if it can be, and else the stock forward on handles."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_flashpipe.distributed.handles.handle import slot_of
from hf_flashpipe.distributed.meetings import Priority
from hf_flashpipe.distributed.ranks import count_ranks, gather_objects
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.balancing import ARGUMENTS, COEFFICIENT
from hf_flashpipe.models.batches import NO_LABEL, split_documents
from hf_flashpipe.models.families import refuse_own_loss
from hf_flashpipe.models.handles.conversion import has_handles
from hf_flashpipe.models.handles.lazy import keeping_what_is_read
from hf_flashpipe.patches.transformers import around_forward
from hf_flashpipe.pipeline.pipeline import as_keywords
from hf_flashpipe.pipeline.whole.model import WholeModel, neftune_alpha
from hf_flashpipe.pipeline.whole.notices import say_once
from hf_flashpipe.pipeline.whole.outputs import Outputs
from hf_flashpipe.pipeline.whole.script_code import find_hook
from hf_flashpipe.planner.profile import Workload

_OF_THE_PIPELINE = ("objective", "token_loss", COEFFICIENT)  # which our trainers add to a call
_NO_PART_OF_THE_BATCH = (*_OF_THE_PIPELINE, *ARGUMENTS, "num_items_in_batch", "return_dict")


class NoStep(FlashPipeError):
    """A trainer's call needs a step of the pipeline, and can't be one. All ranks raise it together."""


def intercept_calls(model: nn.Module) -> None:
    if isinstance(model, PreTrainedModel):
        around_forward(model.__class__, _call)  # type: ignore[arg-type]


def workload_of(inputs: Mapping[str, Any]) -> Workload | None:
    """Collective. One process's batch, as the mean of those that all have been given."""
    rows, own = inputs.get("input_ids"), None
    if isinstance(rows, Tensor) and rows.ndim == 2:
        mask, labels = inputs.get("attention_mask"), inputs.get("labels")
        is_padded = isinstance(mask, Tensor) and mask.shape == rows.shape
        lengths = mask.sum(1).tolist() if is_padded else [rows.shape[1]] * len(rows)  # type: ignore[union-attr]
        own = lengths, int((labels != NO_LABEL).sum()) if isinstance(labels, Tensor) else sum(lengths)
    batches = list(filter(None, gather_objects(own)))
    if not (lengths := [int(length) for own_lengths, _ in batches for length in own_lengths if length]):
        return None
    labelled = min(1.0, sum(count for _, count in batches) / sum(lengths))
    return Workload(max(1, len(lengths) // len(batches)), sum(lengths) // len(lengths), labelled, max(lengths))


def whole_behind(model: nn.Module) -> WholeModel | None:
    """None for a model that is no script's, and for a call inside another, which are both left as they are."""
    is_ours = vars(model).get("flashpipe_whole") or ("flashpipe_family" not in vars(model) and has_handles(model))
    whole = WholeModel.of(model) if is_ours else None
    return whole if whole and whole.base is model and not whole.is_running_alone else None


def _call(stock: Callable[..., Any], model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    if (whole := whole_behind(model)) is None:
        return stock(model, *args, **kwargs)
    inputs = as_keywords(list(inspect.signature(stock).parameters)[1:], args, kwargs)
    if whole.decoding is not None and whole.decoding.is_next_pass(inputs):
        return whole.decoding.forward(**inputs)
    alone = functools.partial(_run_alone, whole, stock, args, kwargs, autocast_dtype_of(whole))
    if whole.decoding is not None:
        return alone("it is no plain pass of generate")
    if not all(isinstance(parameter, nn.Parameter) for parameter in model.parameters()):
        return alone("other tensors stand in for its parameters, as under functional_call")
    trains = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in whole.root.parameters())
    is_synced = whole.is_called_through_wrapper or (whole.is_prepared and count_ranks() == 1)
    if inputs.get("labels") is None and inputs.get("shift_labels") is None:
        obstacle: str | None = "it has no labels"
    elif trains and not is_synced:
        obstacle = "it has gradients, but bypasses the model that `prepare` returned. To evaluate, use torch.no_grad()"
    else:
        obstacle = None

    if obstacle is None or not (whole.is_placed or whole.has_asked_for_a_cut):
        whole.has_asked_for_a_cut = True
        trains &= is_synced
        priority = Priority.STEP if trains or "objective" in inputs else Priority.OPTIONAL
        with whole.meeting("train" if trains else "call", priority) as all_came:
            if all_came:
                obstacle = settle_for_a_call(whole, inputs, obstacle or _unfit_input(whole, inputs), trains=trains)
                if obstacle is None:
                    return _run_step(whole, inputs, alone, trains=trains)
        obstacle = obstacle or "only some processes make it"
    if inputs.get("token_loss") is not None or getattr(inputs.get("objective"), "is_required", False):
        raise NoStep(f"This trainer's loss needs a step of the pipeline, but this call can't be one: {obstacle}.")
    return alone(obstacle)


def settle_for_a_call(
    whole: WholeModel, inputs: Mapping[str, Any], obstacle: str | None, *, trains: bool
) -> str | None:
    """Collective. Returns what keeps any rank from using the pipeline."""
    batch = workload_of(inputs) if whole.may_plan(trains=trains) else None
    if differs := whole.settle(batch, trains=trains):
        return differs
    obstacle = obstacle or whole.why_uncut or whole.rebuilt_part or find_hook(whole.base, whole.parameters)
    obstacles, switches = zip(*gather_objects((obstacle, whole.describe_switches())), strict=True)
    if len(set(switches)) > 1:
        return "the processes differ in training mode, in their active adapters or in what they freeze"
    return next(filter(None, obstacles), None)


def _run_step(whole: WholeModel, inputs: dict[str, Any], alone: Callable[..., Any], *, trains: bool) -> Outputs:
    assert whole.pipeline is not None
    if trains:
        with whole.gradients.on_holders():  # which frees those that the script has cleared
            pass
    with torch.set_grad_enabled(trains):
        output = whole.pipeline.run({name: value for name, value in inputs.items() if name != "return_dict"})
    assert output.loss is not None
    state, grad_enabled = (whole.version, whole.describe_switches()), torch.is_grad_enabled()

    def the_rest(name: str) -> Any:
        is_written = not all(slot_of(handle).is_settled for handle in whole.parameters.values())
        if is_written or not whole.current_mirror() or state != (whole.version, whole.describe_switches()):
            raise FlashPipeError(
                f"A pipeline computes the loss alone, and {name} only when it is read. But the model's weights, mode "
                "or adapters have changed since this call. Read it right after the call."
            )
        with torch.set_grad_enabled(grad_enabled):
            return alone(f"the script reads {name}")

    fields = {"loss": whole.gradients.attach(output.loss) if trains else output.loss, "aux_loss": output.aux_loss}
    return Outputs({name: value for name, value in fields.items() if value is not None}, the_rest, output.rows)


def _run_alone(
    whole: WholeModel,
    stock: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    autocast_dtype: torch.dtype | None,
    reason: str | None,
) -> Any:
    if whole.pipeline is not None:
        say_once(
            "a call of the model runs in its own process, with the other stages' weights, because "
            f"{str(reason).rstrip('.')}. That is exact, but slower than a pipeline, and keeps all layers' activations."
        )
    kwargs = {name: value for name, value in kwargs.items() if name not in _OF_THE_PIPELINE}
    autocast = torch.autocast(whole.cutter.device.type, autocast_dtype, autocast_dtype is not None, cache_enabled=False)
    whole.is_running_alone = True
    try:
        with keeping_what_is_read(), autocast, _adding_noise(whole):
            output = stock(whole.base, *args, **kwargs)
    finally:
        whole.is_running_alone = False
    return output if whole.cutter.mixed_precision == "no" else convert_to_fp32(output)


def autocast_dtype_of(whole: WholeModel) -> torch.dtype | None:
    kind = whole.cutter.device.type
    return whole.cutter.autocast_dtype() or (
        torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    )


@contextlib.contextmanager
def _adding_noise(whole: WholeModel) -> Iterator[None]:
    """Our Trainer leaves NEFTune to the pipeline, so a call that is no step of it must add the noise itself."""
    alpha = neftune_alpha(whole.pipeline) if whole.pipeline and whole.base.training else 0

    def add(_: nn.Module, __: object, embedded: Tensor) -> Tensor:
        return embedded + torch.empty_like(embedded).uniform_(-1, 1) * alpha / embedded[0].numel() ** 0.5

    base: Any = whole.base
    with base.get_input_embeddings().register_forward_hook(add) if alpha else contextlib.nullcontext():
        yield


def _unfit_input(whole: WholeModel, inputs: Mapping[str, Any]) -> str | None:
    base: Any = whole.base
    config = base.config.get_text_config()
    if inputs.get("return_dict") is False or config.output_hidden_states or config.output_attentions:
        return "it asks for more than the loss"
    try:
        refuse_own_loss(base)
        batch = {name: value for name, value in inputs.items() if name not in _NO_PART_OF_THE_BATCH}
        split_documents(batch, config.vocab_size)
    except FlashPipeError as error:
        return f"a pipeline can't take it. {error}"
    return None
