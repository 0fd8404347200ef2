"""A tensor with a shape, a dtype and a device, but with no memory. Operators get its values from its slot."""

import copy
import functools
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from hf_flashpipe.distributed.handles.slot import Reference, Slot, Source, Step, View, on_a_holder
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.patches.torch import convert_assigned_data
from hf_flashpipe.torch_private import (
    NO_TORCH_FUNCTION,
    TensorBase,
    become,
    tree_leaves,
    tree_map_only,
    wait_for_collective,
    written_arguments,
)

_SHAPE_ONLY = {"empty_like", "full_like", "ones_like", "rand_like", "randn_like", "zeros_like"}
_SHAPE_ONLY |= {"new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"}
# These run where the weight is if their other arguments are small, as in generation.
_RUN_BY_THE_HOLDER = {"addmm", "embedding", "gemm_4bit", "gemv_4bit", "mm"}
_RUN_BY_THE_HOLDER |= {"amax", "amin", "linalg_vector_norm", "max", "mean", "min", "std", "sum", "var"}
_SMALL_SHARE = 1 / 8


class Handle(Tensor):
    """Views, clones and casts of a handle are handles. Any other result is an ordinary tensor."""

    __torch_function__ = NO_TORCH_FUNCTION  # type: ignore[assignment]
    _slot: Slot  # with an underscore, as PEFT passes a 4-bit weight's other attributes to its constructor

    @staticmethod
    def __new__(cls: type["Handle"], slot: Slot, device: torch.device, like: Tensor | None = None) -> "Handle":
        """`like` has the dtype, shape, strides and offset of a view of the slot."""
        _guard_ordinary_tensors()
        layout: dict[str, Any] = {"dtype": slot.dtype, "device": _without_cpu_index(device)}
        if like is not None:
            layout |= {"dtype": like.dtype, "strides": like.stride(), "storage_offset": like.storage_offset()}
        with torch.inference_mode(False):  # or it couldn't be the view of a weight
            handle = Tensor._make_wrapper_subclass(cls, slot.shape if like is None else like.shape, **layout)
        handle._slot = slot
        return handle

    @classmethod
    def of_source(cls, source: Source, like: Tensor, device: torch.device) -> "Handle":
        return cls(Slot(like.shape, like.dtype, source), device)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch.no_grad():
            return _dispatch(operator, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return TensorBase.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Handle) or view_of(value) is not None:
            value = Handle(Slot.holding(ordinary(value)), value.device)
        old, new = self._slot, value._slot
        if new.home is None and old.home is not None and (new.shape, new.dtype) == (old.shape, old.dtype):
            new.take_home_of(old)
        TensorBase.data.__set__(self, value)  # type: ignore[attr-defined]
        self._slot = new

    def data_ptr(self) -> int:
        """Whoever asks may read or write through the address, so the values must stay there."""
        if self.device.type == "cpu":
            return self._pinned().data_ptr()
        self._on_device = values_of(self).contiguous()
        return self._on_device.data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        if not force and ((self.requires_grad and torch.is_grad_enabled()) or self.device.type != "cpu"):
            return torch.empty(0, device=self.device, requires_grad=self.requires_grad).numpy()  # for torch's error
        return self._pinned().numpy()

    def tolist(self) -> Any:
        return self._slot.read(view_of(self)).tolist()

    def untyped_storage(self) -> Any:
        return _StorageIdentity(id(self._slot), self._slot.shape.numel() * self._slot.dtype.itemsize, self.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Handle":
        if id(self._slot) not in memo:
            memo[id(self._slot)] = self._slot.snapshot(self._slot.dtype)
        twin = memo[id(self)] = Handle.__new__(type(self), memo[id(self._slot)], self.device, self)
        vars(twin).update(copy.deepcopy(public_attributes(self), memo), _is_param=isinstance(self, nn.Parameter))
        twin.requires_grad_(self.requires_grad)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is pickled as the ordinary tensor that it stands for, in host memory."""
        values = self._slot.read(view_of(self)).to("cpu", copy=True)
        if isinstance(self, nn.Parameter):
            return nn.Parameter(values, self.requires_grad).__reduce_ex__(protocol)
        return values.requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        values = self._slot.read(view_of(self))
        return repr(nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values)

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if self.ndim == 0 else format(repr(self), specification)

    def _pinned(self) -> Tensor:
        whole, view = self._slot.written().pinned(), view_of(self)
        return whole if view is None else view.of(whole)


@dataclass(frozen=True)
class _StorageIdentity:
    """Libraries compare storages to find tied weights, which should not fetch any."""

    address: int
    length: int
    device: torch.device

    def data_ptr(self) -> int:
        return self.address

    def nbytes(self) -> int:
        return self.length

    size = nbytes

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoStorage(f"A cut model's tensor has no storage in this process for {name}. Use `tensor + 0` instead.")


class _NoStorage(FlashPipeError, AttributeError):
    pass


def slot_of(tensor: Tensor) -> Slot:
    assert isinstance(tensor, Handle)
    return tensor._slot


def view_of(handle: Handle) -> View | None:
    """None for a handle to all of its slot."""
    slot = handle._slot
    if (handle.shape, handle.dtype, handle.storage_offset()) == (slot.shape, slot.dtype, 0) and handle.is_contiguous():
        return None
    return View(handle.dtype, tuple(handle.shape), handle.stride(), int(handle.storage_offset()))


def values_of(handle: Handle) -> Tensor:
    """On the handle's device. The result must not be written to."""
    return handle._slot.read(view_of(handle)).to(handle.device)


def ordinary(tensor: Tensor) -> Tensor:
    """The tensor itself, or a copy of a handle's values."""
    return tensor._slot.read(view_of(tensor)).to(tensor.device, copy=True) if isinstance(tensor, Handle) else tensor


def as_parameter(handle: Handle, requires_grad: bool) -> Any:
    vars(handle)["_is_param"] = True  # by which `isinstance` takes a tensor subclass for an `nn.Parameter`
    return handle.requires_grad_(requires_grad)


def turn_into_handle(parameter: Tensor, handle: Handle) -> None:
    """In place, as optimizers and the script may already refer to the parameter."""
    gradient = parameter.grad
    become(parameter, as_parameter(handle, parameter.requires_grad))
    parameter.grad = gradient


def public_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_")}


def _dispatch(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, first = operator.overloadpacket.__name__, args[0] if args else None
    if name.startswith("_foreach_"):
        return _one_at_a_time(operator, args, kwargs)
    # Elsewhere autograd has decomposed it. `to` also comes whole from another mode's kernel, and would pass for a view.
    is_whole = torch.is_inference_mode_enabled() or name == "to"
    if is_whole and (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if torch.Tag.inplace_view in operator.tags or name in ("set_", "resize_"):
        raise FlashPipeError(f"{name} can't change the layout of a cut model's tensor. Assign to its .data instead.")
    written = tree_leaves((args, kwargs)) if operator.namespace == "c10d" else written_arguments(operator, args, kwargs)
    is_pure, written = not written, [tensor for tensor in written if isinstance(tensor, Handle)]

    if isinstance(first, Handle):
        if operator.is_view:
            views = operator(_on_meta(first), *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: Handle(first._slot, first.device, view), views)
        if name in _SHAPE_ONLY:
            return operator(
                torch.empty((), dtype=first.dtype, device=first.device).expand(first.shape), *args[1:], **kwargs
            )
        if name in ("clone", "_to_copy"):
            return _copy_of(first, kwargs.get("dtype") or first.dtype, kwargs.get("device") or first.device)
        writes_all = len(written) == 1 and written[0] is first and view_of(first) is None
        if writes_all and _write_all(operator, first._slot, args[1:], kwargs):
            return first
    if name in _RUN_BY_THE_HOLDER and is_pure and (holders := _holders_to_run(args, kwargs)):
        device = next(leaf.device for leaf in tree_leaves(args) if isinstance(leaf, Handle))
        call = tree_map_only(Handle, lambda handle: _Operand(handle._slot.reference(view_of(handle))), (args, kwargs))
        results = on_a_holder(holders, _run_as_holder, operator.namespace, operator.__name__, *call)
        return tree_map_only(Tensor, lambda result: result.to(device), results)
    return _run_on_values(operator, args, kwargs, written)


def _copy_of(handle: Handle, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "meta":
        return torch.empty(handle.shape, dtype=dtype, device=device)
    if (view := view_of(handle)) is None:
        return Handle(handle._slot.snapshot(dtype), device)
    return handle._slot.read(view).to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def _write_all(operator: Any, slot: Slot, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Make a write to all of a slot without reading it first, and return whether that could be done."""
    name = operator.overloadpacket.__name__
    if name == "copy_":
        source = args[0]
        if isinstance(source, Handle) and source._slot is slot and view_of(source) is None:
            return True
        if slot.copy is not None:  # which numpy may have been shown
            return False
        values = source._slot.read(view_of(source)) if isinstance(source, Handle) else source
        slot.overwrite(torch.empty(slot.shape, dtype=slot.dtype, device="cpu").copy_(values))
        return True
    is_elementwise = torch.Tag.pointwise in operator.tags or name in ("fill_", "zero_")
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if not (is_elementwise and name.endswith("_") and slot.can_defer and not any(tensor.ndim for tensor in tensors)):
        return False
    args, kwargs = tree_map_only(Tensor, Tensor.item, (args, kwargs))
    try:
        operator.overloadpacket(torch.zeros(1, dtype=slot.dtype, device="cpu"), *args, **kwargs)
    except RuntimeError:  # it takes no scalars, or is a mistake, which must be raised now
        return False
    slot.steps += (Step(name, args, tuple(kwargs.items())),)
    return True


@dataclass(frozen=True)
class _Operand:
    reference: Reference


def _holders_to_run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, ...]:
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    holders = {tensor._slot.readers for tensor in tensors if isinstance(tensor, Handle)}
    fetched = sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Handle))
    sent = sum(tensor.nbytes for tensor in tensors) - fetched
    return holders.pop() if len(holders) == 1 and sent <= _SMALL_SHARE * fetched else ()


def _run_as_holder(namespace: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operator: Any = functools.reduce(getattr, (namespace, *name.split(".")), torch.ops)
    held = {id(leaf): leaf.reference.resolve() for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Operand)}
    device = next(iter(held.values())).device
    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    args, kwargs = tree_map_only(_Operand, lambda operand: held[id(operand)], (args, kwargs))
    return operator(*args, **kwargs)


def _run_on_values(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Handle]) -> Any:
    on_host = {id(handle): _writable(handle) for handle in written}
    on_device = {id(handle): on_host[id(handle)].to(handle.device) for handle in written}
    args, kwargs = tree_map_only(
        Handle, lambda handle: on_device[id(handle)] if id(handle) in on_device else values_of(handle), (args, kwargs)
    )
    results = operator(*args, **kwargs)
    if operator.namespace == "c10d":
        wait_for_collective(results)
    for key, values in on_device.items():
        if values is not on_host[key]:
            on_host[key].copy_(values)
    handles = {id(on_device[id(handle)]): handle for handle in written}
    return tree_map_only(Tensor, lambda result: handles.get(id(result), result), results)


def _writable(handle: Handle) -> Tensor:
    with torch.inference_mode(False):  # the copy outlives that mode
        whole, view = handle._slot.written().tensor(), view_of(handle)
    return whole if view is None else view.of(whole)


def _one_at_a_time(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An operator on lists would otherwise have all their values in memory at once."""
    results = []
    for index in range(len(args[0])):
        own = tuple(value[index : index + 1] if isinstance(value, list | tuple) else value for value in args)
        written = [tensor for tensor in written_arguments(operator, own, kwargs) if isinstance(tensor, Handle)]
        results.append(_run_on_values(operator, own, kwargs, written))
    return None if results[0] is None else [result for [result] in results]


def _on_meta(handle: Handle) -> Tensor:
    whole, view = torch.empty(handle._slot.shape, dtype=handle._slot.dtype, device="meta"), view_of(handle)
    return whole if view is None else view.of(whole)


def _without_cpu_index(device: torch.device) -> torch.device:
    return torch.device("cpu") if device.type == "cpu" else device


@functools.cache
def _guard_ordinary_tensors() -> None:
    """torch would let `tensor.data = handle` leave the tensor without memory, and crash at its next use."""
    convert_assigned_data(ordinary)
