"""Gives each rank a network namespace of its own, on a switch, with its outgoing rate limited. It needs root."""

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_INTERFACE = "slowlink"


@contextlib.contextmanager
def slow_link(ranks: int, rate: str) -> Iterator[str]:
    """Yields the name to give to `join`. `rate` is in tc's form, such as 1gbit."""
    name = f"flashpipe{os.getpid()}"
    with contextlib.ExitStack() as namespaces:
        for space in [name, *(f"{name}-{rank}" for rank in range(ranks))]:
            _run(f"ip netns add {space}")
            namespaces.callback(_run, f"ip netns delete {space}")
        _run(f"ip -n {name} link add name switch up type bridge")
        for rank in range(ranks):
            own, peer = f"-n {name}-{rank}", f"peer {_INTERFACE} netns {name}-{rank}"
            _run(f"ip -n {name} link add name port{rank} up master switch type veth {peer}")
            _run(f"ip {own} address add 10.77.0.{rank + 1}/24 dev {_INTERFACE}")
            _run(f"ip {own} link set {_INTERFACE} up")
            _run(f"ip {own} link set lo up")
            _run(f"tc {own} qdisc add dev {_INTERFACE} root tbf rate {rate} burst 1mb latency 50ms")
        yield name


def join(name: str, rank: int) -> None:
    """Call it before the process starts any thread or socket."""
    with Path("/run/netns", f"{name}-{rank}").open() as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns failed")
    os.environ.update(GLOO_SOCKET_IFNAME=_INTERFACE, NCCL_SOCKET_IFNAME=_INTERFACE)
    os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1", NCCL_IB_DISABLE="1")


def _run(command: str) -> None:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"`{command}` failed: {done.stderr.strip()}")
