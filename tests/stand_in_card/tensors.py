"""Which tensors are on the card, and what happens to them.

A mark on its storage says that a tensor is there. One mode sees the calls that Python makes, and takes the card out of
their arguments. Another sees the operators that those run, checks them, and marks their results.
"""

import contextlib
import threading

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

from hf_flashpipe.kernels import ops
from tests.stand_in_card import cuda, operators
from tests.stand_in_card.faults import note, note_wait

_Plain = torch._C.TensorBase


class _Thread(threading.local):
    sees_the_truth = False  # inside an operator or a transfer, where all is on the CPU
    makes_on_card = False  # where an operator without inputs puts its result


_thread = _Thread()


def is_on_card(tensor):
    return not _thread.sees_the_truth and getattr(_storage(tensor), "is_on_card", False)


@contextlib.contextmanager
def unwatched():
    with _setting(sees_the_truth=True), torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def install():
    Tensor.device = property(lambda tensor: cuda.own_card() if is_on_card(tensor) else _Plain.device.__get__(tensor))
    Tensor.is_cuda = property(is_on_card)
    Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    Tensor.get_device = lambda tensor: cuda.own_card().index if is_on_card(tensor) else -1
    Tensor.to = Tensor.type_as = _to
    Tensor.cpu = lambda tensor: _to(tensor, "cpu")
    Tensor.cuda = lambda tensor, *_: _to(tensor, "cuda")
    Tensor.pin_memory = lambda tensor, *_: tensor
    Tensor.numpy, Tensor.tolist = _read_by(_Plain.numpy), _read_by(_Plain.tolist)
    Tensor._make_wrapper_subclass = staticmethod(_make_wrapper_subclass)
    Tensor.__deepcopy__ = _copying_on_the_card(Tensor.__deepcopy__)
    torch.autograd._engine_run_backward = _watching_the_backward(torch.autograd._engine_run_backward)
    ops._run = _watching_our_kernels(ops._run)
    GridExecutor.__call__ = _checking_the_launch(GridExecutor.__call__)
    threading.Thread.run = _watching_the_thread(threading.Thread.run)
    _Operators().__enter__()
    _Calls().__enter__()


class _Calls(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if _thread.sees_the_truth or function in (torch.device, torch._C._nn._parse_to):
            return function(*args, **kwargs)
        if isinstance(function, torch._ops.OpOverload):  # as a mode of the product's passes on, with the true device
            return function(*args, **kwargs)
        device = kwargs.get("device")
        if device is None and function in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        if device is not None and function in (torch.as_tensor, torch.asarray) and isinstance(args[0], Tensor):
            return _to(args[0], device, kwargs.get("dtype"))
        on_card = any(map(is_on_card, _tensors((args, kwargs)))) if device is None else _is_card(device)
        if _is_card(device):
            kwargs["device"] = "cpu"
        with _setting(makes_on_card=on_card):
            result = function(*args, **kwargs)
        if on_card and function in (torch.tensor, torch.as_tensor, _Plain.new_tensor) and result is not args[0]:
            note_wait("values from Python")
            return _mark(result)
        if device is not None and isinstance(result, Tensor) and _storage(result) not in map(_storage, _tensors(args)):
            _mark(result, on_card)  # as `zeros_like` of a tensor that is elsewhere
        return result


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, tensors = kwargs or {}, _tensors((args, kwargs))
        on_card = any(map(is_on_card, tensors)) if tensors else _thread.makes_on_card
        if _thread.sees_the_truth or not on_card or operator.namespace == "c10d":
            with _setting(sees_the_truth=True):
                return operator(*args, **kwargs)
        operators.check(operator, args, [tensor for tensor in tensors if _is_on_host(tensor)], is_on_card)
        with _setting(sees_the_truth=True):
            result = operators.run(operator, args, kwargs)
        inputs = list(map(_storage, tensors))
        for tensor in _tensors(result):
            if not any(_storage(tensor) is storage for storage in inputs):
                _mark(tensor)
        return result


def _to(tensor, *args, copy=False, **options):
    layout = {"memory_format": options.pop("memory_format")} if "memory_format" in options else {}
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **options)
    if args and isinstance(args[0], Tensor):
        device = args[0].device
    to_card = is_on_card(tensor) if device is None else _is_card(device)
    moves = to_card != is_on_card(tensor) and not (device is not None and device.type == "meta")
    if moves and not non_blocking:
        note_wait(f"a copy to {device}")
    with torch._C.DisableTorchFunction():
        result = _Plain.to(tensor, "cpu" if _is_card(device) else device, dtype, copy=copy or moves, **layout)
    return _mark(result, to_card) if moves else result


def _make_wrapper_subclass(kind, shape, *, device, **layout):
    with unwatched():
        wrapper = _Plain._make_wrapper_subclass(kind, shape, device="cpu", **layout)
    return _mark(wrapper, _is_card(device))


def _read_by(method):
    def read(tensor, **options):
        if is_on_card(tensor):
            note_wait(method.__name__)
            if method is _Plain.numpy and not options.get("force"):
                note("numpy of a tensor on the card")
        with unwatched():
            return method(tensor, **options)

    return read


def _copying_on_the_card(stock):
    def deepcopy(tensor, memo):
        with unwatched():
            copy = stock(tensor, memo)
        return _mark(copy, is_on_card(tensor))

    return deepcopy


def _watching_the_backward(stock):
    def run(outputs, *args, **kwargs):
        on_card = any(not isinstance(output, Tensor) or is_on_card(output) for output in outputs)
        with _Calls(), _setting(makes_on_card=on_card):
            return stock(outputs, *args, **kwargs)

    return run


def _watching_the_thread(stock):
    """A mode holds for one thread, and transformers loads weights in others."""

    def run(thread):
        with _Operators(), _Calls():
            stock(thread)

    return run


def _watching_our_kernels(stock):
    """The body of an operator is out of the modes' sight. The torch path stays so: it stands for a kernel here."""

    def run(direction, backend, inputs, *rest):
        with _setting(sees_the_truth=False):
            if backend != "torch" and is_on_card(inputs[0]):
                with torch._C._EnableTorchFunction(), _Operators(), _Calls():
                    return stock(direction, backend, inputs, *rest)
        return stock(direction, backend, inputs, *rest)

    return run


def _checking_the_launch(stock):
    def launch(executor, *args, **kwargs):
        if any(map(_is_on_host, _tensors((args, kwargs)))):
            note(f"a tensor on the host in {executor.fn.__name__}")
        with unwatched():
            return stock(executor, *args, **kwargs)

    return launch


@contextlib.contextmanager
def _setting(**values):
    earlier = {name: getattr(_thread, name) for name in values}
    vars(_thread).update(values)
    try:
        yield
    finally:
        vars(_thread).update(earlier)


def _is_card(device):
    return device is not None and (isinstance(device, int) or torch.device(device).type == "cuda")


def _is_on_host(tensor):
    storage = _storage(tensor)
    is_real = storage is not None and storage.device.type == "cpu" and storage.nbytes() > 0
    return is_real and not is_on_card(tensor) and not _thread.sees_the_truth


def _mark(tensor, on_card=True):
    if (storage := _storage(tensor)) is not None and storage.device.type == "cpu":
        storage.is_on_card = on_card
    return tensor


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return _Plain.untyped_storage(tensor) if torch._C._has_storage(tensor) else None


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
