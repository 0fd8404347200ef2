"""Runs a function on several processes of this machine."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hf_flashpipe.distributed.groups import order_launches

Result = TypeVar("Result")


@dataclass(frozen=True)
class _Launch:
    count: int
    folder: Path
    threads: int
    on_gpus: bool
    shared_card: str | None
    before_joining: Callable[[int], None] | None


def run_on_processes(
    count: int,
    function: Callable[..., Result],
    *args: Any,
    threads: int = 1,
    on_gpus: bool = False,
    shared_card: str | None = None,
    before_joining: Callable[[int], None] | None = None,
) -> Result:
    """Returns the first rank's result. The functions must be importable; `before_joining` is given the rank.

    With `on_gpus` each rank has a card. `shared_card` is the backend of ranks that all use the first, if there is one.
    """
    on_gpus = torch.cuda.is_available() if shared_card else on_gpus
    torch.multiprocessing.set_forkserver_preload(["hf_flashpipe.integrations.trainer.trainer"])
    with tempfile.TemporaryDirectory() as folder:
        launch = _Launch(count, Path(folder), threads, on_gpus, shared_card, before_joining)
        start_method = "spawn" if on_gpus else "forkserver"
        torch.multiprocessing.start_processes(_run, (launch, function, args), count, start_method=start_method)
        return pickle.loads((launch.folder / "result").read_bytes())


def share_card(rank: int) -> None:
    """NCCL refuses two ranks of one machine on one card, so each claims a machine of its own, reached over loopback."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def _run(rank: int, launch: _Launch, function: Callable[..., object], args: Any) -> None:
    count = str(launch.count)
    os.environ.update(
        OMP_NUM_THREADS=str(launch.threads), GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0"
    )
    if launch.before_joining:
        launch.before_joining(rank)
    torch.set_num_threads(launch.threads)
    if launch.on_gpus:
        torch.cuda.set_device(0 if launch.shared_card else rank)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if launch.count > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=count, LOCAL_WORLD_SIZE=count)
        os.environ["MASTER_ADDR"] = "127.0.0.1"  # accelerate asks for it, though the ranks meet through a file
        if launch.shared_card:
            share_card(rank)
        order_launches()
        backend = launch.shared_card or ("nccl" if launch.on_gpus else "gloo")
        dist.init_process_group(backend, (launch.folder / "store").as_uri(), rank=rank, world_size=launch.count)
    value = function(*args)
    if rank == 0:
        (launch.folder / "result").write_bytes(pickle.dumps(value))
    if launch.count > 1:
        dist.barrier()
        dist.destroy_process_group()
