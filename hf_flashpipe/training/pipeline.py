"""A model's stage on this rank, and the forward that runs the whole pipeline in its place."""

import contextlib
import functools
import inspect
import warnings
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.batches import Documents, Microbatch, split_documents
from hf_flashpipe.models.cutting import ModelStage
from hf_flashpipe.models.families import quadratic_cost, without_adapters
from hf_flashpipe.planner.microbatches import count_microbatches, deal_documents
from hf_flashpipe.planner.plan import Plan
from hf_flashpipe.runtime import ranks
from hf_flashpipe.runtime.executor import Executor
from hf_flashpipe.runtime.gradients import holding_gradients, release_on_backward, sum_tied_gradients
from hf_flashpipe.runtime.transport import connect
from hf_flashpipe.schedules.orders import SCHEDULES, forward_only
from hf_flashpipe.schedules.transfers import build_schedule
from hf_flashpipe.training.plugin import FlashPipePlugin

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
    """Cuts `model` in place. It stays the same object of the same class, but calling it runs a step on all ranks."""

    def __init__(self, model: Any, plugin: FlashPipePlugin, plan: Plan, device: torch.device) -> None:
        self.plugin, self.plan = plugin, plan
        self.stage = ModelStage(model, plan.stages[ranks.own_rank()].modules, device)
        self.autocast_dtype: torch.dtype | None = None
        self._transport = connect(device)
        self._has_dropout = False

        signature = inspect.signature(model.forward)

        @functools.wraps(model.forward)  # the Trainer reads the signature to choose the data's columns
        def forward(*args: Any, **kwargs: Any) -> PipelineOutput | tuple[Tensor]:
            return self._call(**dict(zip(signature.parameters, args, strict=False)), **kwargs)

        model.forward, model.flashpipe_pipeline = forward, self
        refuse_whole_model_methods(model)

    @staticmethod
    def of(model: nn.Module) -> "Pipeline | None":
        return getattr(without_adapters(model), "flashpipe_pipeline", None)

    def settle(self, autocast_dtype: torch.dtype | None, *, master_weights: bool) -> None:
        """Collective: agree on what the user may have changed since the cut, such as adapters and frozen weights."""
        stage, self.autocast_dtype = self.stage, autocast_dtype
        for parameter in stage.model.parameters():
            if master_weights and parameter.requires_grad:
                parameter.data = parameter.data.float()
        stage.model.to(stage.device)

        drops = stage.model.config.attention_dropout > 0 or any(
            isinstance(module, nn.Dropout) and module.p > 0 for module in stage.model.modules()
        )
        dtype = stage.model.get_input_embeddings().weight.dtype if stage.is_first else None
        tied = [(parameter.shape, parameter.requires_grad) for parameter in stage.tied_parameters]
        all_drops, dtypes, all_tied = zip(*ranks.gather_objects((drops, dtype, tied)), strict=True)
        if all_tied[0] != all_tied[-1]:
            raise FlashPipeError(
                "The tied embedding is frozen or adapted on only one of the first and last stage. Do the same on both."
            )
        self._has_dropout, stage.activation_dtype = any(all_drops), dtypes[0]
        for parameter in stage.tied_parameters:  # a model made from a config differs from rank to rank
            self._transport.copy_from_first_to_last(parameter.data)

    def _call(
        self, *, num_items_in_batch: Tensor | int | None = None, return_dict: bool | None = None, **batch: Any
    ) -> PipelineOutput | tuple[Tensor]:
        microbatches = self._deal(self._agree_on(batch), num_items_in_batch)
        if torch.is_grad_enabled():
            with holding_gradients(self.stage.model.parameters()) as held:
                loss = self._run(microbatches)
                sum_tied_gradients(self.stage.tied_parameters, self._transport)
            loss = release_on_backward(loss, held)
        else:
            loss = self._run(microbatches)
        return (loss,) if return_dict is False else PipelineOutput(loss=loss)

    def _agree_on(self, batch: dict[str, Any]) -> Documents:
        """Ranks with different batches would train the last stage's labels on the first stage's inputs."""
        documents = split_documents(batch, self.stage.model.config.vocab_size)
        fingerprints = ranks.gather_scalars(torch.tensor(documents.fingerprint(), device=self.stage.device))
        if len(set(fingerprints.tolist())) > 1:
            raise FlashPipeError(
                "The stages were given different batches, but each needs the same one. Pass the data loader through "
                "accelerator.prepare, use no DistributedSampler, and call set_seed if the data is drawn at random."
            )
        return documents

    def _deal(self, documents: Documents, labelled_in_step: Tensor | int | None) -> list[Microbatch]:
        lengths, device = documents.lengths, self.stage.device
        count = count_microbatches(
            self.plugin.num_microbatches,
            documents=len(lengths),
            tokens=sum(lengths),
            stages=len(self.plan.stages),
            on_cpu=device.type == "cpu",
        )
        dealt = deal_documents(lengths, count, quadratic_cost(self.stage.model.config))
        labelled = documents.labelled_tokens if labelled_in_step is None else float(labelled_in_step)
        return documents.pack(dealt, 1 / (labelled or 1), device)

    def _run(self, microbatches: list[Microbatch]) -> Tensor:
        stage, device = self.stage, self.stage.device
        order = SCHEDULES[schedule_name(self.plugin)] if torch.is_grad_enabled() else forward_only
        actions = build_schedule(order, len(self.plan.stages), len(microbatches))[ranks.own_rank()]
        recompute = recompute_mode(self.plugin, checkpointing_enabled(stage.model))
        stage.recompute_layers = recompute == "layer"

        # The caller's autocast is honoured in the forward passes, but must not reach the backward ones.
        ambient = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        stage.autocast_dtype = self.autocast_dtype or ambient
        with torch.autocast(device.type, enabled=False), self._dropout_randomness():
            losses = Executor(stage, microbatches, self._transport, recompute == "stage").run(actions)
        return ranks.gather_scalars(sum(losses, torch.zeros((), device=device)).float())[-1]

    def _dropout_randomness(self) -> contextlib.AbstractContextManager[None]:
        """Stages seeded alike would draw the same masks, and unequal use would part the ranks' data generators."""
        if not (self._has_dropout and self.stage.model.training):
            return contextlib.nullcontext()
        return ranks.private_randomness(int(torch.randint(2**62, ())) + ranks.own_rank(), self.stage.device)


def schedule_name(plugin: FlashPipePlugin) -> str:
    return "1f1b" if plugin.schedule == "auto" else plugin.schedule


def checkpointing_enabled(model: nn.Module) -> bool:
    return bool(getattr(model.model, "gradient_checkpointing", False))


def recompute_mode(plugin: FlashPipePlugin, gradient_checkpointing: bool) -> str:
    if gradient_checkpointing and plugin.recompute in ("none", "stage"):
        warnings.warn(
            f'Gradient checkpointing is on, so flashpipe.recompute is "layer", not "{plugin.recompute}".', stacklevel=1
        )
    return "layer" if gradient_checkpointing or plugin.recompute == "auto" else plugin.recompute


def refuse_whole_model_methods(model: nn.Module) -> None:
    """On one stage they would silently act on a part of the model."""

    def refuse(method: str, *_: Any, **__: Any) -> NoReturn:
        raise FlashPipeError(f"{method} can't work on a model cut into stages. {_NEED_THE_WHOLE_MODEL[method]}")

    for method in _NEED_THE_WHOLE_MODEL:
        setattr(model, method, functools.partial(refuse, method))
