"""Lets transformers' own `from_pretrained` build a model whose weights stay in the checkpoint until they are used.

Its loader first runs on the meta device, which gives every name, shape and dtype. Each parameter then becomes a handle.
Reading one runs the same loader again, for that parameter's layer alone.
"""

import contextlib
import contextvars
import copy
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel

from hf_flashpipe.distributed.handles.handle import Handle
from hf_flashpipe.distributed.handles.slot import Source
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.experts.four_bits import quantized_stacks
from hf_flashpipe.models.families import layer_name
from hf_flashpipe.models.handles.conversion import use_handles
from hf_flashpipe.models.handles.quantized import as_if_in_4_bits, as_if_quantized, scales_of
from hf_flashpipe.models.head import overriding
from hf_flashpipe.models.transformers_private import run_loader
from hf_flashpipe.runtime.layers.quantized import (
    is_4bit,
    is_8bit,
    is_quantized,
    is_quantized_linear,
    quantizing_on_arrival,
)

_CPU, _META = torch.device("cpu"), torch.device("meta")
_MOST_OF_A_CARD = 0.5  # of its free memory, for a model that one process runs alone

_keeping = contextvars.ContextVar("keeping", default=False)
_readers: "weakref.WeakSet[_Reader]" = weakref.WeakSet()


def load_lazily(
    stock: Callable[..., Any], model: PreTrainedModel, files: Sequence[str], config: Any, device: torch.device
) -> Any:
    """Do the work of `stock`, which is transformers' step that loads the files into the model."""
    name = str(config.pretrained_model_name_or_path)
    quantizer = config.hf_quantizer
    stays_packed = (
        quantizer and quantizer.pre_quantized and not getattr(quantizer.quantization_config, "dequantize", False)
    )
    if not files[0].endswith(".safetensors") or stays_packed:
        # The loader needs some of their values. It maps these files, so it takes no memory either.
        with quantizing_on_arrival(_CPU):
            outcome = stock(model, None, files, replace(config, device_map={"": _CPU}))
        missing = outcome[0].missing_keys
        make = functools.partial(_mapped_handle, name, device)
    else:
        reader = _Reader(_copy_of_empty(model), files, config, device)
        quantized: list[Any] = list(filter(is_quantized_linear, model.modules()))
        is_in_8_bits = any(is_8bit(layer.weight) for layer in quantized)  # which can't be done on the meta device
        outcome = run_loader(
            model, reader.shapes(), replace(config, hf_quantizer=None) if is_in_8_bits else config, _META
        )
        missing = outcome[0].missing_keys | {key for key, *_ in outcome[0].mismatched_keys}
        for key in (dict(model.named_buffers()).keys() & model.state_dict().keys()) - missing:
            owner, _, attribute = key.rpartition(".")
            setattr(model.get_submodule(owner), attribute, reader.read(key, "").to(device, copy=True))
        for layer in quantized:
            as_if_quantized(layer)
        for _, experts, attribute in quantized_stacks(model):
            as_if_in_4_bits(getattr(experts, attribute))
        make = functools.partial(_lazy_handle, name, reader, device)
    loaded = [(key, parameter) for key, parameter in model.named_parameters() if key not in missing]
    with overriding(model, named_parameters=lambda: loaded):  # transformers goes on to initialise the others
        use_handles(model, make)
    return outcome


@contextlib.contextmanager
def keeping_what_is_read() -> Iterator[None]:
    """For a process that runs an uncut model alone, which would otherwise read the checkpoint for each token."""
    token = _keeping.set(True)
    try:
        yield
    finally:
        _keeping.reset(token)


def forget_what_was_read() -> None:
    for reader in _readers:
        reader.forget()


def _lazy_handle(model: str, reader: "_Reader", device: torch.device, name: str, scale: str, like: Tensor) -> Handle:
    return Handle.of_source(Source((model, name, scale), functools.partial(reader.read, name, scale)), like, device)


def _mapped_handle(model: str, device: torch.device, name: str, scale: str, values: Tensor) -> Handle:
    return Handle.of_source(Source((model, name, scale), values.contiguous), values, device)


class _File:
    """It stays open, so the script may replace or delete the checkpoint that it has loaded."""

    def __init__(self, path: str) -> None:
        self._name = path
        self._descriptor = os.open(path, os.O_RDONLY)
        self._version = self._present_version()
        weakref.finalize(self, os.close, self._descriptor)

    def open(self) -> Any:
        """Each opening maps it anew, so that pages which have been read don't stay resident."""
        if self._present_version() != self._version:
            raise FlashPipeError(
                f"{self._name} was overwritten after from_pretrained, but before its weights were read. Save to "
                "another file, or load the model again."
            )
        return safe_open(Path("/dev/fd", str(self._descriptor)), framework="pt")

    def _present_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class _Stored:
    """Stands for a safetensors slice."""

    file: _File
    name: str
    dtype_name: str
    like: Tensor  # on the meta device
    has_values: bool = True

    def get_dtype(self) -> str:
        return self.dtype_name

    def __getitem__(self, _: object) -> Tensor:
        if not self.has_values:
            return self.like
        with self.file.open() as tensors:
            return tensors.get_tensor(self.name)


class _Reader:
    """`skeleton` is the model as transformers built it, before any weight was loaded."""

    def __init__(self, skeleton: PreTrainedModel, files: Sequence[str], config: Any, device: torch.device) -> None:
        self._skeleton = skeleton
        self._config = config
        self._device = device
        self._empty = skeleton.state_dict(keep_vars=True)
        self._stored = {stored.name: stored for path in files for stored in _contents(_File(path))}
        self._groups: dict[str, dict[tuple[str, str], Tensor]] = {}
        self._kept_on: torch.device | None = None
        _readers.add(self)

    def shapes(self) -> dict[str, _Stored]:
        return {name: replace(stored, has_values=False) for name, stored in self._stored.items()}

    def read(self, name: str, scale: str) -> Tensor:
        if (group := _group_of(name)) not in self._groups:
            if _keeping.get():
                self._kept_on = self._kept_on or self._place_to_keep()
            if self._kept_on is None:
                self._groups.clear()
            self._groups[group] = self._load(group)
        return self._groups[group][name, scale]

    def forget(self) -> None:
        self._groups.clear()
        self._kept_on = None

    def _load(self, group: str) -> dict[tuple[str, str], Tensor]:
        wanted = {name: empty for name, empty in self._empty.items() if _group_of(name) == group}
        quantizes = any(map(is_quantized, wanted.values()))
        # A read may come inside an operator, under the caller's modes.
        with (
            overriding(self._skeleton, state_dict=lambda: wanted),
            torch.inference_mode(False),
            torch.autocast(self._device.type, enabled=False),
        ):
            run_loader(self._skeleton, self._stored, self._config, self._device if quantizes else _CPU)
        found: dict[tuple[str, str], Tensor] = {}
        for name, empty in wanted.items():
            owner, _, attribute = name.rpartition(".")
            module = self._skeleton.get_submodule(owner)
            loaded = getattr(module, attribute)
            setattr(module, attribute, empty)
            if is_4bit(empty):
                vars(module)["quant_state"] = None
            if not loaded.is_meta:
                for scale, tensor in {"": loaded.data, **scales_of(loaded)}.items():
                    found[name, scale] = tensor.to(self._kept_on or tensor.device).contiguous()
        return found

    def _place_to_keep(self) -> torch.device:
        size = sum(_loaded_bytes(tensor) for tensor in self._empty.values())
        fits = self._device.type == "cuda" and size < _MOST_OF_A_CARD * torch.cuda.mem_get_info(self._device)[0]
        return self._device if fits else _CPU


def _loaded_bytes(empty: Tensor) -> int:
    return empty.numel() // 2 if is_4bit(empty) else empty.numel() if is_8bit(empty) else empty.nbytes


def _copy_of_empty(model: PreTrainedModel) -> PreTrainedModel:
    """bitsandbytes can't copy a weight that is on the meta device."""
    weights: Any = filter(is_quantized, model.parameters())
    copies = {id(one): type(one)(one.data, requires_grad=False, **vars(one) | {"module": None}) for one in weights}
    return copy.deepcopy(model, copies)


def _contents(file: _File) -> Iterator[_Stored]:
    with file.open() as tensors:
        for name in tensors.keys():  # noqa: SIM118
            like = torch.empty_like(tensors.get_tensor(name), device="meta")
            yield _Stored(file, name, tensors.get_slice(name).get_dtype(), like)


def _group_of(name: str) -> str:
    """The layer that a tensor belongs to, or else its own module."""
    return layer_name(name) or name.rpartition(".")[0]
