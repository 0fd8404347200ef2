"""A call of a script's backbone: by the script itself, by a trainer, or by the model's own forward."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from hf_flashpipe.distributed.meetings import Priority
from hf_flashpipe.distributed.ranks import count_ranks
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import Family, without_adapters
from hf_flashpipe.models.padded_rows import PaddedRows
from hf_flashpipe.pipeline.calls.backbone import BackboneCall
from hf_flashpipe.pipeline.calls.graph import attach_exports
from hf_flashpipe.pipeline.calls.outputs import backbone_output
from hf_flashpipe.pipeline.language_model import CutLanguageModel
from hf_flashpipe.pipeline.pipeline import active_autocast
from hf_flashpipe.pipeline.whole.alone import guard_against_changes, run_alone
from hf_flashpipe.pipeline.whole.meeting import ONLY_SOME, find_obstacle, settle_for_a_call
from hf_flashpipe.pipeline.whole.model import WholeModel
from hf_flashpipe.runtime.activations import Field
from hf_flashpipe.runtime.batch import StepOptions


def has_gradients(module: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters())


def is_synced(whole: WholeModel) -> bool:
    """Whether DDP would average the gradients of the call that is running."""
    return whole.is_called_through_wrapper or (whole.is_prepared and count_ranks() == 1)


def call_backbone(whole: WholeModel, backbone: nn.Module, stock: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
    """`stock` is the backbone's own forward, with the call's arguments."""
    trains = has_gradients(whole.root) and is_synced(whole)
    reads = "logits" if whole.is_in_its_forward else "hidden_states"
    obstacle: str | None = ONLY_SOME
    with whole.meeting(
        f"backbone {trains} {has_gradients(backbone)}", Priority.STEP if trains else Priority.OPTIONAL
    ) as all_came:
        if all_came and not (obstacle := settle_for_a_call(whole, inputs, trains=trains, reads=reads)):
            rows = _rows_of(whole, backbone, inputs, trains=trains)
            obstacle = find_obstacle(whole, backbone, rows if isinstance(rows, str) else None)
            if isinstance(rows, PaddedRows) and obstacle is None:
                return _run_on_stages(whole, backbone, stock, inputs, rows, reads, trains=trains)
    return run_alone(whole, stock, obstacle)


def _rows_of(whole: WholeModel, backbone: nn.Module, inputs: Mapping[str, Any], *, trains: bool) -> PaddedRows | str:
    """Or else why the stages can't take them."""
    assert whole.pipeline is not None
    stage = without_adapters(whole.stage)
    if backbone not in map(whole.base.get_submodule, (Family.of(stage).backbone, Family.of(stage).decoder)):
        return f"{type(backbone).__name__} is not the module that was cut"
    try:
        rows = PaddedRows.of_call(stage, inputs)
    except FlashPipeError as error:
        return f"a pipeline can't take it. {error}"
    if has_gradients(backbone) and not trains and (rows.extras or cast(CutLanguageModel, whole.pipeline.cut).is_random):
        return "it has gradients, but bypasses the model that `prepare` returned. To evaluate, use torch.no_grad()"
    return rows


def _run_on_stages(
    whole: WholeModel,
    backbone: nn.Module,
    stock: Callable[..., Any],
    inputs: Mapping[str, Any],
    rows: PaddedRows,
    reads: str,
    *,
    trains: bool,
) -> Any:
    pipeline, calls, device = whole.pipeline, whole.gradients.calls, whole.cutter.device
    assert pipeline is not None
    has_graph, dtype, require_unchanged = has_gradients(backbone), active_autocast(device), guard_against_changes(whole)
    trained = [handle for handle in backbone.parameters() if handle.requires_grad]

    def again(wanted: str, reason: str) -> Any:
        require_unchanged(wanted)
        with torch.set_grad_enabled(has_graph), StepOptions(autocast_dtype=dtype).autocast(device):
            return run_alone(whole, lambda: stock(return_dict=True), reason)

    def own_backward(gradient: Tensor) -> Sequence[Tensor | None]:
        hidden = again("this gradient", "its gradient is for one process, or is not from a plain backward")[0]
        return torch.autograd.grad(hidden, trained, gradient, create_graph=torch.is_grad_enabled(), allow_unused=True)

    def receive(field: Field, gradient: Tensor, is_plain: bool) -> Sequence[Tensor | None]:
        return own_backward(gradient)

    if trains:
        with whole.gradients.on_holders():  # which frees those that the script has cleared
            pass
    with torch.set_grad_enabled(trains and has_graph):
        exports = calls.forward(BackboneCall(pipeline, rows, dtype, reads), trained, own_backward)
    if has_graph and not trains:
        exports = attach_exports(exports, trained, receive)
    whole.head_copies.make(whole.head_weights().values(), device)
    if trains:
        calls.head.collect_from(whole.head_weights())
    stage = without_adapters(whole.stage)
    return backbone_output(stage, inputs, exports, lambda: again("the cache", "the script uses its cache"))
