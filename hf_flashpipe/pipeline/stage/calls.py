"""A call of a stage of our own classes, or of its backbone."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from hf_flashpipe.distributed.meetings import Priority, Topic, require_all_ranks
from hf_flashpipe.distributed.ranks import gather_objects
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.decoder_run import RUNS_A_CHUNK
from hf_flashpipe.models.experts.balancing import ARGUMENTS
from hf_flashpipe.models.families import Family, decoder_of, has_the_usual_loss, without_adapters
from hf_flashpipe.models.head import overriding
from hf_flashpipe.models.padded_rows import PaddedRows
from hf_flashpipe.models.pictures.batch import PICTURE_ARGUMENTS
from hf_flashpipe.pipeline.calls.backbone import BackboneCall
from hf_flashpipe.pipeline.calls.open_calls import OpenCalls
from hf_flashpipe.pipeline.calls.outputs import backbone_output
from hf_flashpipe.pipeline.calls.switches import Switches
from hf_flashpipe.pipeline.pipeline import Pipeline, as_keywords
from hf_flashpipe.pipeline.stage.freezing import refuse_freezing_by_position
from hf_flashpipe.pipeline.stage.head_copy import HeadCopy
from hf_flashpipe.pipeline.stage.saving import keep_until_saved
from hf_flashpipe.runtime.batch import StepOptions
from hf_flashpipe.runtime.cut_model import changes_of
from hf_flashpipe.runtime.layers.patching import wrap_forward
from hf_flashpipe.torch_private import after_backward

_ON_DEMAND = ("logits", "hidden_states", "router_logits")
_FOR_THE_BACKBONE = ("input_ids", "attention_mask", "position_ids", "output_hidden_states", "output_router_logits")
_OF_THE_SINGLE_PASS = {"objective", "token_loss"}
_OF_ANY_MODEL = {"shift_labels", "num_items_in_batch", *ARGUMENTS}
_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


@dataclass
class PipelineOutput(ModelOutput):
    """Of the single pass. Reading its logits or hidden states runs the model again, so every process must do that."""

    loss: Tensor | None = None
    aux_loss: Tensor | None = None  # the routers' balancing loss, which `loss` includes times its coefficient
    rows: Any = None  # `RowScores`, if the objective reports them

    def __getattr__(self, name: str) -> Any:
        if name not in _ON_DEMAND or "_the_rest" not in vars(self):
            raise AttributeError(f"{name}: the single pass has only loss, and on demand {', '.join(_ON_DEMAND)}")
        return getattr(vars(self)["_the_rest"](), name)

    def __getitem__(self, key: Any) -> Any:
        return getattr(self, key) if key in _ON_DEMAND else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, key, default) if key in _ON_DEMAND else super().get(key, default)


class StageCalls:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._calls = OpenCalls(self._finish_after_backward)
        self._head = HeadCopy(pipeline)
        self._will_finish = False
        self._reads = "hidden_states"

    @classmethod
    def of(cls, pipeline: Pipeline) -> "StageCalls":
        """The first use makes the model's calls come here."""
        model = pipeline.model
        if "flashpipe_calls" not in vars(model):
            calls = vars(model)["flashpipe_calls"] = cls(pipeline)
            wrap_forward(model, calls._call_model)
            if isinstance(model, PreTrainedModel):
                for name in {Family.of(model).backbone, Family.of(model).decoder} - {""}:
                    wrap_forward(model.get_submodule(name), calls._call_backbone)
        return vars(model)["flashpipe_calls"]

    def note_update(self) -> None:
        self._calls.note_update()
        self._head.drop(only_trained=True)

    def _call_model(self, model: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if RUNS_A_CHUNK in vars(model):
            return stock(*args, **kwargs)
        inputs = as_keywords(self._pipeline.cut.arguments, args, kwargs)
        if isinstance(model, PreTrainedModel) and not _is_for_the_single_pass(model, stock, inputs):
            return self._with_logits(model, stock, {name: inputs[name] for name in inputs.keys() - _OF_THE_SINGLE_PASS})
        as_a_dict = inputs.pop("return_dict", None) is not False
        for_later = {
            name: inputs[name] for name in (*_FOR_THE_BACKBONE, *_PACKING, *PICTURE_ARGUMENTS) if name in inputs
        }
        inputs.pop("output_hidden_states", None)
        output = self._single_pass(inputs)
        if isinstance(model, PreTrainedModel):
            vars(output)["_the_rest"] = self._later(functools.partial(self._with_logits, model, stock, for_later))
        return output if as_a_dict else output.to_tuple()

    def _single_pass(self, inputs: dict[str, Any]) -> PipelineOutput:
        pipeline = self._pipeline
        if (trains := self._meet("the model")) and not self._calls.has_backbone_calls:
            self._head.drop_if_unused()
        result = self._calls.step(pipeline, inputs, [])
        if trains:
            keep_until_saved(pipeline)
        return PipelineOutput(**result._asdict())

    def _later(self, run: Callable[[], Any]) -> Callable[[], Any]:
        model, grad_enabled = self._pipeline.model, torch.is_grad_enabled()
        changes, switches = changes_of(model), Switches(model)

        @functools.cache
        def the_rest() -> Any:
            if changes_of(model) != changes:
                raise FlashPipeError(
                    "A call with labels computes its logits only when they are read, but the model's weights have "
                    "changed since. Read them right after the call."
                )
            with switches.restored(), torch.set_grad_enabled(grad_enabled):
                return run()

        return the_rest

    def _with_logits(self, model: Any, stock: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        """The model's own forward, which calls the backbone, and then the head or its copy."""
        pipeline, family = self._pipeline, Family.of(model)
        forward = functools.partial(self._call_backbone, model, stock) if family.backbone == "" else stock
        reads = "logits" if family.predicts_tokens else "hidden_states"
        with (
            StepOptions(autocast_dtype=pipeline.arithmetic()).autocast(pipeline.device),
            overriding(self, _reads=reads),
        ):
            output = forward(**inputs)
        return output if pipeline.autocast_dtype is None else convert_to_fp32(output)

    def _call_backbone(self, backbone: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        pipeline, model = self._pipeline, without_adapters(self._pipeline.model)
        if RUNS_A_CHUNK in vars(decoder_of(model)):
            return stock(*args, **kwargs)
        inputs = as_keywords(list(inspect.signature(stock).parameters), args, kwargs)
        rows, trains = PaddedRows.of_call(model, inputs), self._meet("the backbone")
        trained = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
        has_graph = trains and any(gather_objects(bool(trained)))
        with torch.set_grad_enabled(has_graph):
            call = BackboneCall(pipeline, rows, pipeline.arithmetic(), self._reads)
            exports = self._calls.forward(call, trained or [torch.zeros((), requires_grad=True)])
        head = self._head.refresh()
        if trains:
            self._calls.head.collect_from(dict(head.named_parameters()))
            keep_until_saved(pipeline)
        return backbone_output(model, inputs, exports, _refuse_cache)

    def _meet(self, called: str) -> bool:
        """Returns whether the call has gradients."""
        pipeline, trains = self._pipeline, torch.is_grad_enabled()
        pipeline.require_other_stages()
        self._will_finish = False  # a backward may have raised
        self._calls.forget_backward()
        if pipeline.settings.schedule.flushes or not trains:  # a meeting would stall a schedule that has no flush
            purpose, priority = ("train", Priority.STEP) if trains else ("evaluate", Priority.OPTIONAL)
            with watched(pipeline.settings.timeout_seconds):
                require_all_ranks(Topic(f"{purpose} {called} {pipeline.name}", priority), f"Calling {called}")
        if trains:
            refuse_freezing_by_position(pipeline)
        return trains

    def _finish_after_backward(self) -> None:
        if not self._will_finish:
            self._will_finish = True
            after_backward(self._finish_backward)

    def _finish_backward(self) -> None:
        pipeline, self._will_finish = self._pipeline, False
        with watched(pipeline.settings.timeout_seconds):
            require_all_ranks(Topic(f"backward {pipeline.name}", Priority.STEP), "A backward")
            self._calls.finish(pipeline)


def _is_for_the_single_pass(model: PreTrainedModel, stock: Callable[..., Any], inputs: dict[str, Any]) -> bool:
    """A trainer may have given the model a forward of its own, as TRL does, which takes arguments of its own."""
    own_arguments = inspect.signature(stock, follow_wrapped=False).parameters.keys() - _OF_ANY_MODEL
    if (inputs.keys() & own_arguments) - inspect.signature(type(model).forward).parameters.keys():
        return False
    has_labels = inputs.get("labels") is not None or inputs.get("shift_labels") is not None
    has_own_loss = inputs.get("token_loss") is not None or getattr(inputs.get("objective"), "is_required", False)
    return has_own_loss or (has_labels and has_the_usual_loss(model))


def _refuse_cache() -> NoReturn:
    raise FlashPipeError("A cut model keeps no cache from one call to the next. Use generate.")
