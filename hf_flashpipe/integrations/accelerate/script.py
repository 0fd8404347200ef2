"""The accelerator of a script that was written for DDP."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from hf_flashpipe.distributed.handles.handle import slot_of
from hf_flashpipe.distributed.handles.slot import protect_snapshots
from hf_flashpipe.distributed.meetings import Priority
from hf_flashpipe.distributed.ranks import gather_objects
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.accelerate.core import PipelineAccelerator, Stages
from hf_flashpipe.integrations.accelerate.private import has_state_hooks, recall, remember
from hf_flashpipe.integrations.accelerate.state import is_our_state
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.whole.optimizer import OptimizerOnStage
from hf_flashpipe.pipeline.whole.saving import note_saved
from hf_flashpipe.pipeline.whole.updates import models_of
from hf_flashpipe.pipeline.whole.wrapper import (
    PipelineParallel,
    is_for_a_pipeline,
    prepare,
    run_in_mixed_precision,
    whole_model_of,
)


class ScriptAccelerator(PipelineAccelerator):
    """Each process has batches and a loss of its own, so loaders, schedulers and gathering are accelerate's."""

    def __init__(self, *args: Any, cutter: Cutter | None = None, **kwargs: Any) -> None:
        super().__init__(cutter, *args, **kwargs)
        self.num_pipelines = self.num_processes

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """The cut waits for the first call, which shows the batch."""
        if not is_for_a_pipeline(model):
            return super().prepare_model(model, device_placement, evaluation_mode)
        if not isinstance(model, PipelineParallel):
            trains = not evaluation_mode and any(parameter.requires_grad for parameter in model.parameters())
            prepare(model, self.cutter, trains=trains)
            if self.device_placement if device_placement is None else device_placement:
                nn.Module.to(model, self.device)
            run_in_mixed_precision(model, self.cutter)
            remember(self, "models", model)
            return PipelineParallel(model) if trains and self.num_processes > 1 else model
        remember(self, "models", model.module)
        return model

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        """torch's function clips on the stages. accelerate's own would ask them for one gradient's norm at a time."""
        self.unscale_gradients()
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def pipeline_of(self, model: nn.Module) -> Pipeline:
        whole = whole_model_of(model)
        if whole.may_plan(trains=True):
            prepare(model, self.cutter, trains=True)
            with whole.required_meeting("Training"):
                whole.require_settled("Training", trains=True)
        if whole.pipeline is None:
            raise FlashPipeError(f"This trainer needs a model that runs as a pipeline. {whole.why_uncut}")
        return whole.pipeline

    @contextlib.contextmanager
    def on_stages(
        self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer] = (), *, writes: bool = False
    ) -> Iterator[Stages]:
        wholes = list(map(whole_model_of, models))
        with wholes[0].required_meeting("A checkpoint"), contextlib.ExitStack() as twins:
            for whole in wholes:
                whole.require_settled("A checkpoint")
                if writes:
                    protect_snapshots({slot_of(handle).home for handle in whole.parameters.values()})
                    whole.head_copies.drop()
                    whole.note_change()
            gather_objects(None)  # from here on, the holders may load
            own = [twins.enter_context(OptimizerOnStage.of(one).twin(models_of(one))) for one in optimizers]
            yield [whole.stage for whole in wholes], own
            gather_objects(None)  # and from here on, all may read

    def save_state(self, output_dir: str | os.PathLike[str] | None = None, **options: Any) -> Any:
        """In our format each rank writes its own part. What that can't hold is saved by accelerate, through handles."""
        if self._can_use_our_format("save_state", options):
            folder = super().save_state(output_dir)
        else:
            folder = Accelerator.save_state(self, output_dir, **options)
        if self.is_main_process:
            for model in filter(is_for_a_pipeline, recall(self, "models")):
                note_saved(whole_model_of(model), Path(folder))
        return folder

    def load_state(self, input_dir: str | os.PathLike[str] | None = None, **options: Any) -> None:
        if is_our_state(self, input_dir):
            super().load_state(input_dir, **options)
        else:
            Accelerator.load_state(self, input_dir, **options)

    def _can_use_our_format(self, method: str, options: dict[str, Any]) -> bool:
        models = recall(self, "models")
        is_usual = options in ({}, {"safe_serialization": True}) and not has_state_hooks(self)
        if not (is_usual and models and all(map(is_for_a_pipeline, models))):
            return False
        wholes = list(map(whole_model_of, models))
        with wholes[0].meeting(method, Priority.OPTIONAL, is_patient=True) as all_came:
            return all_came and not any(whole.settle() or whole.why_uncut for whole in wholes)
