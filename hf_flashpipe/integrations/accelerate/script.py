"""The accelerator of a script that was written for DDP."""

import contextlib
from typing import Any

from accelerate import Accelerator
from torch import nn

from hf_flashpipe.distributed.errands import serve_errands
from hf_flashpipe.integrations.accelerate.accelerator import FlashPipeAccelerator
from hf_flashpipe.pipeline.pipeline import Pipeline


class ScriptAccelerator(FlashPipeAccelerator):
    """Each process has batches and a loss of its own, so loaders, schedulers and gathering are accelerate's."""

    prepare_data_loader = Accelerator.prepare_data_loader
    prepare_scheduler = Accelerator.prepare_scheduler

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.num_pipelines = self.num_processes

    def sharing_batches(self, pipeline: Pipeline) -> Any:
        return contextlib.nullcontext()

    def gather(self, tensor: Any) -> Any:
        serve_errands()
        return Accelerator.gather(self, tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        serve_errands()
        return Accelerator.gather_for_metrics(self, input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        serve_errands()
        return Accelerator.reduce(self, tensor, reduction, scale)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """This stage's, which is good for `save_pretrained` alone."""
        return model.state_dict()
