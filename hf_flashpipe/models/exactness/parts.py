"""Finds a model's parts, from what transformers declares and from the order in which a tiny copy runs them."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.boundaries import SHARED_KEYS
from hf_flashpipe.models.exactness.halves import find_halves
from hf_flashpipe.models.exactness.tiny_copy import fill_randomly
from hf_flashpipe.models.families import Family, Stream
from hf_flashpipe.models.head import CAP, overriding
from hf_flashpipe.models.padded_rows import recording_inputs
from hf_flashpipe.models.rotary import rotaries_that_follow_the_batch
from hf_flashpipe.models.transformers_private import declared_routers


class Uncuttable(FlashPipeError):
    """Says why, in a clause."""


def find_parts(tiny: PreTrainedModel, batch: Mapping[str, Tensor]) -> Family:
    """Gives weights to the parts that `batch` reaches."""
    names = {module: name for name, module in reversed(list(tiny.named_modules()))}
    stack = _find_layers(tiny)
    owners = [stack.rsplit(".", depth)[0] for depth in range(stack.count("."), 0, -1)]
    layers = tuple(f"{stack}.{name}" for name, _ in tiny.get_submodule(stack).named_children())
    embedding, head = names.get(tiny.get_input_embeddings()), names.get(tiny.get_output_embeddings())
    others = list(_parts_beside(stack, tiny, ""))
    if not owners or embedding is None or head is None or not {embedding, head} <= set(others):
        raise Uncuttable("its embedding or its head is no module of its own, beside its text model's layers")
    # A model's device is that of its first weight, which may be a tower's.
    for name in (embedding, stack, head, next(tiny.named_parameters())[0].rpartition(".")[0]):
        fill_randomly(tiny.get_submodule(name))

    buffers = [buffer.clone() for buffer in _stored_buffers(tiny)]
    with watching(tiny, [*owners, *others, *layers]) as calls, torch.no_grad():
        tiny(**batch, use_cache=False)
        order, results = [name for name, _ in calls], dict(calls)
        random_state, capped = _random_state(batch), tiny(**batch, use_cache=False).logits
        is_random = not torch.equal(random_state, _random_state(batch))
        with overriding(tiny.config.get_text_config(), **{CAP: None}):
            caps_logits = not is_random and not torch.equal(capped, tiny(**batch, use_cache=False).logits)
    if [name for name in order if name in layers] != list(layers):
        raise Uncuttable("its layers don't run once each, in order")
    if not all(map(torch.equal, buffers, _stored_buffers(tiny))):
        raise Uncuttable("it updates statistics of the whole batch while it trains")

    called = [name for name in owners if name in order and not head.startswith(f"{name}.")]
    decoders = [module for module in map(tiny.get_submodule, called) if isinstance(module, PreTrainedModel)]
    if not decoders:
        raise Uncuttable("its layers are in no text model of their own")
    rest, first = [name for name in others if name not in (embedding, head)], order.index(layers[0])
    stream = _find_stream(results[layers[0]], batch["input_ids"].shape, tiny.config.get_text_config().hidden_size)
    has_per_layer_inputs, shared_keys = _find_side_inputs(tiny, layers, batch)
    family = Family(
        backbone=called[0],
        decoder=names[decoders[-1]],
        embedding=embedding,
        layers=layers,
        head=head,
        before=tuple(name for name in rest if name in order[:first]),
        after=tuple(name for name in rest if name in order[first:]),
        non_text_modules=tuple(name for name in rest if name not in order),
        stream=stream,
        has_per_layer_inputs=has_per_layer_inputs,
        shared_keys=shared_keys,
        layer_results=len(result) if isinstance(result := results[layers[0]], tuple | list) else 0,
        routers=tuple((names[router], place) for router, place in declared_routers(decoders[-1]).items()),
        caps_logits=caps_logits,
        is_random=is_random,
        halves=() if has_per_layer_inputs or shared_keys or stream.copies > 1 else find_halves(tiny, layers, batch),
        output_class=type(results[called[0]]),
        gives_hidden_states=not stream.outer and _gives_hidden_states(tiny, called[0], layers, batch),
    )
    _require_separate_parts(tiny, family)
    return family


def _find_stream(result: Any, tokens: torch.Size, hidden: int) -> Stream:
    shape = tuple((result[0] if isinstance(result, tuple | list) else result).shape)
    rows = next((place for place in range(len(shape) - 2) if shape[place : place + 2] == tokens), None)
    if rows is None or shape[-1] % hidden:
        raise Uncuttable("what its layers pass on is not some copies of a hidden state for each token")
    return Stream(shape[:rows], shape[rows + 2 : -1], shape[-1] // hidden)


@torch.no_grad()
def _find_side_inputs(
    tiny: nn.Module, layers: Sequence[str], batch: Mapping[str, Tensor]
) -> tuple[bool, tuple[tuple[int, object], ...]]:
    """`Family.has_per_layer_inputs` and `Family.shared_keys`."""
    first_writers: dict[object, int] = {}

    def note(index: int, _: nn.Module, __: object, keywords: dict[str, Any], ___: object) -> None:
        for name in keywords.get(SHARED_KEYS) or ():
            first_writers.setdefault(name, index)

    config: Any = tiny.config.get_text_config()  # type: ignore[union-attr,operator]
    if vars(config).get("num_kv_shared_layers"):
        with contextlib.ExitStack() as hooks:
            for index, layer in enumerate(map(tiny.get_submodule, layers)):
                hooks.enter_context(layer.register_forward_hook(functools.partial(note, index), with_kwargs=True))
            tiny(**batch, use_cache=False)
    shared_keys = tuple((index, name) for name, index in first_writers.items())
    return bool(vars(config).get("hidden_size_per_layer_input")), shared_keys


@torch.no_grad()
def _gives_hidden_states(tiny: nn.Module, backbone: str, layers: Sequence[str], batch: Mapping[str, Tensor]) -> bool:
    rows = {name: batch[name] for name in ("input_ids", "attention_mask")}
    try:
        with recording_inputs(tiny, layers) as inputs:
            output = tiny.get_submodule(backbone)(**rows, use_cache=False, output_hidden_states=True)
        return all(torch.equal(*pair) for pair in zip(output.hidden_states, [*inputs, output[0]], strict=True))
    except Exception:  # a family's forward may raise anything
        return False


def _random_state(batch: Mapping[str, Tensor]) -> Tensor:
    device = batch["input_ids"].device
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _find_layers(model: PreTrainedModel) -> str:
    """The list that the config names for a pipeline, or else the one that is as long as the model is deep."""
    config = model.config.get_text_config()
    text_model = set((model if config is model.config else model.get_decoder()).modules())
    lists = {name: m for name, m in model.named_modules() if isinstance(m, nn.ModuleList) and m in text_model}
    outermost = [name for name in lists if not name.startswith(tuple(f"{other}." for other in lists))]
    declared = [name for name in outermost if name.rpartition(".")[2] in (config.base_model_pp_plan or ())]
    deep = [name for name in outermost if len(lists[name]) == getattr(config, "num_hidden_layers", None)]
    if not (found := declared or deep):
        raise Uncuttable("it has no list of layers")
    return min(found, key=len)


def _parts_beside(stack: str, owner: nn.Module, prefix: str) -> Iterator[str]:
    """The largest modules with weights that don't hold the layers."""
    if name := next(iter(dict(owner.named_parameters(recurse=False))), None):
        raise Uncuttable(f"its weight {prefix}{name} lies beside the layers, in no module of its own")
    for name, child in owner.named_children():
        if stack.startswith(f"{prefix}{name}.") or (isinstance(child, nn.ModuleList) and prefix + name != stack):
            yield from _parts_beside(stack, child, f"{prefix}{name}.")
        elif prefix + name != stack and any(True for _ in child.parameters()):
            yield prefix + name


@contextlib.contextmanager
def watching(model: nn.Module, names: list[str]) -> Iterator[list[tuple[str, Any]]]:
    """The calls of these modules as they return, with their results."""
    calls: list[tuple[str, Any]] = []

    def note(name: str, _: nn.Module, __: object, result: object) -> None:
        calls.append((name, result))

    with contextlib.ExitStack() as hooks:
        for name in names:
            module = model.get_submodule(name)
            hooks.enter_context(module.register_forward_hook(functools.partial(note, name)))
            if not any(other.startswith(f"{name}.") for other in names):
                hooks.enter_context(module.register_forward_pre_hook(lambda module, _: fill_randomly(module)))
        yield calls


def _stored_buffers(model: nn.Module) -> list[Tensor]:
    stored = model.state_dict().keys()
    return [buffer for name, buffer in model.named_buffers() if name in stored]


def _require_separate_parts(model: nn.Module, family: Family) -> None:
    """One process would add up the gradients of a shared weight by itself, so no comparison there would show this."""
    holders: dict[Tensor, str] = {}
    for name in family.modules():
        for parameter in model.get_submodule(name).parameters():
            holder = holders.setdefault(parameter, name)
            if holder != name and (holder, name) != (family.embedding, family.head):
                raise Uncuttable(f"{holder} and {name} share a weight")
    if repeated := set(family.before) & set(family.after):
        raise Uncuttable(f"{min(repeated)} runs more than once, around or between the layers")
    for name in rotaries_that_follow_the_batch(model):
        if name.startswith(tuple(f"{layer}." for layer in family.layers)):
            raise Uncuttable("each layer has rotary frequencies of its own that follow the batch's length")
