"""What a script gets from `prepare`, or from `DistributedDataParallel`, in the place of DDP's wrapper."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from accelerate.utils import convert_to_fp32
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import GenerationMixin, PreTrainedModel

from hf_flashpipe.distributed.meetings import Priority
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.exactness.other_heads import is_a_decoder
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.handles.conversion import has_handles
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.whole.calls import intercept_calls
from hf_flashpipe.pipeline.whole.model import WholeModel
from hf_flashpipe.pipeline.whole.outputs import Outputs


def is_for_a_pipeline(model: nn.Module) -> bool:
    """Any other module, such as a small head, is left to DDP itself."""
    base = without_adapters(_uncompiled(model))
    return (
        isinstance(base, GenerationMixin)
        or (isinstance(base, PreTrainedModel) and is_a_decoder(type(base)))
        or has_handles(model)
    )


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


def run_in_mixed_precision(model: nn.Module, cutter: Cutter) -> None:
    """As accelerate does for DDP. A trainer may have given the model a forward that runs the head itself."""
    root, dtype = _uncompiled(model), cutter.autocast_dtype()
    if dtype is not None and getattr(root.forward, "func", None) is not _under_autocast:
        wrapped = functools.partial(_under_autocast, root.forward, cutter.device.type, dtype)
        vars(root)["forward"] = functools.update_wrapper(wrapped, root.forward)


def _under_autocast(forward: Callable[..., Any], device: str, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device, dtype, cache_enabled=False):
        output = forward(*args, **kwargs)
    return output if isinstance(output, Outputs) else convert_to_fp32(output)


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
        # A module of the script's own has no call that would place its weights.
        if whole.may_plan(trains=True) and not isinstance(whole.base, PreTrainedModel):
            with whole.meeting("plan", Priority.STEP) as all_came:
                if all_came:
                    whole.settle(trains=True)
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
