"""Agreement between ranks. Everything here also works in a lone process with no process group."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from hf_flashpipe.console import progress
from hf_flashpipe.distributed.groups import host_group
from hf_flashpipe.errors import FlashPipeError

Value = TypeVar("Value")

_is_alone = contextvars.ContextVar("alone", default=False)
_gathers = 0
_posted: dict[str, str] = {}


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() and not _is_alone.get() else 0


def count_ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() and not _is_alone.get() else 1


@contextlib.contextmanager
def acting_alone() -> Iterator[None]:
    """Run collective code as the only rank. This suits a model whose handles let one process read all of it."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def announce(activity: str) -> None:
    """Print a line of progress, once for all ranks."""
    if own_rank() == 0:
        progress(activity)


def count_gathers() -> int:
    """How many calls of `gather_objects` this rank has begun."""
    return _gathers


def gather_objects(value: Value) -> list[Value]:
    global _gathers
    if count_ranks() == 1:
        return [value]
    _gathers += 1
    values: list[Any] = [None] * count_ranks()
    dist.all_gather_object(values, value, group=host_group())
    return values


def gather_objects_on(targets: Sequence[int], value: Value) -> list[Value] | None:
    """As `gather_objects`, but only these ranks get the values."""
    if count_ranks() == 1:
        return [value]
    values: list[Any] = [None] * count_ranks()
    for target in targets:
        dist.gather_object(value, values if target == own_rank() else None, target, group=host_group())
    return values if own_rank() in targets else None


def first_proposal(topic: str, proposal: str) -> str:
    """What the first rank to come proposed on this topic. It waits for no other, and not every rank need come."""
    if count_ranks() == 1:
        return proposal
    world: Any = dist.group.WORLD
    try:
        return world.get_group_store().compare_set(f"flashpipe {topic}", "", proposal).decode()
    except dist.DistError:  # the process that served the store has ended
        return proposal


def post(topic: str, value: str) -> None:
    """Leave a value for any rank to read, without waiting for one."""
    _posted[topic] = value
    if dist.is_initialized():
        world: Any = dist.group.WORLD
        with contextlib.suppress(dist.DistError):
            world.get_group_store().set(f"flashpipe {topic}", value)


def posted(topic: str) -> str | None:
    """Without a store to ask, it is what this rank posted."""
    if dist.is_initialized():
        world: Any = dist.group.WORLD
        store, key = world.get_group_store(), f"flashpipe {topic}"
        with contextlib.suppress(dist.DistError):
            return store.get(key).decode() if store.check([key]) else None
    return _posted.get(topic)


def gather_scalars(value: Tensor) -> Tensor:
    """Every rank's value, in rank order, without leaving the device."""
    values = value.new_zeros(count_ranks(), *value.shape)
    values[own_rank()] = value
    if count_ranks() > 1:
        dist.all_reduce(values)
    return values


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """A barrier that hands one rank's bad input or file error to all, so that none is left waiting."""
    failure = None
    try:
        yield
    except (FlashPipeError, OSError) as error:
        failure = error
    messages = gather_objects(None if failure is None else str(failure))
    if failure is not None and None not in messages:
        raise failure
    for rank, message in enumerate(messages):
        if message is not None:
            raise FlashPipeError(f"Rank {rank}: {message}") from failure


def draw_seed() -> int:
    """One draw per step keeps the ranks' generators, which also shuffle the data, in step."""
    return int(torch.randint(2**62, ()))


@contextlib.contextmanager
def private_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from `seed`, and leave torch's generators as they were."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else [], device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.manual_seed(seed)
        yield
