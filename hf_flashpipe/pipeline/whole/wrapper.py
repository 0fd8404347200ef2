"""What a script gets from `prepare`, or from `DistributedDataParallel`, in the place of DDP's wrapper."""

from typing import Any, NoReturn, Self

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import GenerationMixin

from hf_flashpipe.distributed.meetings import Priority
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.handles.conversion import has_handles
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.whole.calls import intercept_calls, workload_of
from hf_flashpipe.pipeline.whole.model import WholeModel


def is_for_a_pipeline(model: nn.Module) -> bool:
    """Any other module, such as a small head, is left to DDP itself."""
    return isinstance(without_adapters(_uncompiled(model)), GenerationMixin) or has_handles(model)


def whole_model_of(model: nn.Module) -> WholeModel:
    """`model` may be wrapped, compiled or adapted."""
    return WholeModel.of(_uncompiled(model.module if isinstance(model, PipelineParallel) else model))


def prepare(model: nn.Module, cutter: Cutter, *, trains: bool) -> None:
    base = without_adapters(_uncompiled(model))
    if whole_model_of(model).base is not base:  # it has been trained as a part of another module
        del vars(base)["flashpipe_whole"]
    whole = whole_model_of(model)
    intercept_calls(whole.base)
    whole.prepare(_uncompiled(model), cutter, trains=trains)


class PipelineParallel(DistributedDataParallel):
    """It has DDP's `module` and `no_sync`, and libraries unwrap it as they would DDP's. `module` must be prepared."""

    def __init__(self, module: nn.Module) -> None:
        nn.Module.__init__(self)
        self.module = module
        self.require_backward_grad_sync = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        whole = whole_model_of(self.module)
        if not torch.is_grad_enabled():
            return self.module(*args, **kwargs)
        if whole.may_plan(trains=True):  # here too, as the call may go past the language model's own forward
            with whole.meeting("plan", Priority.STEP) as all_came:
                if all_came:
                    whole.settle(workload_of(dict(zip(["input_ids"], args, strict=False)) | kwargs), trains=True)
        whole.is_called_through_wrapper = True
        try:
            output = self.module(*args, **kwargs)
        finally:
            whole.is_called_through_wrapper = False
        whole.gradients.expect_backward(syncs=self.require_backward_grad_sync)
        return output

    def train(self, mode: bool = True) -> Self:
        return nn.Module.train(self, mode)

    def __getattr__(self, name: str) -> Any:
        """A script that was written for one GPU takes the wrapper for its model."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (self.module,)

    def join_hook(self, **_: Any) -> NoReturn:
        raise FlashPipeError(
            "A pipeline's step needs a batch from every process, so it can't join uneven inputs. Give each process as "
            "many batches, as accelerate's even_batches does."
        )

    def register_comm_hook(self, state: object, hook: Any) -> NoReturn:
        raise FlashPipeError(
            "A pipeline doesn't average gradients as DDP does, so it takes no comm hook. Leave it out."
        )


def _uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)
