"""Process groups beside the default one. Making one is collective, also for ranks that are not in it."""

import atexit
import contextlib
import functools
import os
import weakref
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from hf_flashpipe.distributed.shutdown import wait_for_gloo_threads
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.torch_private import nccl_options, timeout_of

# A posted receive spins on this many multiprocessors until its message comes, which is during most of the compute.
LINK_MULTIPROCESSORS = 2
_LONGEST_TIMEOUT = timedelta(days=30)

_made: weakref.WeakSet[Any] = weakref.WeakSet()

atexit.register(wait_for_gloo_threads)  # on import, so that it runs after our handlers that still use a group


def order_launches() -> None:
    """Has NCCL start the kernels of all its communicators in the order of our calls, which is the same on all ranks.

    It reads the variable when it makes the first.
    """
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")


def wait_at_least(seconds: float) -> None:
    """In every group, present or future. None gets less than the default group has: a slow step is no fault."""
    timeout = timedelta(seconds=min(seconds, _LONGEST_TIMEOUT.total_seconds()))
    if dist.is_initialized() and timeout > timeout_of(dist.group.WORLD):
        world: Any = dist.group.WORLD
        for group in (world, *_made):
            group.set_timeout(timeout)


def new_group(ranks: Sequence[int], **options: Any) -> Any:
    """torch's would fall back to its own timeout, not to the default group's."""
    group = dist.new_group(list(ranks), timeout=timeout_of(dist.group.WORLD), **options)
    if dist.get_rank() in ranks:
        _made.add(group)
    return group


def new_link(source: int, target: int) -> Any:
    if dist.get_backend() != "nccl":
        return new_group([source, target])
    return new_group([source, target], pg_options=nccl_options(LINK_MULTIPROCESSORS, timeout_of(dist.group.WORLD)))


def host_group(ranks: Sequence[int] | None = None) -> Any:
    """For objects and for tensors in host memory, by default of all ranks.

    NCCL would pass them through the card, and open new connections for that when the card is at its fullest.
    Under gloo it is a group apart too, so that a CPU runs what a card would.
    """
    return _host_group(dist.group.WORLD, tuple(ranks or range(dist.get_world_size())))


@functools.cache
def _host_group(world: object, ranks: tuple[int, ...]) -> Any:
    return new_host_group(ranks)


def new_host_group(ranks: Sequence[int]) -> Any:
    try:
        with _unbound(dist.group.WORLD):
            return new_group(ranks, backend="gloo")
    except RuntimeError as error:
        raise FlashPipeError(
            f"The ranks can't reach each other over gloo, which carries all but tensors: {error}. Set "
            "GLOO_SOCKET_IFNAME to the network interface that joins the machines, such as eth0."
        ) from error


@contextlib.contextmanager
def _unbound(world: Any) -> Iterator[None]:
    """In a world made with `device_id`, ranks outside a new group split its NCCL communicator, which takes all ranks.

    Those inside a gloo group never join them. `use_local_synchronization` would stop that too, but names the group
    by how many a rank already has, which differs.
    """
    device = world.bound_device_id
    world.bound_device_id = None
    try:
        yield
    finally:
        world.bound_device_id = device
