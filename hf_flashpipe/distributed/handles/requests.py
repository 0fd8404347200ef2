"""Lets a rank call a function on another, whatever that one's main thread is doing.

Each rank has a thread that answers. A caller posts its rank in the store, which wakes that thread, and the two then
talk over a gloo group of their own.
"""

import atexit
import contextlib
import functools
import io
import itertools
import pickle
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hf_flashpipe.distributed.groups import new_host_group
from hf_flashpipe.distributed.watchdog import Watchdog, watchdog
from hf_flashpipe.errors import FlashPipeError

Result = TypeVar("Result")

_REQUEST, _REPLY = 0, 1  # as gloo's tags
_STOP = -1
_IDLE_LIMIT = timedelta(days=24)  # the most that the store's milliseconds can count
_SECONDS_TO_STOP = 3


def this_rank() -> int:
    """The process's rank, also while it acts alone."""
    return dist.get_rank() if dist.is_initialized() else 0


def start_answering() -> None:
    """Collective. From now until the process exits, other ranks can call this one."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        _endpoint(watchdog())


def ask(rank: int, function: Callable[..., Result], *args: Any) -> Result:
    """Call a module-level function on that rank. Tensors travel through host memory, in both directions."""
    if rank == this_rank():
        return function(*args)
    if not dist.is_initialized():
        raise FlashPipeError(
            "The process group was destroyed, so this stage can't reach the others. Call destroy_process_group after "
            "the model's last use, or call accelerator.end_training() in its place."
        )
    return _endpoint(watchdog()).ask(rank, function, args)


class _Endpoint:
    def __init__(self, watching: Watchdog) -> None:
        self._watchdog = watching
        self._rank = dist.get_rank()
        self._group = new_host_group(range(dist.get_world_size()))
        self._store = watching.own_store()
        self._calling = threading.Lock()
        self._must_stop = threading.Event()
        self._threads = [threading.Thread(target=run, daemon=True) for run in (self._answer, self._wake_to_stop)]
        for thread in self._threads:
            thread.start()
        atexit.register(self._stop)

    def ask(self, rank: int, function: Callable[..., Result], args: tuple[Any, ...]) -> Result:
        request = _packed((function, args))
        try:
            with self._calling, self._watchdog.needing_all_ranks():
                if self._must_stop.is_set():
                    raise RuntimeError("This process is exiting.")
                self._wake(rank, self._rank)
                self._send(request, rank, _REQUEST)
                error, result = self._receive(rank, _REPLY)
        except RuntimeError as failure:
            raise FlashPipeError(
                f"Rank {rank}, which holds this part of the model, no longer answers. Keep every process alive until "
                "the model's last use, for example with accelerator.wait_for_everyone()."
            ) from failure
        if error is not None:
            raise error
        return result

    def _wake(self, rank: int, caller: int) -> None:
        self._store.set(f"call {rank} {self._store.add(f'calls {rank}', 1)}", str(caller))

    def _answer(self) -> None:
        with contextlib.suppress(RuntimeError), torch.no_grad():  # the store or a caller has gone, which ends the run
            store = self._watchdog.own_store()
            store.set_timeout(_IDLE_LIMIT)
            for number in itertools.count(1):
                if (caller := int(store.get(key := f"call {self._rank} {number}"))) == _STOP:
                    return
                self._send(_outcome(*self._receive(caller, _REQUEST)), caller, _REPLY)
                store.delete_key(key)

    def _wake_to_stop(self) -> None:
        """This is a thread too, so that a store which no longer answers can't keep the process from exiting."""
        self._must_stop.wait()
        with contextlib.suppress(dist.DistError):
            self._wake(self._rank, _STOP)

    def _stop(self) -> None:
        """A thread that woke while Python exits would abort the process."""
        self._must_stop.set()
        for thread in self._threads:
            thread.join(_SECONDS_TO_STOP)
        if self._calling.acquire(timeout=_SECONDS_TO_STOP):
            self._calling.release()

    def _send(self, message: list[Tensor], rank: int, tag: int) -> None:
        for work in [self._group.send([part], rank, tag) for part in message if part.numel()]:
            work.wait()

    def _receive(self, rank: int, tag: int) -> Any:
        def receive(dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            if tensor.numel():
                self._group.recv([_as_bytes(tensor)], rank, tag).wait()
            return tensor

        pickled = bytearray(int(receive(torch.int64, (1,))))
        self._group.recv([torch.frombuffer(pickled, dtype=torch.uint8)], rank, tag).wait()
        return _Unpickler(bytes(pickled), receive).load()


_endpoint = functools.cache(_Endpoint)


def _outcome(function: Callable[..., object], args: tuple[Any, ...]) -> list[Tensor]:
    try:
        return _packed((None, function(*args)))
    except Exception as error:  # it is the caller's
        return _packed((error, None))


def _packed(value: object) -> list[Tensor]:
    """The pickle's length, the pickle, and then each tensor in it."""
    pickler = _Pickler(buffer := io.BytesIO())
    pickler.dump(value)
    pickled = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
    return [_as_bytes(torch.tensor([len(pickled)], device="cpu")), pickled, *pickler.tensors]


class _Pickler(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append(_as_bytes(value.detach().cpu().contiguous()))
        return value.dtype, tuple(value.shape)


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, receive: Callable[..., Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._receive = receive

    def persistent_load(self, description: Any) -> Tensor:
        return self._receive(*description)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
