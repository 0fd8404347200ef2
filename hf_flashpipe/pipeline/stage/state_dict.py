"""Makes a stage's `state_dict` the whole model's. The other stages' tensors are handles, which read when used."""

import functools
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_flashpipe.distributed.handles.handle import Handle, slot_of
from hf_flashpipe.distributed.handles.requests import ask
from hf_flashpipe.distributed.handles.slot import Source
from hf_flashpipe.distributed.ranks import gather_objects
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.weights.writing import PEFT_PREFIX, own_state, saves_adapters
from hf_flashpipe.patches.peft import around_adapter_state
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.runtime.cut_model import OnAnotherStage, changes_of, is_own_part_only, own_part_only

_POLL_SECONDS = 0.002


def complete_state_dict(pipeline: Pipeline) -> None:
    """Collective. Tell each placeholder which ranks hold its module."""
    model = pipeline.model
    names_by_rank = gather_objects(list(own_state(model)))
    ranks = _first_replicas(pipeline)
    for name, module in model.named_modules():
        if isinstance(module, OnAnotherStage):
            holders = [rank for rank in ranks if any(key.startswith(f"{name}.") for key in names_by_rank[rank])]
            vars(module)["remote_state"] = functools.partial(_remote_state, weakref.ref(pipeline), name, holders)
    if "flashpipe_changes" not in vars(model):
        changes_of(model)
        model.register_state_dict_post_hook(_replace_stale_copy)
    if isinstance(model, PreTrainedModel):
        around_adapter_state(_adapter_state)


def state_to_save(model: Any, given: Mapping[str, Tensor]) -> Mapping[str, Tensor] | None:
    """What `save_pretrained(state_dict=given)` must write, or None if that is the model as it stands."""
    whole, own = model.state_dict(), own_state(model)
    if saves_adapters(model):
        needed = {name for name in whole if any(adapter in name.split(".") for adapter in model.peft_config)}
    else:
        needed = set(whole) - set(getattr(model, "all_tied_weights_keys", None) or ())
    present = {name: tensor for name, tensor in given.items() if name in own}
    is_current = all(
        torch.equal(tensor, own[name].to(tensor.device)) and tensor.dtype == own[name].dtype
        for name, tensor in present.items()
    )
    others = [tensor for name, tensor in given.items() if name not in own]
    if needed <= given.keys():
        return None if is_current and all(map(_is_untouched, others)) else given
    # As FastChat does, a script may pass copies of the parameters that it sees, which here are this rank's.
    is_trained = any(parameter.requires_grad for parameter in model.parameters())
    if is_current and is_trained and not others and needed & own.keys() <= present.keys():
        return None
    raise FlashPipeError(
        f"The state_dict lacks {min(needed - given.keys())}, so it is only a part of the model. Take it from "
        "model.state_dict(), which has every stage's weights, or leave it out to save the model as it stands."
    )


def _first_replicas(pipeline: Pipeline) -> list[int]:
    placement = pipeline.settings.placement
    return sorted({placement.ranks(chunk)[0] for chunk in range(placement.chunks)})


def _adapter_state(stock: Callable[..., Any], model: Any, state_dict: Any = None, *args: Any, **kwargs: Any) -> Any:
    """PEFT picks an adapter's tensors by the modules that it sees, so each stage is asked for its own picks."""
    if (pipeline := Pipeline.of(model)) is None or is_own_part_only() or pipeline.settings.placement.stages == 1:
        return stock(model, state_dict, *args, **kwargs)
    state = model.state_dict() if state_dict is None else state_dict
    prefix = PEFT_PREFIX * (model is not pipeline.model)
    picks: dict[str, str] = {}
    for rank in _first_replicas(pipeline):
        picks |= ask(rank, _picks, pipeline.name, changes_of(pipeline.model), args, kwargs)
    return {prefix + saved: state[prefix + name] for saved, name in picks.items() if prefix + name in state}


def _picks(pipeline: str, changes: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, str]:
    """From each name that PEFT would save on this stage to that tensor's name in the state dict."""
    from peft import get_peft_model_state_dict

    state = _held_state(pipeline, changes, "")
    with own_part_only():
        picked = get_peft_model_state_dict(Pipeline.by_name[pipeline].model, state, *args, **kwargs)
    names = {id(tensor): name for name, tensor in state.items()}
    if not all(id(tensor) in names for tensor in picked.values()):
        raise FlashPipeError("This kind of adapter has no state dict across stages. Use save_pretrained.")
    return {saved: names[id(tensor)] for saved, tensor in picked.items()}


def _is_untouched(tensor: Tensor) -> bool:
    return isinstance(tensor, Handle) and slot_of(tensor).origin is not None


def _remote_state(owner: "weakref.ref[Pipeline]", module: str, holders: Sequence[int]) -> dict[str, Tensor]:
    """Where two stages hold a tied weight, the later one counts: its copy is never behind."""
    pipeline = owner()
    assert pipeline is not None
    pipeline.require_other_stages()
    handles: dict[str, Tensor] = {}
    for rank in holders:
        for name, (shape, dtype) in ask(rank, _describe, pipeline.name, changes_of(pipeline.model), module).items():
            source = Source(name, functools.partial(_read, pipeline, rank, module, name), is_constant=False)
            handles[name] = Handle.of_source(source, torch.empty(shape, dtype=dtype, device="meta"), pipeline.device)
    return handles


def _replace_stale_copy(model: nn.Module, state: dict[str, Tensor], prefix: str, _: object) -> None:
    pipeline = Pipeline.of(model)
    if pipeline is None or is_own_part_only() or not (pipeline.runner.has_a_stale_copy and pipeline.runner.is_first):
        return
    last = pipeline.settings.placement.ranks(pipeline.settings.placement.chunks - 1)[0]
    for parameter in pipeline.runner.tied:
        module = pipeline.runner.updates.names[parameter].rpartition(".")[0]
        for name, handle in _remote_state(weakref.ref(pipeline), module, [last]).items():
            state[f"{prefix}{module}.{name}"] = handle


def _read(pipeline: Pipeline, rank: int, module: str, name: str) -> Tensor:
    if pipeline.runner.has_batches_in_flight:
        raise FlashPipeError(
            f"Under the {pipeline.settings.schedule.name} schedule the stages are at different updates. Call "
            "accelerator.drain() on every process before you read the state dict."
        )
    return ask(rank, _tensor, pipeline.name, changes_of(pipeline.model), module, name)


def _describe(pipeline: str, changes: int, module: str) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in _held_state(pipeline, changes, module).items()}


def _tensor(pipeline: str, changes: int, module: str, name: str) -> Tensor:
    if name not in (state := _held_state(pipeline, changes, module)):
        raise FlashPipeError(f"The model no longer has {module}.{name}. Take its state_dict again.")
    return state[name]


def _held_state(name: str, changes: int, module: str) -> dict[str, Tensor]:
    """This runs on the holder, which may not yet have made the change that the reader has."""
    if (pipeline := Pipeline.by_name.get(name)) is None:
        raise FlashPipeError("Another process has dropped its stage of this model. Keep the model on every process.")
    deadline = time.monotonic() + pipeline.settings.timeout_seconds
    while changes_of(pipeline.model) < changes:
        if time.monotonic() > deadline:
            raise FlashPipeError("The model was adapted or updated on only some processes. Do the same on all.")
        time.sleep(_POLL_SECONDS)
    return own_state(pipeline.model.get_submodule(module))
