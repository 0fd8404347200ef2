"""A model's stages on this rank, and the forward that runs the whole pipeline in its place."""

import functools
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers.utils import ModelOutput

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.fused_lora import fuse_lora
from hf_flashpipe.runtime.cut_model import CutModel, Dealer
from hf_flashpipe.runtime.network import Network
from hf_flashpipe.runtime.pipedream import PipeDreamRunner
from hf_flashpipe.runtime.runner import Runner
from hf_flashpipe.runtime.slow_bfloat16 import multiply_in_float32
from hf_flashpipe.runtime.watchdog import watched
from hf_flashpipe.training.out_of_memory import Expectation, explain_steps, explaining_out_of_memory
from hf_flashpipe.training.plugin import FlashPipePlugin
from hf_flashpipe.training.tuning import Tuner

_SAVE = "Call accelerator.save_model(model, folder) or trainer.save_model() on every process"
_NEED_THE_WHOLE_MODEL = {
    "save_pretrained": f"{_SAVE} instead.",
    "push_to_hub": f"{_SAVE}, and upload that folder.",
    "generate": f"{_SAVE}, and load that folder with from_pretrained.",
    "resize_token_embeddings": "Load the model whole, resize it, and then pass it to prepare.",
}


@dataclass
class PipelineOutput(ModelOutput):
    loss: Tensor | None = None

    @property
    def logits(self) -> NoReturn:
        raise AttributeError("A pipeline never holds whole logits. Use .loss, or save the model and load it whole.")


class Pipeline:
    """The model stays the same object of the same class, but calling it runs a step on all ranks.

    `signature` is a function with the arguments that such a call takes.
    """

    def __init__(
        self,
        cut: CutModel,
        plugin: FlashPipePlugin,
        tuner: Tuner,
        device: torch.device,
        signature: Callable[..., Any],
    ) -> None:
        arrangement = tuner.arrangement
        self.cut, self.model, self.plugin, self.tuner = cut, cut.model, plugin, tuner
        self.plan, self.arrangement = tuner.plan, arrangement
        self.device, self.network = device, Network(arrangement.layout, device)
        self.autocast_dtype: torch.dtype | None = None
        self.tokens_trained = 0  # by all pipelines, padding aside
        self._modes_in_flight: dict[nn.Module, bool] = {}
        schedule = arrangement.schedule
        self.runner = (
            Runner(schedule, cut.stages, self.network)
            if schedule.flushes
            else PipeDreamRunner(schedule, cut.stages, self.network, plugin.vertical_sync)
        )
        own = self.plan.stages[self.network.own_stages[0]]
        self.expectation = Expectation(own.peak_bytes, own.device_bytes, self.plan.recompute)
        self.dealer = Dealer(self.network, arrangement.pipelines, tuner.count_microbatches)

        names = list(inspect.signature(signature).parameters)

        @functools.wraps(signature)  # the Trainer reads the signature to choose the data's columns
        def forward(*args: Any, **kwargs: Any) -> PipelineOutput | tuple[Tensor]:
            if len(args) > len(names):
                raise FlashPipeError(f"The model was given {len(args)} arguments, but takes {', '.join(names)}.")
            return self._call(**dict(zip(names, args, strict=False)), **kwargs)

        self.model.forward, self.model.flashpipe_pipeline = forward, self
        refuse_whole_model_methods(self.model)

    @staticmethod
    def of(model: nn.Module) -> "Pipeline | None":
        return getattr(without_adapters(model), "flashpipe_pipeline", None)

    def settle(self, autocast_dtype: torch.dtype | None, *, master_weights: bool) -> None:
        """Collective: agree on what the user may have changed since the cut, such as adapters and frozen weights."""
        self.drain()
        self.autocast_dtype = autocast_dtype
        multiply_in_float32(self.model)
        with explaining_out_of_memory("placing its weights", self.expectation):
            for parameter in self.model.parameters():
                if master_weights and parameter.requires_grad:
                    parameter.data = parameter.data.float()
            self.model.to(self.device)
        self.cut.settle()
        router = self.runner.executor.router
        router.take_over(self.model)
        fuse_lora(self.model, router.casts)
        self.runner.tie(self.cut.tied_parameters)

    def use(self, optimizer: Optimizer) -> None:
        """Name an optimizer of this model."""
        self.runner.use(optimizer)
        explain_steps(optimizer, lambda: self.expectation)

    def compile_layers(self, **options: Any) -> None:
        if self.arrangement.schedule.splits_backward:
            warnings.warn(
                f"A compiled layer's backward can't be split, so {self.arrangement.schedule.name} keeps 1F1B's bubble.",
                stacklevel=1,
            )
        for stage in self.cut.stages.values():
            stage.compile_layers(**options)

    def make_replicas_equal(self) -> None:
        """Collective. Weights made from a config, and new adapters, differ from rank to rank."""
        self.network.copy_from_first_replica([*self.model.parameters(), *self.model.buffers()])

    def drain(self) -> None:
        """Collective. The batches in flight finish as they began, though the user may have called `eval` since."""
        present = {module: module.training for module in self._modes_in_flight}
        _set_modes(self._modes_in_flight)
        try:
            with watched(self.plugin.timeout_seconds, fatal=True):
                self.runner.drain()
        finally:
            _set_modes(present)
        self._modes_in_flight = {}

    def _call(self, *, return_dict: bool | None = None, **inputs: Any) -> PipelineOutput | tuple[Tensor]:
        batch, device = self.cut.deal(inputs, self.dealer), self.device
        recompute = recompute_mode(self.plugin, checkpointing_enabled(self.model))
        recompute = self.plan.recompute if recompute == "auto" else recompute
        self.runner.executor.recompute_stages = recompute == "stage"
        ambient = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        if not torch.is_grad_enabled():
            self.drain()  # before the settings below, which the batches in flight may not share
        use = self.tuner.memory_use(batch, recompute, self.autocast_dtype or ambient)
        self.runner.executor.keep_casts = use.keeps_casts
        for number, stage in self.cut.stages.items():
            stage.recomputed_layers, stage.selective_layers = use.recomputed[number]
            stage.autocast_dtype = self.autocast_dtype or ambient
        recomputes_all = all(
            stage.recomputed_layers and not stage.selective_layers for stage in self.cut.stages.values()
        )
        self.expectation = Expectation(use.peak_bytes, use.device_bytes, recompute, recomputes_all)

        with (
            watched(self.plugin.timeout_seconds, fatal=True),
            explaining_out_of_memory("in a step", self.expectation, in_a_pass=True),
        ):
            loss = self.runner.train(batch) if torch.is_grad_enabled() else self.runner.evaluate(batch)
        if torch.is_grad_enabled():
            if not self.arrangement.schedule.flushes:
                self._modes_in_flight = {module: module.training for module in self.model.modules()}
            self.tokens_trained += batch.tokens
        return (loss,) if return_dict is False else PipelineOutput(loss=loss)


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    for module, training in modes.items():
        module.training = training


def checkpointing_enabled(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "model", None), "gradient_checkpointing", False))


def recompute_mode(plugin: FlashPipePlugin, gradient_checkpointing: bool) -> str:
    if gradient_checkpointing and plugin.recompute in ("none", "selective", "stage"):
        warnings.warn(
            f'Gradient checkpointing is on, so flashpipe.recompute is "layer", not "{plugin.recompute}".', stacklevel=1
        )
    return "layer" if gradient_checkpointing else plugin.recompute


def refuse_whole_model_methods(model: nn.Module) -> None:
    """On one stage they would silently act on a part of the model."""

    def refuse(method: str, *_: Any, **__: Any) -> NoReturn:
        raise FlashPipeError(f"{method} can't work on a model cut into stages. {_NEED_THE_WHOLE_MODEL[method]}")

    for method in _NEED_THE_WHOLE_MODEL:
        if hasattr(model, method):
            setattr(model, method, functools.partial(refuse, method))
