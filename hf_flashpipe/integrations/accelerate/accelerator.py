"""accelerate's `Accelerator`, for processes that are stages of one model instead of copies of it."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from accelerate import DistributedType
from accelerate.data_loader import prepare_data_loader
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from transformers import PreTrainedModel

from hf_flashpipe import trace
from hf_flashpipe.distributed.errands import serve_errands
from hf_flashpipe.distributed.network import Network
from hf_flashpipe.distributed.watchdog import destroy_group_at_exit, watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.accelerate.gathering import GathersOverPipelines
from hf_flashpipe.integrations.accelerate.private import is_prepared, remember, stock_optimizer
from hf_flashpipe.integrations.accelerate.state import SavesState
from hf_flashpipe.integrations.setup import compile_options, prepare_launch
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.sequential.chunk import LossFunction
from hf_flashpipe.models.weights.adapters import add_adapters
from hf_flashpipe.pipeline import saving
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.pipeline.tracing import tracing
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.runtime.cut_model import is_on_another_stage

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel

_OTHER_ENGINES = (DistributedType.DEEPSPEED, DistributedType.FSDP, DistributedType.MEGATRON_LM, DistributedType.XLA)


class FlashPipeAccelerator(GathersOverPipelines, SavesState):
    """The processes of one pipeline see the same batches, and all see the same loss.

    Args:
        plugin: the pipeline's settings; by default those in the file that FLASHPIPE_CONFIG names, if it is set.
            A trainer passes on its cutter.
        **kwargs: `Accelerator`'s keywords.
    """

    def __init__(self, plugin: FlashPipePlugin | Cutter | None = None, **kwargs: Any) -> None:
        if isinstance(plugin, Cutter):
            super().__init__(**kwargs)
            self.cutter = plugin
            settings = plugin.settings
        else:
            settings = prepare_launch(FlashPipePlugin.or_default(plugin), use_cpu=kwargs.get("cpu", False))
            super().__init__(**kwargs)
            compiling = compile_options(self.state.dynamo_plugin)
            self.cutter = Cutter(settings, self.device, self.mixed_precision, compiling=compiling)
        self.plugin = settings.plugin
        self.num_pipelines = settings.pipelines
        self._network = Network(settings.placement, self.cutter.device)
        # Not sets, as every rank must go through them in the same order.
        self._pipelines = weakref.WeakKeyDictionary[Pipeline, None]()
        self._stock_optimizers = weakref.WeakKeyDictionary[Optimizer, None]()
        if self.gradient_accumulation_steps > 1 and not settings.schedule.flushes:
            raise FlashPipeError(
                f"gradient_accumulation_steps is {self.gradient_accumulation_steps}, but the {settings.schedule.name} "
                "schedule updates after every batch. Multiply the batch size by that number, or use the 1f1b schedule."
            )
        for setting, in_use in {
            str(self.distributed_type.value): self.distributed_type in _OTHER_ENGINES,
            "parallelism_config": self.parallelism_config is not None,
            "dispatch_batches": self.dispatch_batches and not settings.as_ddp,
        }.items():
            if in_use:
                raise FlashPipeError(f"{setting} can't be combined with a flashpipe pipeline. Turn it off.")

    def load_model(
        self,
        name: str | os.PathLike[str],
        *,
        peft_config: "PeftConfig | None" = None,
        workload: Workload | None = None,
        **kwargs: Any,
    ) -> "PreTrainedModel | PeftModel":
        """Plan the stages and read this rank's weights only.

        Args:
            name: a folder or a hub name.
            peft_config: adapters to plan for and to add.
            workload: a typical batch, to plan for.
            **kwargs: `from_pretrained`'s keywords, such as `quantization_config`. Unlike there, `dtype` defaults to
                float32: small updates vanish in half-precision weights.
        """
        self.cutter.workload = workload or self.cutter.workload
        pipeline = self.cutter.load(name, peft_config, **kwargs)
        self._pipelines[pipeline] = None
        model = without_adapters(pipeline.model)
        return model if peft_config is None else add_adapters(model, peft_config, seed=None)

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
        pipeline = self.cutter.prepare(model)
        self._pipelines[pipeline] = None
        if self.cutter.compiling is not None:
            pipeline.compile_layers(**self.cutter.compiling)
        remember(self, "models", model)
        return model

    def prepare_sequential(
        self, model: nn.Sequential, loss_fn: LossFunction = nn.functional.cross_entropy, example: Tensor | None = None
    ) -> nn.Module:
        """Cut it between its children, in place. `model(input, labels).loss` then runs a step.

        Args:
            loss_fn: of the output and the labels. Its mean is over rows, or weighted as torch's own class losses are.
            example: one micro-batch's input, to profile with.
        """
        if not isinstance(model, nn.Sequential) or Pipeline.of(model) is not None:
            raise FlashPipeError("prepare_sequential takes an nn.Sequential that is still whole. Else use prepare.")
        self.cutter.cut_sequential(model, loss_fn, example)
        return self.prepare_model(model)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        """An optimizer built on the whole model lets go of the other stages' parameters."""
        for group in optimizer.param_groups:
            kept = [index for index, parameter in enumerate(group["params"]) if not is_on_another_stage(parameter)]
            for key in {"params", "param_names"} & set(group):
                group[key] = [group[key][index] for index in kept]
        for parameter in list(filter(is_on_another_stage, optimizer.state)):
            del optimizer.state[parameter]
        stock = stock_optimizer(optimizer)
        self._stock_optimizers[stock] = None
        for pipeline in self._holding(parameter for group in stock.param_groups for parameter in group["params"]):
            pipeline.use(stock)
        return super().prepare_optimizer(optimizer, device_placement)

    def prepare_data_loader(
        self,
        data_loader: DataLoader[Any],
        device_placement: bool | None = None,
        slice_fn_for_dispatch: Callable[..., Any] | None = None,
    ) -> Any:
        """Shards by pipeline. Each epoch starts from the first rank's random state, so all shuffle alike."""
        if not is_prepared(data_loader):
            data_loader = prepare_data_loader(
                data_loader,
                self.device,
                num_processes=self.num_pipelines,
                process_index=self.pipeline_index,
                split_batches=self.split_batches,
                even_batches=self.even_batches,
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

    @contextlib.contextmanager
    def sharing_batches(self, pipeline: Pipeline) -> Iterator[None]:
        """In here, equal replicas share out the documents of one batch, so none needs rows to fill up its own."""
        before = self.num_pipelines, pipeline.splitter
        self.num_pipelines = 1
        pipeline.splitter = replace(pipeline.splitter, pipelines=1)
        try:
            yield
        finally:
            self.num_pipelines, pipeline.splitter = before

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        prepared.split_batches = True  # one step per update, not one per process
        return prepared

    def clip_grad_norm_(self, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2) -> Tensor:
        """Clip by the norm over all stages, and return it. Without a flush, each stage goes by its own norm."""
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        holders = self._holding(listed)
        if not holders:
            raise FlashPipeError("clip_grad_norm_ came before any model was cut. Call load_model or prepare first.")
        with watched(self.cutter.settings.timeout_seconds), trace.span("optimizer", "clip"):
            return holders[-1].runner.clip(listed, max_norm, float(norm_type))

    def save_model(
        self,
        model: nn.Module,
        save_directory: str | os.PathLike[str],
        max_shard_size: int | str = "5GB",
        safe_serialization: bool = True,
    ) -> None:
        """Write a folder for `from_pretrained`, or PEFT's for a model with adapters.

        If only the first process calls it, the others take part once they reach `wait_for_everyone`, or exit.
        """
        if not safe_serialization:
            raise FlashPipeError("safe_serialization is False, but a pipeline writes safetensors only. Leave it out.")
        saving.save_model(model, Path(save_directory), max_shard_size=max_shard_size)

    def wait_for_everyone(self) -> None:
        serve_errands()
        super().wait_for_everyone()

    def drain(self) -> None:
        """Finish and apply the batches that a PipeDream schedule has in flight. Call it on every process.

        Saving, evaluating and `end_training` do this themselves.
        """
        for pipeline in self._pipelines:
            pipeline.drain()

    def end_training(self) -> None:
        """Drain, and finish the trackers. The processes stay joined until they exit, so a save may follow."""
        if not self.cutter.settings.as_ddp:  # a DDP script may call it on one process, and has nothing in flight
            serve_errands()
            self.drain()
        for tracker in self.trackers:
            tracker.finish()
        destroy_group_at_exit()

    def trace(self, path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """Write the steps inside as a Chrome or Perfetto trace, and report where each rank's time went."""
        return tracing(Path(path), self._stock_optimizers, self.device)

    def get_state_dict(self, *_: Any, **__: Any) -> NoReturn:
        raise FlashPipeError("No rank holds the whole state dict. Call save_model(model, folder) on every process.")

    def _holding(self, parameters: Iterable[Tensor]) -> list[Pipeline]:
        """A wholly frozen stage has nothing to show, but must still join the other stages' collectives."""
        given = set(parameters)
        holders = [pipeline for pipeline in self._pipelines if not given.isdisjoint(pipeline.model.parameters())]
        trained = [pipeline for pipeline in self._pipelines if pipeline.count_parameters(only_trainable=True)]
        return holders or (trained or list(self._pipelines))[-1:]
