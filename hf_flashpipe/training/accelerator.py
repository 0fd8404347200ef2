"""accelerate's `Accelerator`, for processes that are stages of one model instead of copies of it."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import torch
from accelerate import Accelerator, DistributedType
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import DynamoBackend, recursively_apply
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.cutting import is_on_another_stage
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.saving import save_adapters, save_stages
from hf_flashpipe.runtime.gradients import clip_by_global_norm
from hf_flashpipe.training.accelerate_private import is_prepared, remember
from hf_flashpipe.training.cutter import Cutter
from hf_flashpipe.training.pipeline import Pipeline
from hf_flashpipe.training.plugin import FlashPipePlugin
from hf_flashpipe.training.processes import prepare_launch

_OTHER_ENGINES = (DistributedType.DEEPSPEED, DistributedType.FSDP, DistributedType.MEGATRON_LM, DistributedType.XLA)


class FlashPipeAccelerator(Accelerator):
    """All processes see the same batches and the same loss, so to the training loop they act as one.

    Args:
        plugin: the pipeline's settings; by default those in the file that FLASHPIPE_CONFIG names, if it is set.
        **kwargs: `Accelerator`'s keywords.
    """

    def __init__(self, plugin: FlashPipePlugin | None = None, **kwargs: Any) -> None:
        self.plugin = FlashPipePlugin.or_default(plugin)
        prepare_launch(self.plugin, use_cpu=kwargs.get("cpu", False))
        super().__init__(**kwargs)
        self.cutter = Cutter(self.plugin, self.device, self.mixed_precision)
        self._pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()
        for setting, in_use in {
            str(self.distributed_type.value): self.distributed_type in _OTHER_ENGINES,
            "parallelism_config": self.parallelism_config is not None,
            "torch.compile (dynamo_backend)": self.state.dynamo_plugin.backend != DynamoBackend.NO,
            "dispatch_batches": self.dispatch_batches,
        }.items():
            if in_use:
                raise FlashPipeError(f"{setting} can't be combined with a flashpipe pipeline. Turn it off.")

    def load_model(self, name: str | os.PathLike[str], **kwargs: Any) -> Any:
        """Plan the stages and read this rank's weights only. Takes `from_pretrained`'s keywords.

        Unlike there, `dtype` defaults to float32: small updates vanish in half-precision weights.
        """
        pipeline = self.cutter.load(name, **kwargs)
        self._pipelines.add(pipeline)
        return pipeline.stage.model

    def prepare(self, *args: Any, device_placement: list[bool] | None = None) -> Any:
        for model in args:  # first, so that an optimizer that comes before its model loses the right parameters
            if isinstance(model, nn.Module) and Pipeline.of(model) is None:
                self.prepare_model(model)
        return super().prepare(*args, device_placement=device_placement)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Cut a model that is still whole, in place. A stage is the same for training and for evaluation."""
        if device_placement is False:
            raise FlashPipeError("device_placement is False, but a pipeline places each stage itself. Leave it out.")
        self._pipelines.add(self.cutter.prepare(model))
        remember(self, "models", model)
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        """An optimizer built on the whole model lets go of the other stages' parameters."""
        for group in optimizer.param_groups:
            kept = [index for index, parameter in enumerate(group["params"]) if not is_on_another_stage(parameter)]
            for key in {"params", "param_names"} & set(group):
                group[key] = [group[key][index] for index in kept]
        for parameter in list(filter(is_on_another_stage, optimizer.state)):
            del optimizer.state[parameter]
        return super().prepare_optimizer(optimizer, device_placement)

    def prepare_data_loader(
        self,
        data_loader: DataLoader[Any],
        device_placement: bool | None = None,
        slice_fn_for_dispatch: Callable[..., Any] | None = None,
    ) -> Any:
        """Every stage gets every batch. Each epoch starts from the first rank's random state, so all shuffle alike."""
        if not is_prepared(data_loader):
            data_loader = prepare_data_loader(
                data_loader,
                self.device,
                num_processes=1,
                process_index=0,
                put_on_device=self.device_placement if device_placement is None else device_placement,
                rng_types=["torch"],
                dispatch_batches=False,
                slice_fn_for_dispatch=slice_fn_for_dispatch,
                use_seedable_sampler=self.use_seedable_sampler,
                data_seed=self.dataloader_config.data_seed,
                non_blocking=self.non_blocking,
                use_stateful_dataloader=self.use_stateful_dataloader,
            )
        remember(self, "dataloaders", data_loader)
        return data_loader

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        prepared.split_batches = True  # one step per update, not one per process
        return prepared

    def clip_grad_norm_(self, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2) -> Tensor:
        """Clip by the norm over all stages, with a tied weight counted once, and return that norm."""
        stages = [pipeline.stage for pipeline in self._pipelines]
        copies = [parameter for stage in stages if stage.is_last for parameter in stage.tied_parameters]
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        return clip_by_global_norm(listed, max_norm, float(norm_type), copies=copies, device=self.device)

    def gather(self, tensor: Any) -> Any:
        """There is one copy of the model, so its values are already all there."""
        return recursively_apply(torch.atleast_1d, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """As `gather`, but for any object. The last batch's remainder is dropped as accelerate drops it."""
        if not use_gather_object:
            with contextlib.suppress(TypeError):  # not all tensors
                return super().gather_for_metrics(self.gather(input_data))
        return input_data

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """Any reduction over the one copy of the model is its own value."""
        return recursively_apply(lambda value: value.clone() if scale == 1 else value * scale, tensor)

    def save_model(
        self,
        model: nn.Module,
        save_directory: str | os.PathLike[str],
        max_shard_size: int | str = "5GB",
        safe_serialization: bool = True,
    ) -> None:
        """Write a folder for `from_pretrained`, or PEFT's for a model with adapters. Call it on every process."""
        pipeline, folder = Pipeline.of(model), Path(save_directory)
        if pipeline is None:
            raise FlashPipeError("The model is not cut into stages. Use its own save_pretrained, or prepare it first.")
        if not safe_serialization:
            raise FlashPipeError("safe_serialization is False, but a pipeline writes safetensors only. Leave it out.")
        if without_adapters(model) is not model:
            save_adapters(model, folder)
        elif hasattr(model, "peft_config"):
            raise FlashPipeError("The model has adapters but no PeftModel to save them. Add them with get_peft_model.")
        else:
            save_stages(model, folder, max_shard_size)
        if self.is_main_process:
            pipeline.plan.save(folder / "plan.json")
        self.wait_for_everyone()

    def get_state_dict(self, *_: Any, **__: Any) -> NoReturn:
        raise FlashPipeError("No rank holds the whole state dict. Call save_model(model, folder) on every process.")

    def save_state(self, *_: Any, **__: Any) -> NoReturn:
        raise FlashPipeError("This release can't save a pipeline's optimizer state. Use save_model for the weights.")

    def load_state(self, *_: Any, **__: Any) -> NoReturn:
        raise FlashPipeError("This release can't resume a pipeline's optimizer state. Use load_model for the weights.")
