"""accelerate's `Accelerator`, for processes that are stages of one model instead of copies of it."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from transformers import PreTrainedModel

from hf_flashpipe import trace
from hf_flashpipe.distributed.meetings import stand_by
from hf_flashpipe.distributed.network import Network
from hf_flashpipe.distributed.watchdog import watched
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.accelerate.core import PipelineAccelerator, Stages
from hf_flashpipe.integrations.accelerate.private import is_prepared, remember, stock_optimizer
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.head import overriding
from hf_flashpipe.models.sequential.chunk import LossFunction
from hf_flashpipe.models.weights.adapters import add_adapters
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.pipeline.stage.optimizers import use_optimizer
from hf_flashpipe.pipeline.stage.saving import save_model
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.runtime.cut_model import is_on_another_stage
from hf_flashpipe.runtime.sharing import BatchPerPipeline

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel


class FlashPipeAccelerator(PipelineAccelerator):
    """The processes of one pipeline see the same batches, and all see the same loss.

    Args:
        plugin: the pipeline's settings; by default those in the file that FLASHPIPE_CONFIG names, if it is set.
            A trainer passes on its cutter.
        **kwargs: `Accelerator`'s keywords.
    """

    def __init__(self, plugin: FlashPipePlugin | Cutter | None = None, **kwargs: Any) -> None:
        super().__init__(plugin, **kwargs)
        settings = self.cutter.settings
        self.num_pipelines = settings.pipelines  # one for each of a number of equal replicas, else one
        self._network = Network(settings.placement, self.cutter.device)
        self._pipelines = weakref.WeakKeyDictionary[Pipeline, None]()  # not a set, as all ranks need one order
        if self.gradient_accumulation_steps > 1 and not settings.schedule.flushes:
            raise FlashPipeError(
                f"gradient_accumulation_steps is {self.gradient_accumulation_steps}, but the {settings.schedule.name} "
                "schedule updates after every batch. Multiply the batch size by that number, or use the 1f1b schedule."
            )
        if self.mixed_precision == "fp16" and not settings.schedule.flushes:
            raise FlashPipeError(
                f"fp16 needs one loss scale, and so a flush, which the {settings.schedule.name} schedule lacks. "
                "Use bf16, or the 1f1b schedule."
            )
        if self.dispatch_batches:
            self._refuse("dispatch_batches")

    @property
    def pipeline_index(self) -> int:
        return self.process_index % self.num_pipelines

    def pipeline_of(self, model: nn.Module) -> Pipeline:
        return Pipeline.of(model) or self.cutter.prepare(model)

    def on_stages(
        self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer] = (), *, writes: bool = False
    ) -> contextlib.AbstractContextManager[Stages]:
        return contextlib.nullcontext((models, optimizers))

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
                float32: small updates vanish in half-precision weights. For another head than a language model's,
                give `auto_class`, such as `AutoModelForSequenceClassification`.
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
        """Cut a model that is still whole, in place. With `evaluation_mode` it is taken for a second model."""
        if device_placement is False:
            raise FlashPipeError("device_placement is False, but a pipeline places each stage itself. Leave it out.")
        pipeline = self.cutter.prepare(model, is_second=evaluation_mode)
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
        for pipeline in self._holding(parameter for group in stock.param_groups for parameter in group["params"]):
            use_optimizer(pipeline, stock)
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
    def sharing_batches(self, model: nn.Module) -> Iterator[None]:
        """In here, equal replicas share out the documents of one batch, so none needs rows to fill up its own."""
        pipeline = self.pipeline_of(model)
        splitter = replace(pipeline.splitter, sharing=BatchPerPipeline(pipeline.network, 1))
        with overriding(self, num_pipelines=1), overriding(pipeline, splitter=splitter):
            yield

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
        self.unscale_gradients()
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
        save_model(model, Path(save_directory), max_shard_size=max_shard_size)

    def wait_for_everyone(self) -> None:
        stand_by()
        super().wait_for_everyone()

    def drain(self) -> None:
        """Finish and apply the batches that a PipeDream schedule has in flight. Call it on every process.

        Saving, evaluating and `end_training` do this themselves.
        """
        for pipeline in self._pipelines:
            pipeline.drain()

    def end_training(self) -> None:
        """Drain, and finish the trackers. The processes stay joined until they exit, so a save may follow."""
        stand_by()
        self.drain()
        super().end_training()

    def gather(self, tensor: Any) -> Any:
        """Joins the values of the pipelines. The stages of one pipeline all have the same, so it counts once."""
        return recursively_apply(self._gather_tensor, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """As `gather`, but also for lists of any objects. The rows that evened out the last batch are dropped."""
        if not use_gather_object:
            with contextlib.suppress(TypeError):  # not all tensors
                return super().gather_for_metrics(
                    recursively_apply(torch.atleast_1d, input_data, error_on_other_type=True)
                )
        if self.num_pipelines == 1:
            return input_data
        joined = [item for items in self._network.gather_over_replicas(input_data) for item in items]
        state = self.gradient_state
        return joined[: state.remainder] if state.end_of_dataloader and state.remainder > 0 else joined

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """Over the pipelines."""
        reductions: dict[str, Callable[..., Tensor]] = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}
        if reduction not in (*reductions, "none"):
            raise FlashPipeError(f"reduction is {reduction!r}. Use one of: {', '.join(reductions)}, none.")

        def reduced(value: Tensor) -> Tensor:
            if self.num_pipelines > 1 and reduction != "none":
                values = self._gather_tensor(value[None])
                value = reductions[reduction](values * 1.0 if reduction == "mean" else values, 0)
            return value.clone() if scale == 1 else value * scale

        return recursively_apply(reduced, tensor)

    def _holding(self, parameters: Iterable[Tensor]) -> list[Pipeline]:
        """A wholly frozen stage has nothing to show, but must still join the other stages' collectives."""
        given = set(parameters)
        holders = [pipeline for pipeline in self._pipelines if not given.isdisjoint(pipeline.model.parameters())]
        trained = [pipeline for pipeline in self._pipelines if pipeline.count_parameters(only_trainable=True)]
        return holders or (trained or list(self._pipelines))[-1:]

    def _gather_tensor(self, tensor: Tensor) -> Tensor:
        if self.num_pipelines == 1:
            return torch.atleast_1d(tensor)
        return torch.cat(self._network.gather_over_replicas(torch.atleast_1d(tensor.detach().cpu()))).to(tensor.device)
