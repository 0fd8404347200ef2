"""A copy of a script's modules, which the pipeline may cut and patch as it likes. It follows the script's changes."""

import copy
import functools
import operator
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from hf_flashpipe.distributed.handles.handle import slot_of
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.handles.quantized import quantized_parameter
from hf_flashpipe.models.weights.peft_private import adapter_switches
from hf_flashpipe.pipeline.whole.script_code import own_hooks
from hf_flashpipe.runtime.layers.quantized import is_4bit, is_quantized
from hf_flashpipe.torch_private import MODULE_TABLES, module_hooks, own_buffers, own_parts, tree_leaves

_OF_THE_STRUCTURE = (nn.Module, PreTrainedConfig, types.MethodType)


class Mirror:
    """Its `model` has weights on the meta device until `fill`."""

    def __init__(self, original: nn.Module) -> None:
        self._original = original
        self._modules = list(original.modules())  # kept, as each step goes through them
        self.handles: dict[str, Any] = dict(original.named_parameters())
        self._structure = self._find_structure()
        base = without_adapters(original)
        memo: dict[int, Any] = {id(value): value for module in original.modules() for value in _shared_values(module)}
        memo |= {id(handle): _like(handle, lambda _, part: part.to("meta")) for handle in original.parameters()}
        memo[id(vars(base).get("forward"))] = None  # a wrapper of the script's or of TRL's, which runs above ours
        self.model: nn.Module = copy.deepcopy(original, memo)
        vars(without_adapters(self.model)).pop("forward", None)
        vars(without_adapters(self.model)).pop("flashpipe_whole", None)

        self._names = {memo[id(handle)]: name for name, handle in self.handles.items()}
        parts: list[Any] = [*original.modules(), base.config, base.config.get_text_config()]
        self._followed = {
            memo[id(part)] if isinstance(part, nn.Module) else id(part): (part, memo[id(part)]) for part in parts
        }
        self._seen = {id(part): _attributes(part) for part in parts}

    @property
    def own_names(self) -> list[str]:
        """The names of the script's parameters that the cut has left here."""
        return [self._names[parameter] for parameter in self.model.parameters()]

    def fill(self, handles: Mapping[str, Tensor]) -> None:
        """Give the cut copy the tensors that this rank holds for these handles."""
        real = {stand_in: _like(handles[self._names[stand_in]], _held) for stand_in in self.model.parameters()}
        for module in self.model.modules():
            for name, stand_in in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                module.register_parameter(name, real[stand_in])
                if is_4bit(stand_in):
                    vars(module)["quant_state"] = real[stand_in].quant_state
        kept = set(self.model.modules())
        self._followed = {key: pair for key, pair in self._followed.items() if key in kept or isinstance(key, int)}

    def has_the_same_structure(self, original: nn.Module) -> bool:
        now, before = self._find_structure(), self._structure
        return original is self._original and len(now) == len(before) and all(map(operator.is_, now, before))

    def follow(self, device: torch.device) -> bool:
        """Copy the attributes that the script has changed, such as `training`. Return whether there were any."""
        has_changed = False
        for part, twin in self._followed.values():
            now, before = _attributes(part), self._seen[id(part)]
            for name in [name for name, value in now.items() if name not in before or value is not before[name]]:
                has_changed = True
                if isinstance(part, nn.Module) and isinstance(now[name], Tensor) and name not in vars(part):
                    setattr(twin, name, now[name].to(device))
                elif _is_shared(name, now[name]):
                    vars(twin)[name] = now[name]
            self._seen[id(part)] = now
        return has_changed

    def describe_switches(self) -> int:
        """A checksum of what a script turns on and off between calls: training mode, adapters and `requires_grad`."""
        switches = [(module.training, *adapter_switches(module)) for module in self._modules]
        return zlib.crc32(repr((switches, [handle.requires_grad for handle in self.handles.values()])).encode())

    def _find_structure(self) -> list[object]:
        """The objects that the mirror is built from. If the script replaces one, it is built again."""
        base, found = without_adapters(self._original), list[object]()
        for module in self._modules:
            found += [vars(module).get("config"), *own_parts(module)]
            if module is not base and module is not self._original:
                found += [vars(module).get("forward"), *own_hooks(module)]
        return found


def _attributes(part: nn.Module | PreTrainedConfig) -> dict[str, Any]:
    return vars(part) | (own_buffers(part) if isinstance(part, nn.Module) else {})


def _shared_values(module: nn.Module) -> Iterator[object]:
    """What a module and its mirror both refer to, so that a change in place reaches both."""
    yield from (value for name, value in vars(module).items() if _is_shared(name, value))
    yield from (*module.buffers(recurse=False), *module_hooks(module))


def _is_shared(name: str, value: object) -> bool:
    """Not what refers to a module, as the mirror must have that refer to its own. Nor the attention, which is ours."""
    if name in MODULE_TABLES or name == "forward" or name.startswith(("_attn_implementation", "flashpipe_")):
        return False
    parts = (value.func, value.args) if isinstance(value, functools.partial) else value
    return not any(isinstance(leaf, _OF_THE_STRUCTURE) for leaf in tree_leaves(parts))


def _held(_: str, handle: Tensor) -> Tensor:
    home: Any = slot_of(handle).home
    return home.tensor


def _like(handle: Any, tensor_for: Callable[[str, Tensor], Tensor]) -> Any:
    """An ordinary parameter of the handle's kind."""
    values = tensor_for("", handle.data)
    if is_quantized(handle):
        return quantized_parameter(handle, values.data, lambda *scale: tensor_for(*scale).data)
    parameter = values if isinstance(values, nn.Parameter) else nn.Parameter(values, requires_grad=False)
    return parameter.requires_grad_(handle.requires_grad)
